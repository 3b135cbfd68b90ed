"""The GPU's tallies for top-k. Each block tallies its own segments; all then read every block's."""

from typing import Any

import numpy as np

from numbakern.runtime.cuda.collectives import (
    cluster_size,
    from_lane,
    in_block,
    lane_number,
    running_count,
    sync_cluster,
)
from numbakern.runtime.cuda.ptx import shared_array, sync_block, thread_number
from numbakern.runtime.language import atomic_add, helper, i32, i64, trailing_zeros, u32
from numbakern.runtime.unrolling import unroll
from numbakern.sampling.cuda_strips import (
    HELD,
    WARPS,
    class_peak,
    held_offset,
    held_values,
    lane_start,
    segment_in_turn,
    strip_reader,
    strips_of,
    turns,
)
from numbakern.sampling.ordering import FINE_BITS, key_of, value_of
from numbakern.sampling.rows import Row, scalar_reader
from numbakern.sampling.top_k import BINS, MOST_LISTED, Tallies
from numbakern.sampling.weighting import Weighting

_bins, _located = shared_array(i32, BINS), shared_array(i32, 2)
_listed, _listed_count = shared_array(i64, MOST_LISTED), shared_array(i32, 1)
_gathered, _kth = shared_array(i64, MOST_LISTED), shared_array(i64, 1)


@helper
def _clear_tally() -> None:
    _bins()[thread_number()] = 0
    if thread_number() == 0:
        _listed_count()[0] = 0
    sync_block()


@helper
def _tally_classes(row: Row, work: Any, low: i64, high: i64, shift: i64) -> None:
    _clear_tally()
    for turn in range(turns(row)):
        coarse = i64(class_peak(turn)[0])
        if low <= coarse <= high:
            atomic_add(_bins() + ((high - coarse) >> shift), 1)


@helper
def _locate(work: Any, k: i64) -> tuple[i64, i64, i64]:
    sync_cluster()
    in_bin = i32(0)
    for rank in range(cluster_size()):
        in_bin = i32(in_bin + in_block(_bins(), rank)[thread_number()])
    running, count = running_count(in_bin, WARPS)
    if running - in_bin < k <= running:
        _located()[0], _located()[1] = thread_number(), running - in_bin
    sync_cluster()  # no block may clear its bins, or leave, while another is reading them
    return i64(count), i64(_located()[0]), i64(_located()[1])


@helper
def _kth_listed(work: Any, count: i64, k: i64) -> i64:
    listed = (
        in_block(_listed_count(), lane_number())[0] if lane_number() < cluster_size() else i32(0)
    )
    owner, position = 0, i64(thread_number())
    for rank in range(cluster_size() - 1):
        in_that_block = from_lane(listed, rank)
        if owner == rank and position >= in_that_block:
            owner, position = rank + 1, position - in_that_block
    key = in_block(_listed(), owner)[position] if thread_number() < count else -1
    _gathered()[thread_number()] = key
    sync_cluster()
    if key >= 0:
        ahead = i32(0)
        for other in range(count):
            ahead = i32(ahead + (_gathered()[other] > key))
        if ahead == k - 1:
            _kth()[0] = key
    sync_block()
    return _kth()[0]


def tallies(weighting: Weighting, dtype: np.dtype) -> Tallies:
    read_strip, read_value = strip_reader(weighting, dtype), scalar_reader(weighting, dtype).value

    @helper
    def tally_tokens(row: Row, work: Any, low: i64, high: i64, shift: i64) -> None:
        _clear_tally()
        values, lowest, highest = held_values(), value_of(low), value_of(high)
        for turn in range(turns(row)):
            if class_peak(turn)[0] < low >> FINE_BITS:
                continue
            for strip in strips_of(row, segment_in_turn(turn)):
                read_strip(row, strip, values)
                hits = u32(0)
                for held in unroll(HELD):
                    if (lowest <= values[held]) & (values[held] <= highest):
                        hits = u32(hits | 1 << held)
                while hits:  # reading a hit again is cheaper than 32 copies of what follows
                    index = i32(lane_start(strip) + held_offset(i32(trailing_zeros(hits))))
                    hits = u32(hits & hits - 1)
                    key = key_of(read_value(row, index), index)
                    if low <= key <= high:
                        atomic_add(_bins() + ((high - key) >> shift), 1)
                        position = atomic_add(_listed_count(), 1)
                        if position < MOST_LISTED:
                            _listed()[position] = key

    return Tallies(_tally_classes, tally_tokens, _locate, _kth_listed)
