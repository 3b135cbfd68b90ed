"""Reading a row on the GPU: which warp reads which strip, and which lane holds which token.

A cluster shares a row. Its warps take segments in turn, and keep the same ones in every pass. In a
strip, a lane holds every 32nd quad, so that a warp's loads are contiguous. A lane's tokens in a
segment are one class.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime.cuda.collectives import cluster_rank, cluster_size, lane_number, warp_number
from numbakern.runtime.cuda.ptx import (
    WARP,
    load_2_words,
    load_4_words,
    shared_array,
    thread_number,
)
from numbakern.runtime.language import (
    Pointer,
    address_of,
    at_least,
    cast,
    f32,
    helper,
    i32,
    local_array,
    trailing_zeros,
    u16,
    u32,
)
from numbakern.runtime.unrolling import unroll
from numbakern.sampling.rows import CLASSES, MOST_SEGMENTS, QUAD, STRIP, Row, storage
from numbakern.sampling.weighting import Weighting

#: A block has a thread for each segment of a row, each quad of a strip and each bin of a tally.
THREADS = 256
WARPS = THREADS // WARP
#: The tokens of a strip that one lane holds.
HELD = STRIP // WARP

held_values = local_array(f32, HELD)
_class_peaks = shared_array(u16, MOST_SEGMENTS * CLASSES)


@helper
def turns(row: Row) -> i32:
    """How many segments this warp owns. A cluster's size is a power of two."""
    stride = i32(cluster_size() * WARPS)
    return i32(i32(row.segments - segment_in_turn(0) + stride - 1) >> trailing_zeros(stride))


@helper
def segment_in_turn(turn: i32) -> i32:
    return i32((turn * WARPS + warp_number()) * cluster_size() + cluster_rank())


@helper
def strips_of(row: Row, segment: i32) -> range:
    return range(i32(segment * row.strips), i32((segment + 1) * row.strips))


@helper
def class_peak(turn: i32) -> Pointer[u16]:
    """Where this thread keeps the coarse key of its largest token in that turn's segment."""
    return _class_peaks() + i32(turn * THREADS + thread_number())


@helper
def lane_start(strip: i32) -> i32:
    """The index of the first token that this lane holds."""
    return i32(strip * STRIP + lane_number() * QUAD)


@helper
def held_offset(held: i32) -> i32:
    """How far past `lane_start` the value at `held` lies."""
    return i32((held >> 2) * (WARP * QUAD) + (held & 3))


@helper
def largest_held(values: Pointer[f32]) -> f32:
    """NaN only if all are. Four chains, since each step takes several cycles."""
    a, b, c, d = values[0], values[1], values[2], values[3]
    for quad in unroll(HELD // QUAD - 1):
        more = values + (quad + 1) * QUAD
        a, b, c, d = (
            at_least(a, more[0]),
            at_least(b, more[1]),
            at_least(c, more[2]),
            at_least(d, more[3]),
        )
    return at_least(at_least(a, b), at_least(c, d))


@functools.cache
def strip_reader(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    """Make ``read_strip(row, strip, values)``.

    Forbidden tokens and those past the end are `nothing`. NaN and lower values stay as they are.
    """
    stored, widen = storage(dtype)
    nothing, value_bytes = weighting.nothing, dtype.itemsize

    @helper
    def read_aligned_quad(source: Pointer[Any], values: Pointer[f32]) -> None:
        if value_bytes == 4:
            a, b, c, d = load_4_words(source)
        else:
            a, c = load_2_words(source)
            b, d = u32(a >> 16), u32(c >> 16)
        values[0], values[1], values[2], values[3] = widen(a), widen(b), widen(c), widen(d)

    @helper
    def read_strip(row: Row, strip: i32, values: Pointer[f32]) -> None:
        start = lane_start(strip)
        source, left = cast(row.values, stored) + start, i32(row.length - start)
        is_aligned = address_of(row.values) & QUAD * value_bytes - 1 == 0
        if is_aligned & (i32((strip + 1) * STRIP) <= row.length):
            for quad in unroll(HELD // QUAD):
                read_aligned_quad(source + quad * WARP * QUAD, values + quad * QUAD)
        else:
            for held in unroll(HELD):
                values[held] = f32(nothing)
                if held_offset(held) < left:
                    values[held] = widen(source[held_offset(held)])
        if address_of(row.allowed):
            words, shift = row.allowed + (start >> 5), u32(start & 31)
            for quad in unroll(HELD // QUAD):
                bits = u32(words[quad * QUAD] >> shift) if quad * WARP * QUAD < left else u32(0)
                for i in unroll(QUAD):
                    if bits & 1 << i == 0:
                        values[quad * QUAD + i] = f32(nothing)

    return read_strip
