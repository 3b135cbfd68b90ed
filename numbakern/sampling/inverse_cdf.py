"""Inverse CDF, on both devices: tokens for uniforms that the caller supplies."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64
from numbakern.sampling.ordering import index_of, next_float
from numbakern.sampling.reduce import SUMS
from numbakern.sampling.rows import Batch, Logits, make_row_at
from numbakern.sampling.settings import NO_TOKEN
from numbakern.sampling.steps import Steps
from numbakern.sampling.weighting import probability_factor

#: A search reads this many sums at once, since a GPU thread waits as long for one.
_PROBES = 8


class GivenUniforms(NamedTuple):
    """Each has an entry for each output. Without `rows`, output i is drawn from row i."""

    rows: nl.Integers
    uniforms: Pointer[f32]


def make_inverse_cdf(dtype: np.dtype, steps: Steps) -> Callable[..., Any]:
    """Make ``inverse_cdf(batch, work, given, eps, output)``, for rows of probabilities."""
    reduce_row, seek, row_at = steps.reduce_row, steps.seek, make_row_at(dtype)

    @nl.device_function
    def inverse_cdf(batch: Batch, work: Any, given: GivenUniforms, eps: f32, output: i64) -> i32:
        row = row_at(batch, nl.read_index(given.rows, output), f32(1))
        uniform = given.uniforms[output]
        row_max = reduce_row(row, work, i32(SUMS)) if row.length else f32(0)
        if not row_max > f32(0):
            return i32(NO_TOKEN)
        reached = nl.at_most((uniform - eps) * probability_factor(row_max), f32(math.inf))
        # The first token whose running sum reaches a value is the last with less before it.
        return index_of(seek(row, work, row_max, nl.at_least(next_float(reached, -1), f32(0))))

    return inverse_cdf


@nl.device_function
def _first_beyond(sums: nl.Floats, start: i64, length: i32, threshold: f32) -> i32:
    """Where a row's sums pass `threshold` or turn NaN, or else its length."""
    low, high = i32(0), length
    while low < high:
        first, last, step = low, i32(high - 1), i32(nl.ceil_div(high - low, _PROBES))
        low = high
        for back in nl.unroll(_PROBES):
            probe = min(i32(first + (_PROBES - back) * step - 1), last)
            if not nl.read_float(sums, start + probe) <= threshold:
                low, high = i32(first + (_PROBES - 1 - back) * step), probe
    return high


@nl.device_function
def search_sums(rows: Logits, given: GivenUniforms, output: i64) -> i32:
    """Each row ascends."""
    sums, length, number = rows.values, i32(rows.vocabulary), nl.read_index(given.rows, output)
    if not 0 <= number < rows.rows:
        return i32(NO_TOKEN)
    start = number * rows.stride
    threshold = nl.at_least(nl.at_most(given.uniforms[output], f32(math.inf)), f32(0))
    found = _first_beyond(sums, start, length, threshold)
    if found < length and nl.read_float(sums, start + found) > threshold:
        return found
    whole = nl.read_float(sums, start + found - 1) if found else f32(0)
    if not whole > f32(0):
        return i32(NO_TOKEN)
    return _first_beyond(sums, start, i32(found - 1), next_float(whole, -1))
