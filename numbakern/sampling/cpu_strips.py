"""Reading a row on the CPU, a strip at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakern.runtime.cpu.simd import (
    LINE,
    Vec,
    lane_numbers,
    load,
    prefetch,
    resize,
    select,
    splat,
    store,
)
from numbakern.runtime.language import (
    Pointer,
    address_of,
    at_least,
    cast,
    f32,
    helper,
    i32,
    i64,
    u16,
    u32,
)
from numbakern.runtime.unrolling import unroll
from numbakern.sampling.rows import CLASSES, QUAD, STRIP, Row, scalar_reader, storage
from numbakern.sampling.weighting import Weighting

#: A vector has a lane for each class, which also makes it one word of a grammar mask.
Values, Indices = Vec(f32, CLASSES), Vec(i32, CLASSES)


class Work(NamedTuple):
    """One task's memory."""

    strip: Pointer[f32]  # [STRIP]
    peaks: Pointer[f32]  # [segments]
    masses: Pointer[f32]  # [segments]
    choices: Pointer[f32]  # [QUADS] the masses of strips or quads, during a draw
    class_peaks: Pointer[u16]  # [segments, CLASSES] coarse keys
    bins: Pointer[i32]  # [BINS]
    listed: Pointer[i64]  # [MOST_LISTED]


@functools.cache
def strip_reader(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    """Make ``read_strip(row, start, strip)``, which gives the count written and each class's peak.

    It writes whole vectors of float32, with `nothing` for tokens that cannot be drawn.
    """
    stored, widen = storage(dtype)
    Stored, nothing = Vec(stored, CLASSES), weighting.nothing
    quad, lines = scalar_reader(weighting, dtype).quad, CLASSES * dtype.itemsize // LINE

    @helper
    def read_strip(row: Row, start: i64, strip: Pointer[f32]) -> tuple[i64, Any]:
        count = max(min(row.length - start, STRIP), 0)
        whole, source = count & -CLASSES, cast(row.values, stored) + start
        peaks = splat(Values, nothing)
        for at in range(0, whole, CLASSES):
            for line in unroll(lines):
                prefetch(source + (at + STRIP + line * CLASSES // lines))
            values = at_least(widen(resize(u32, load(Stored, source + at))), f32(nothing))
            if address_of(row.allowed):
                bits = splat(Indices, row.allowed[(start + at) >> 5]) >> lane_numbers(Indices)
                values = select(bits & 1 == 1, values, nothing)
            store(strip + at, values)
            peaks = at_least(values, peaks)
        if whole == count:
            return count, peaks
        for at in range(whole, whole + CLASSES, QUAD):
            strip[at], strip[at + 1], strip[at + 2], strip[at + 3] = quad(row, start + at)
        return whole + CLASSES, at_least(load(Values, strip + whole), peaks)

    return read_strip
