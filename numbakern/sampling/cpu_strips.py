"""Reading and writing a row on the CPU, a strip at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u16, u32
from numbakern.sampling.narrowing import BINS
from numbakern.sampling.ordering import index_of, lowest_kept, value_of
from numbakern.sampling.rows import (
    CLASSES,
    LINE,
    MOST_SEGMENTS,
    STRIP,
    Row,
    segment_start,
    storage,
    token_reader,
)
from numbakern.sampling.shortlist import LONGEST_SHORTLIST, MOST_GATHERED
from numbakern.sampling.weighting import Weighting

#: A vector is a line, which is also one word of a grammar mask. Each of its lanes is a class.
Values, Indices = nl.Vec(f32, LINE), nl.Vec(i32, LINE)


class Work(NamedTuple):
    """One task's memory."""

    strip: Pointer[f32]
    peaks: Pointer[f32]  # of the segments
    masses: Pointer[f32]
    choices: Pointer[f32]  # the masses that a draw picks among
    class_peaks: Pointer[f32]  # [segments, CLASSES]
    bins: Pointer[i32]
    gathered: Pointer[i64]
    # One value each: see `cpu_sharing`.
    part: Pointer[i32]
    parts: Pointer[i32]
    goes_on: Pointer[i32]
    pool: Pointer[i64]


new_work = nl.local_struct(
    Work,
    strip=STRIP,
    peaks=MOST_SEGMENTS,
    masses=MOST_SEGMENTS,
    choices=LONGEST_SHORTLIST // 4,
    class_peaks=MOST_SEGMENTS * CLASSES,
    bins=BINS,
    gathered=MOST_GATHERED + 1,
)


@nl.device_function
def reaches(row: Row, work: Work, segment: i64, cut: i64) -> bool:
    """Whether `cut` may keep a token of the segment."""
    return work.peaks[segment] >= lowest_kept(cut, segment_start(row, segment))


class StripReader(NamedTuple):
    """Strips are whole lines of float32, in the row itself where it has them or else in `work`.

    Forbidden tokens and those past the end are `nothing`. NaN and lower values stay as they are.
    """

    #: ``whole(row, work, strip)`` points to the values, and gives their count.
    whole: Callable[..., Any]
    #: ``kept(row, work, strip, cut)`` also gives a value: `cut` keeps exactly those that reach it.
    kept: Callable[..., Any]
    #: ``fetch(row, index)`` asks memory for the line a strip further on.
    fetch: Callable[..., Any]


@functools.cache
def strip_reader(weighting: Weighting, dtype: np.dtype) -> StripReader:
    (stored, widen), read_token = storage(dtype), token_reader(weighting, dtype)
    Stored, nothing, subtracts = nl.Vec(stored, LINE), weighting.nothing, weighting.subtracts
    is_float32, cache_lines = dtype.itemsize == 4, LINE * dtype.itemsize // nl.CACHE_LINE

    @nl.device_function
    def read_line(first: Pointer[Any], index: i64) -> Any:
        return widen(nl.resize(u32, nl.load(Stored, nl.cast(first, stored) + index)))

    @nl.device_function
    def read_whole(row: Row, work: Work, strip: i64) -> tuple[Pointer[f32], i64]:
        start = strip * STRIP
        count = max(min(row.length - start, STRIP), 0)
        whole, is_plain = (
            count & -LINE,
            nl.address_of(row.allowed) | nl.address_of(row.subtracted) == 0,
        )
        if is_float32 and is_plain and whole == count:
            return nl.cast(row.values, f32) + start, count
        for at in nl.span(0, whole, LINE):
            values = read_line(row.values, start + at)
            if subtracts and nl.address_of(row.subtracted):
                values -= nl.at_least(read_line(row.subtracted, start + at), f32(0))
            if nl.address_of(row.allowed):
                bits = nl.splat(Indices, row.allowed[(start + at) >> 5]) >> nl.lane_indices(Indices)
                values = nl.select(bits & 1 == 1, values, nothing)
            nl.store(work.strip + at, values)
        padded = count + LINE - 1 & -LINE
        for at in nl.span(whole, padded, 1):
            work.strip[at] = read_token(row, i32(start + at))
        return work.strip, padded

    @nl.device_function
    def read_kept(row: Row, work: Work, strip: i64, cut: i64) -> tuple[Pointer[f32], i64, f32]:
        source, count = read_whole(row, work, strip)
        if index_of(cut) // STRIP == strip:
            for at in nl.span(0, count, LINE):
                values = nl.load(Values, source + at)
                is_late = nl.lane_indices(Indices) > index_of(cut) - strip * STRIP - at
                is_dropped = is_late & (values == value_of(cut))
                nl.store(work.strip + at, nl.select(is_dropped, nl.splat(Values, nothing), values))
            source = work.strip
        return source, count, lowest_kept(cut, strip * STRIP)

    @nl.device_function
    def fetch(row: Row, index: i64) -> None:
        for part in nl.unroll(cache_lines):
            nl.prefetch(nl.cast(row.values, stored) + (index + STRIP + part * LINE // cache_lines))

    return StripReader(read_whole, read_kept, fetch)


@nl.device_function
def write_line(work: Work, values: Any, target: nl.Floats, at: i64, count: i64) -> None:
    """Write the first `count` values, or all. None is NaN."""
    if count < LINE:
        nl.store(work.choices, values)
        for lane in nl.span(0, count, 1):
            nl.write_float(target, at + lane, work.choices[lane])
    elif target.code == nl.FLOAT32_CODE:
        nl.store(nl.cast(target.data, f32) + at, values)
    elif target.code == nl.FLOAT16_CODE:
        nl.store(nl.cast(target.data, u16) + at, nl.resize(u16, nl.float_to_half(values)))
    else:
        nl.store(
            nl.cast(target.data, u16) + at,
            nl.resize(u16, nl.nearest_bfloat16(nl.bitcast(Indices, values))),
        )
