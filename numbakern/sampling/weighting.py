"""How a row's values become weights. Logits and probabilities differ in nothing else.

Weights are relative to a *peak*, the largest value in sight. These functions work on a scalar or
a vector of values.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from numbakern.runtime.language import (
    Lanes,
    at_most,
    bits_to_float,
    exp2,
    f32,
    float_bits,
    helper,
    i32,
)


@dataclass(frozen=True, eq=False)
class Weighting:
    name: str
    #: The value of a token that cannot be drawn. NaN and anything lower are raised to it.
    nothing: float
    #: ``weight(value, peak, sharpness)``, for a `peak` above `nothing`.
    weight: Callable[..., Any]
    #: ``rescale(old_peak, new_peak, sharpness)`` turns weights under one peak into the other's.
    rescale: Callable[..., Any]
    #: ``min_p_floor(min_p, peak, sharpness)`` is the lowest value that min-p keeps.
    min_p_floor: Callable[..., Any]
    #: Whether a row's values are its own less those of a second row.
    subtracts: bool = False

    def __str__(self) -> str:
        return self.name


@helper
def _logit_weight(value: Lanes, peak: f32, sharpness: f32) -> Lanes:
    """`sharpness` is log2(e) over the temperature, and infinite for a greedy row.

    The product is NaN only at the peak itself, when that or `sharpness` is infinite. Taking NaN
    as 0 gives those tokens weight 1, and all others get 0.
    """
    return exp2(at_most((value - peak) * sharpness, f32(0)))


@helper
def _logit_floor(min_p: f32, peak: f32, sharpness: f32) -> f32:
    return at_most(peak + f32(math.log2(min_p)) / sharpness, peak)


_EXPONENT, _TWO_TO_MINUS_127 = 0x7F800000, 0x00400000


@helper
def _octave(peak: f32) -> f32:
    """The power of two at or below a peak, but no less than can be inverted."""
    return bits_to_float(max(i32(float_bits(peak) & _EXPONENT), i32(_TWO_TO_MINUS_127)))


@helper
def probability_scale(peak: f32) -> f32:
    """The inverse of the peak's octave. It scales exactly, and keeps any row's sum in float32."""
    bits = i32(0x7F000000 - (float_bits(peak) & _EXPONENT))
    return bits_to_float(max(bits, i32(_TWO_TO_MINUS_127))) if bits >= 0 else f32(0)


@helper
def _probability_weight(value: Lanes, peak: f32, sharpness: f32) -> Lanes:
    """An infinite peak scales by 0. Only infinite values, which then give NaN, have weight."""
    return at_most(value * probability_scale(peak), f32(4))


@helper
def _probability_rescale(old_peak: f32, new_peak: f32, sharpness: f32) -> f32:
    return at_most(_octave(old_peak) * probability_scale(new_peak), f32(1))


@helper
def _probability_floor(min_p: f32, peak: f32, sharpness: f32) -> f32:
    return min_p * peak


LOGITS = Weighting("logits", -math.inf, _logit_weight, _logit_weight, _logit_floor)
PROBABILITIES = Weighting(
    "probabilities", 0.0, _probability_weight, _probability_rescale, _probability_floor
)
WEIGHTINGS = (LOGITS, PROBABILITIES)
#: What speculative sampling draws from after a rejection: the target less the draft.
RESIDUALS = replace(PROBABILITIES, name="residuals", subtracts=True)
