"""Reading and writing a row on the GPU: which warp has which strip, and which lane which token.

A cluster shares a row. Its warps take segments in turn, and keep the same ones in every pass. In a
strip, a lane holds every 32nd *quad* of four tokens, so that a warp's loads are contiguous.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u16, u32
from numbakern.sampling.ordering import index_of, lowest_kept, value_of
from numbakern.sampling.rows import CLASSES, MOST_SEGMENTS, STRIP, STRIP_BITS, Row, storage
from numbakern.sampling.weighting import Weighting

#: A block has a thread for each bin of a tally, and for each four tokens of a shortlist.
THREADS = 256
WARPS = THREADS // nl.WARP
QUAD = 4
#: The tokens, and quads, of a strip that one lane holds.
HELD = STRIP // nl.WARP
QUADS = HELD // QUAD
#: The segments whose masses one lane holds.
HELD_SEGMENTS = MOST_SEGMENTS // nl.WARP

held_values, held_quads = nl.local_array(f32, HELD), nl.local_array(f32, QUADS)
_held_words = nl.local_array(u32, HELD)
#: The peaks that a survey leaves: of each class, or for skipping, of each thread in each turn.
survey_peaks = nl.shared_array(f32, MOST_SEGMENTS * CLASSES)


class Work(NamedTuple):
    """A thread's registers that outlast a pass."""

    masses: Pointer[f32]  # every warp has them all: lane l holds segments 8 l and up
    weighings: Pointer[i32]  # so far, which numbers the mailbox's even rounds
    turn_peak: Pointer[f32]  # lane t holds the peak of this warp's segment in turn t
    live_turns: Pointer[u32]  # a bit for each turn with tokens in the last window tallied
    group: Pointer[i32]  # the level and index of this thread's group: see `cuda_classes`
    selected: Pointer[i32]  # the count of classes that a shortlist reads


@nl.device_function
def leader() -> i32:
    """The block that finishes a row alone. Blocks of one rank tend to share processors."""
    return i32((u32(nl.cluster_index() * 0x9E3779B9) >> 16) * nl.cluster_size() >> 16)


@nl.device_function
def leads() -> bool:
    return nl.cluster_rank() == leader()


@nl.device_function
def my_share(count: i32) -> Iterable[i32]:
    """This warp's numbers, when the cluster's warps take those below `count` in turn."""
    return nl.span(
        nl.warp_index() * nl.cluster_size() + nl.cluster_rank(), count, nl.cluster_size() * WARPS
    )


@nl.device_function
def lane_peak_in(turn: i32) -> Pointer[f32]:
    return survey_peaks() + i32(i32(turn) * THREADS + nl.thread_index())


@nl.device_function
def lane_start(strip: i32) -> i32:
    """The index of the first token that this lane holds."""
    return i32(strip * STRIP + nl.lane_index() * QUAD)


@nl.device_function
def held_offset(held: i32) -> i32:
    """How far past `lane_start` the value at `held` lies."""
    return i32((held >> 2) * (nl.WARP * QUAD) + (held & 3))


def _quad_folder(combine: Callable[..., Any]) -> tuple[Any, Any]:
    """Make ``by_quad(values, quads)``, and ``by_line(quads)``, which gives line l to lane l.

    Eight lanes share eight lines. At each step, a lane gives away half of those it has.
    """

    @nl.device_function
    def by_quad(values: Pointer[f32], quads: Pointer[f32]) -> None:
        for quad in nl.unroll(QUADS):
            four = values + quad * QUAD
            quads[quad] = combine(combine(four[0], four[1]), combine(four[2], four[3]))

    @nl.device_function
    def by_line(quads: Pointer[f32]) -> f32:
        for step in nl.unroll(3):
            half = 4 >> step
            for quad in nl.unroll(4):
                if quad < half:
                    a, b = quads[quad], quads[quad + half]
                    kept, given = (b, a) if nl.lane_index() & half else (a, b)
                    quads[quad] = combine(kept, nl.shuffle_xor(given, half))
        return nl.shuffle(quads[0], (nl.lane_index() & 3) * 8 + (nl.lane_index() >> 2))

    return by_quad, by_line


quad_peaks, line_peak = _quad_folder(nl.at_least)
quad_sums, line_sum = _quad_folder(nl.device_function(lambda a, b: a + b))


@nl.device_function
def largest_quad(quads: Pointer[f32]) -> f32:
    """NaN only if all are."""
    low = nl.at_least(nl.at_least(quads[0], quads[1]), nl.at_least(quads[2], quads[3]))
    return nl.at_least(
        low, nl.at_least(nl.at_least(quads[4], quads[5]), nl.at_least(quads[6], quads[7]))
    )


@nl.device_function
def fill(values: Pointer[f32], value: f32) -> None:
    """Values that a branch left unset would also hold registers all the way round its loop."""
    for held in nl.unroll(HELD):
        values[held] = value


