"""The weight of the tokens that a lane holds, which is most of the sampler's arithmetic.

A quick sum leaves out the steps for special values. It comes out NaN or infinite whenever they
would have mattered, and only then is the sum taken again with them.
"""

import math
from collections.abc import Callable
from typing import Any

from numbakern.runtime.cuda.ptx import rounded_product
from numbakern.runtime.language import Pointer, at_least, exp2, f32, fma, helper
from numbakern.runtime.unrolling import unroll
from numbakern.sampling.cuda_strips import HELD
from numbakern.sampling.rows import QUAD
from numbakern.sampling.weighting import LOGITS, Weighting, probability_scale


def _adder(term: Callable[..., Any]) -> Callable[..., Any]:
    """Make ``add(values, x, y)``, the sum of ``term(value, x, y)`` in four chains."""

    @helper
    def add(values: Pointer[f32], x: f32, y: f32) -> f32:
        a, b = term(values[0], x, y), term(values[1], x, y)
        c, d = term(values[2], x, y), term(values[3], x, y)
        for quad in unroll(HELD // QUAD - 1):
            more = values + (quad + 1) * QUAD
            a, b = a + term(more[0], x, y), b + term(more[1], x, y)
            c, d = c + term(more[2], x, y), d + term(more[3], x, y)
        return (a + b) + (c + d)

    return add


@helper
def _power(value: f32, sharpness: f32, top: f32) -> f32:
    return exp2(fma(value, sharpness, -top))


_add_powers, _add_at_least = (
    _adder(_power),
    _adder(helper(lambda value, low, _: at_least(value, low))),
)


@helper
def _quick_logit_mass(values: Pointer[f32], peak: f32, sharpness: f32) -> f32:
    """Rounding `top` scales every weight alike, and the last factor takes that back."""
    top = rounded_product(peak, sharpness)
    if not abs(top) < f32(2**22):
        return f32(math.nan)
    return rounded_product(_add_powers(values, sharpness, top), exp2(fma(-peak, sharpness, top)))


@helper
def _quick_probability_mass(values: Pointer[f32], peak: f32, sharpness: f32) -> f32:
    return rounded_product(_add_at_least(values, f32(0), f32(0)), probability_scale(peak))


def mass_adder(weighting: Weighting) -> Callable[..., Any]:
    """Make ``mass_of(values, peak, sharpness)``."""
    quick_mass = _quick_logit_mass if weighting is LOGITS else _quick_probability_mass
    nothing, weight = weighting.nothing, weighting.weight

    @helper
    def careful_weight(value: f32, peak: f32, sharpness: f32) -> f32:
        return weight(at_least(value, f32(nothing)), peak, sharpness)

    careful_mass = _adder(careful_weight)

    @helper
    def mass_of(values: Pointer[f32], peak: f32, sharpness: f32) -> f32:
        mass = quick_mass(values, peak, sharpness)
        return mass if mass < f32(math.inf) else careful_mass(values, peak, sharpness)

    return mass_of
