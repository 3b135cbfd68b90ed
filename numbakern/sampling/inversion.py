"""Tokens for uniforms that the caller supplies, on both devices: the inverse of a running sum."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64
from numbakern.sampling.ordering import index_of, next_float
from numbakern.sampling.passes import MASSES, NO_TOKEN, Passes
from numbakern.sampling.rows import Batch, row_finder
from numbakern.sampling.weighting import probability_scale

#: A search reads this many sums at once, since a GPU thread waits as long for one.
_PROBES = 8


class Given(NamedTuple):
    """Each has an entry for each output. Without `rows`, output i is drawn from row i."""

    rows: nl.Integers
    uniforms: Pointer[f32]


def inverter(dtype: np.dtype, passes: Passes) -> Callable[..., Any]:
    """Make ``invert(batch, work, given, eps, output)``, for rows of probabilities."""
    survey, seek, row_at = passes.survey, passes.seek, row_finder(dtype)

    @nl.device_function
    def invert(batch: Batch, work: Any, given: Given, eps: f32, output: i64) -> i32:
        row, uniform = (
            row_at(batch, nl.read_index(given.rows, output), f32(1)),
            given.uniforms[output],
        )
        peak = survey(row, work, i32(MASSES)) if row.length else f32(0)
        if not peak > f32(0):
            return i32(NO_TOKEN)
        reached = nl.at_most((uniform - eps) * probability_scale(peak), f32(math.inf))
        # The first token whose running sum reaches a value is the last with less before it.
        return index_of(seek(row, work, peak, nl.at_least(next_float(reached, -1), f32(0))))

    return invert


@nl.device_function
def _first_beyond(sums: nl.Floats, start: i64, length: i32, bar: f32) -> i32:
    """Where a row's sums pass `bar` or turn NaN, or else its length."""
    low, high = i32(0), length
    while low < high:
        first, last, step = low, i32(high - 1), i32((high - low + _PROBES - 1) // _PROBES)
        low = high
        for back in nl.unroll(_PROBES):
            probe = min(i32(first + (_PROBES - back) * step - 1), last)
            if not nl.read_float(sums, start + probe) <= bar:
                low, high = i32(first + (_PROBES - 1 - back) * step), probe
    return high


@nl.device_function
def search_sums(sums: nl.Floats, rows: i64, length: i32, given: Given, output: i64) -> i32:
    """sums: [rows, length], each row ascending."""
    number = nl.read_index(given.rows, output)
    if not 0 <= number < rows:
        return i32(NO_TOKEN)
    start = number * length
    bar = nl.at_least(nl.at_most(given.uniforms[output], f32(math.inf)), f32(0))
    found = _first_beyond(sums, start, length, bar)
    if found < length and nl.read_float(sums, start + found) > bar:
        return found
    whole = nl.read_float(sums, start + found - 1) if found else f32(0)
    if not whole > f32(0):
        return i32(NO_TOKEN)
    return _first_beyond(sums, start, i32(found - 1), next_float(whole, -1))