@nl.device_function
def drop_late_ties(values: Pointer[f32], strip: i32, cut: i64, nothing: f32) -> f32:
    """Give the lowest value that `cut` keeps in the strip, after which no index matters."""
    if index_of(cut) >> STRIP_BITS == strip:
        last, tie = i32(index_of(cut) - lane_start(strip)), value_of(cut)
        for held in nl.unroll(HELD):
            is_dropped = (held_offset(held) > last) & (values[held] == tie)
            values[held] = nothing if is_dropped else values[held]
    return lowest_kept(cut, strip * STRIP)


@nl.device_function
def keep_only(values: Pointer[f32], strip: i32, cut: i64, nothing: f32) -> None:
    lowest = drop_late_ties(values, strip, cut, nothing)
    for held in nl.unroll(HELD):
        values[held] = values[held] if values[held] >= lowest else nothing


@functools.cache
def strip_reader(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    """Make ``read_strip(row, strip, values)``.

    Forbidden tokens and those past the end are `nothing`. NaN and lower values stay as they are.
    """
    stored, widen = storage(dtype)
    nothing, subtracts, value_bytes = weighting.nothing, weighting.subtracts, dtype.itemsize

    @nl.device_function
    def read_aligned_quad(source: Pointer[Any], values: Pointer[f32]) -> None:
        if value_bytes == 4:
            a, b, c, d = nl.load_4_words(source)
        else:
            a, c = nl.load_2_words(source)
            b, d = u32(a >> 16), u32(c >> 16)
        values[0], values[1], values[2], values[3] = widen(a), widen(b), widen(c), widen(d)

    @nl.device_function
    def read_stored(first: Pointer[Any], length: i32, strip: i32, values: Pointer[f32]) -> None:
        source, left = nl.cast(first, stored) + lane_start(strip), i32(length - lane_start(strip))
        is_aligned = nl.address_of(first) & QUAD * value_bytes - 1 == 0
        if is_aligned & (i32((strip + 1) * STRIP) <= length):
            for quad in nl.unroll(QUADS):
                read_aligned_quad(source + quad * nl.WARP * QUAD, values + quad * QUAD)
        else:
            for held in nl.unroll(HELD):
                values[held] = f32(nothing)
                if held_offset(held) < left:
                    values[held] = widen(source[held_offset(held)])

    @nl.device_function
    def read_strip(row: Row, strip: i32, values: Pointer[f32]) -> None:
        read_stored(row.values, row.length, strip, values)
        if subtracts and nl.address_of(row.subtracted):
            others = held_values()
            read_stored(row.subtracted, row.length, strip, others)
            for held in nl.unroll(HELD):
                values[held] -= nl.at_least(others[held], f32(0))
        if nl.address_of(row.allowed):
            start = lane_start(strip)
            words, shift, left = row.allowed + (start >> 5), u32(start & 31), row.length - start
            for quad in nl.unroll(QUADS):
                bits = u32(words[quad * QUAD] >> shift) if quad * nl.WARP * QUAD < left else u32(0)
                for i in nl.unroll(QUAD):
                    if bits & 1 << i == 0:
                        values[quad * QUAD + i] = f32(nothing)

    return read_strip


@nl.device_function
def write_strip(row: Row, strip: i32, values: Pointer[f32], target: nl.Floats, start: i64) -> None:
    """The row begins at `start` in the target. No value is NaN."""
    at, left = start + lane_start(strip), i32(row.length - lane_start(strip))
    words, is_whole = _held_words(), i32((strip + 1) * STRIP) <= row.length
    for held in nl.unroll(HELD):
        words[held] = nl.float_bits(values[held])
    if target.code == nl.FLOAT32_CODE:
        wide = nl.cast(target.data, u32) + at
        if is_whole & (nl.address_of(wide) & 15 == 0):
            for quad in nl.unroll(QUADS):
                four, address = words + quad * QUAD, nl.address_of(wide + quad * nl.WARP * QUAD)
                nl.stream_out_4_words(address, four[0], four[1], four[2], four[3])
        else:
            for held in nl.unroll(HELD):
                if held_offset(held) < left:
                    wide[held_offset(held)] = words[held]
        return
    if target.code == nl.FLOAT16_CODE:
        for held in nl.unroll(HELD):
            words[held] = nl.float_to_half(values[held])
    else:
        for held in nl.unroll(HELD):
            words[held] = nl.nearest_bfloat16(words[held])
    narrow = nl.cast(target.data, u16) + at
    if is_whole & (nl.address_of(narrow) & 7 == 0):
        for quad in nl.unroll(QUADS):
            four, address = words + quad * QUAD, nl.address_of(narrow + quad * nl.WARP * QUAD)
            first, second = (
                nl.permute(four[0], four[1], 0x5410),
                nl.permute(four[2], four[3], 0x5410),
            )
            nl.stream_out_2_words(address, first, second)
    else:
        for held in nl.unroll(HELD):
            if held_offset(held) < left:
                narrow[held_offset(held)] = words[held]
