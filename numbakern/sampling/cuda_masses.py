"""The weight of the tokens that a lane holds, which is most of the sampler's arithmetic.

A quick sum leaves out the steps for special values. It comes out NaN or infinite whenever they
would have mattered, and only then is the sum taken again with them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32
from numbakern.sampling.cuda_strips import QUAD, QUADS
from numbakern.sampling.weighting import LOGITS, Weighting, probability_scale


def _adder(term: Callable[..., Any]) -> Callable[..., Any]:
    """Make ``add(values, x, y, z)``, which sums ``term(total, value, x, y, z)``."""

    @nl.device_function
    def add(values: Pointer[f32], x: f32, y: f32, z: f32) -> f32:
        a = b = c = d = f32(-0.0)  # four chains, since each step takes several cycles
        for quad in nl.unroll(QUADS):
            four = values + quad * QUAD
            a, b = term(a, four[0], x, y, z), term(b, four[1], x, y, z)
            c, d = term(c, four[2], x, y, z), term(d, four[3], x, y, z)
        return (a + b) + (c + d)

    return add


@nl.device_function
def _plus_one(total: f32, value: f32, lowest: f32, y: f32, z: f32) -> f32:
    return total + nl.one_if_at_least(value, lowest)


_count = _adder(_plus_one)


@nl.device_function
def count_from(values: Pointer[f32], lowest: f32) -> f32:
    return _count(values, lowest, f32(0), f32(0))


@functools.cache
def mass_adder(weighting: Weighting, is_cut: bool = False) -> Callable[..., Any]:
    """Make ``mass_of(values, peak, sharpness, lowest)``. Only if `is_cut` does `lowest` count."""
    nothing, weight, of_logits = weighting.nothing, weighting.weight, weighting is LOGITS

    @nl.device_function
    def plus_quickly(total: f32, value: f32, lowest: f32, top: f32, sharpness: f32) -> f32:
        term = nl.exp2(nl.fma(value, sharpness, -top)) if of_logits else value
        if is_cut:
            return nl.fma(term, nl.one_if_at_least(value, lowest), total)
        return total + (term if of_logits else nl.at_least(term, f32(0)))

    @nl.device_function
    def plus_carefully(total: f32, value: f32, lowest: f32, peak: f32, sharpness: f32) -> f32:
        value = nl.at_least(value, f32(nothing))
        is_kept = nl.one_if_at_least(value, lowest) if is_cut else f32(1)
        return nl.fma(weight(value, peak, sharpness), is_kept, total)

    add_quickly, add_carefully = _adder(plus_quickly), _adder(plus_carefully)

    @nl.device_function
    def mass_of(values: Pointer[f32], peak: f32, sharpness: f32, lowest: f32) -> f32:
        top, mass = nl.multiply_unfused(peak, sharpness) if of_logits else f32(0), f32(math.nan)
        if abs(top) < f32(2**22):
            # Rounding `top` scales every logit's weight alike, and the factor takes that back.
            factor = (
                nl.exp2(nl.fma(-peak, sharpness, top)) if of_logits else probability_scale(peak)
            )
            mass = nl.multiply_unfused(add_quickly(values, lowest, top, sharpness), factor)
        return mass if mass < f32(math.inf) else add_carefully(values, lowest, peak, sharpness)

    return mass_of
