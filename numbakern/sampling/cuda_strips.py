"""Reading and writing a row on the GPU: which warp has which strip, and which lane which token.

A cluster shares a row. Its warps take segments in turn, and keep the same ones in every pass. In a
strip, a lane holds every 32nd *quad* of four tokens, so that a warp's loads are contiguous.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from numbakern.runtime.cuda.collectives import (
    cluster_number,
    cluster_rank,
    cluster_size,
    from_lane,
    from_lane_xor,
    lane_number,
    warp_number,
)
from numbakern.runtime.cuda.ptx import (
    WARP,
    load_2_words,
    load_4_words,
    permute,
    shared_array,
    stream_out_2_words,
    stream_out_4_words,
    thread_number,
)
from numbakern.runtime.language import (
    Pointer,
    address_of,
    at_least,
    cast,
    f32,
    float_bits,
    float_to_half,
    helper,
    i32,
    i64,
    local_array,
    u16,
    u32,
)
from numbakern.runtime.operands import FLOAT16_CODE, FLOAT32_CODE, Floats, nearest_bfloat16
from numbakern.runtime.unrolling import span, unroll
from numbakern.sampling.ordering import index_of, lowest_kept, value_of
from numbakern.sampling.rows import CLASSES, MOST_SEGMENTS, STRIP, STRIP_BITS, Row, storage
from numbakern.sampling.weighting import Weighting

#: A block has a thread for each bin of a tally, and for each four tokens of a shortlist.
THREADS = 256
WARPS = THREADS // WARP
QUAD = 4
#: The tokens, and quads, of a strip that one lane holds.
HELD = STRIP // WARP
QUADS = HELD // QUAD
#: The segments whose masses one lane holds.
HELD_SEGMENTS = MOST_SEGMENTS // WARP

held_values, held_quads = local_array(f32, HELD), local_array(f32, QUADS)
_held_words = local_array(u32, HELD)
#: The peaks that a survey leaves: of each class, or for skipping, of each thread in each turn.
survey_peaks = shared_array(f32, MOST_SEGMENTS * CLASSES)


class Work(NamedTuple):
    """A thread's registers that outlast a pass."""

    masses: Pointer[f32]  # every warp has them all: lane l holds segments 8 l and up
    weighings: Pointer[i32]  # so far, which numbers the mailbox's even rounds
    turn_peak: Pointer[f32]  # lane t holds the peak of this warp's segment in turn t
    live_turns: Pointer[u32]  # a bit for each turn with tokens in the last window tallied
    group: Pointer[i32]  # the level and index of this thread's group: see `cuda_classes`
    selected: Pointer[i32]  # the count of classes that a shortlist reads


@helper
def leader() -> i32:
    """The block that finishes a row alone. Blocks of one rank tend to share processors."""
    return i32((u32(cluster_number() * 0x9E3779B9) >> 16) * cluster_size() >> 16)


@helper
def leads() -> bool:
    return cluster_rank() == leader()


@helper
def my_share(count: i32) -> Iterable[i32]:
    """This warp's numbers, when the cluster's warps take those below `count` in turn."""
    return span(warp_number() * cluster_size() + cluster_rank(), count, cluster_size() * WARPS)


@helper
def lane_peak_in(turn: i32) -> Pointer[f32]:
    return survey_peaks() + i32(i32(turn) * THREADS + thread_number())


@helper
def lane_start(strip: i32) -> i32:
    """The index of the first token that this lane holds."""
    return i32(strip * STRIP + lane_number() * QUAD)


@helper
def held_offset(held: i32) -> i32:
    """How far past `lane_start` the value at `held` lies."""
    return i32((held >> 2) * (WARP * QUAD) + (held & 3))


def _quad_folder(combine: Callable[..., Any]) -> tuple[Any, Any]:
    """Make ``by_quad(values, quads)``, and ``by_line(quads)``, which gives line l to lane l.

    Eight lanes share eight lines. At each step, a lane gives away half of those it has.
    """

    @helper
    def by_quad(values: Pointer[f32], quads: Pointer[f32]) -> None:
        for quad in unroll(QUADS):
            four = values + quad * QUAD
            quads[quad] = combine(combine(four[0], four[1]), combine(four[2], four[3]))

    @helper
    def by_line(quads: Pointer[f32]) -> f32:
        for step in unroll(3):
            half = 4 >> step
            for quad in unroll(4):
                if quad < half:
                    a, b = quads[quad], quads[quad + half]
                    kept, given = (b, a) if lane_number() & half else (a, b)
                    quads[quad] = combine(kept, from_lane_xor(given, half))
        return from_lane(quads[0], (lane_number() & 3) * 8 + (lane_number() >> 2))

    return by_quad, by_line


quad_peaks, line_peak = _quad_folder(at_least)
quad_sums, line_sum = _quad_folder(helper(lambda a, b: a + b))


@helper
def largest_quad(quads: Pointer[f32]) -> f32:
    """NaN only if all are."""
    low = at_least(at_least(quads[0], quads[1]), at_least(quads[2], quads[3]))
    return at_least(low, at_least(at_least(quads[4], quads[5]), at_least(quads[6], quads[7])))


@helper
def fill(values: Pointer[f32], value: f32) -> None:
    """Values that a branch left unset would also hold registers all the way round its loop."""
    for held in unroll(HELD):
        values[held] = value


@helper
def drop_late_ties(values: Pointer[f32], strip: i32, cut: i64, nothing: f32) -> f32:
    """Give the lowest value that `cut` keeps in the strip, after which no index matters."""
    if index_of(cut) >> STRIP_BITS == strip:
        last, tie = i32(index_of(cut) - lane_start(strip)), value_of(cut)
        for held in unroll(HELD):
            is_dropped = (held_offset(held) > last) & (values[held] == tie)
            values[held] = nothing if is_dropped else values[held]
    return lowest_kept(cut, strip * STRIP)


@helper
def keep_only(values: Pointer[f32], strip: i32, cut: i64, nothing: f32) -> None:
    lowest = drop_late_ties(values, strip, cut, nothing)
    for held in unroll(HELD):
        values[held] = values[held] if values[held] >= lowest else nothing


@functools.cache
def strip_reader(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    """Make ``read_strip(row, strip, values)``.

    Forbidden tokens and those past the end are `nothing`. NaN and lower values stay as they are.
    """
    stored, widen = storage(dtype)
    nothing, subtracts, value_bytes = weighting.nothing, weighting.subtracts, dtype.itemsize

    @helper
    def read_aligned_quad(source: Pointer[Any], values: Pointer[f32]) -> None:
        if value_bytes == 4:
            a, b, c, d = load_4_words(source)
        else:
            a, c = load_2_words(source)
            b, d = u32(a >> 16), u32(c >> 16)
        values[0], values[1], values[2], values[3] = widen(a), widen(b), widen(c), widen(d)

    @helper
    def read_stored(first: Pointer[Any], length: i32, strip: i32, values: Pointer[f32]) -> None:
        source, left = cast(first, stored) + lane_start(strip), i32(length - lane_start(strip))
        is_aligned = address_of(first) & QUAD * value_bytes - 1 == 0
        if is_aligned & (i32((strip + 1) * STRIP) <= length):
            for quad in unroll(QUADS):
                read_aligned_quad(source + quad * WARP * QUAD, values + quad * QUAD)
        else:
            for held in unroll(HELD):
                values[held] = f32(nothing)
                if held_offset(held) < left:
                    values[held] = widen(source[held_offset(held)])

    @helper
    def read_strip(row: Row, strip: i32, values: Pointer[f32]) -> None:
        read_stored(row.values, row.length, strip, values)
        if subtracts and address_of(row.subtracted):
            others = held_values()
            read_stored(row.subtracted, row.length, strip, others)
            for held in unroll(HELD):
                values[held] -= at_least(others[held], f32(0))
        if address_of(row.allowed):
            start = lane_start(strip)
            words, shift, left = row.allowed + (start >> 5), u32(start & 31), row.length - start
            for quad in unroll(QUADS):
                bits = u32(words[quad * QUAD] >> shift) if quad * WARP * QUAD < left else u32(0)
                for i in unroll(QUAD):
                    if bits & 1 << i == 0:
                        values[quad * QUAD + i] = f32(nothing)

    return read_strip


@helper
def write_strip(row: Row, strip: i32, values: Pointer[f32], target: Floats, start: i64) -> None:
    """The row begins at `start` in the target. No value is NaN."""
    at, left = start + lane_start(strip), i32(row.length - lane_start(strip))
    words, is_whole = _held_words(), i32((strip + 1) * STRIP) <= row.length
    for held in unroll(HELD):
        words[held] = float_bits(values[held])
    if target.code == FLOAT32_CODE:
        wide = cast(target.data, u32) + at
        if is_whole & (address_of(wide) & 15 == 0):
            for quad in unroll(QUADS):
                four, address = words + quad * QUAD, address_of(wide + quad * WARP * QUAD)
                stream_out_4_words(address, four[0], four[1], four[2], four[3])
        else:
            for held in unroll(HELD):
                if held_offset(held) < left:
                    wide[held_offset(held)] = words[held]
        return
    if target.code == FLOAT16_CODE:
        for held in unroll(HELD):
            words[held] = float_to_half(values[held])
    else:
        for held in unroll(HELD):
            words[held] = nearest_bfloat16(words[held])
    narrow = cast(target.data, u16) + at
    if is_whole & (address_of(narrow) & 7 == 0):
        for quad in unroll(QUADS):
            four, address = words + quad * QUAD, address_of(narrow + quad * WARP * QUAD)
            first, second = permute(four[0], four[1], 0x5410), permute(four[2], four[3], 0x5410)
            stream_out_2_words(address, first, second)
    else:
        for held in unroll(HELD):
            if held_offset(held) < left:
                narrow[held_offset(held)] = words[held]
