"""How a row's values become weights. Logits and probabilities differ in nothing else.

Weights are relative to a *peak*, the largest value in sight. These functions work on a scalar or
a vector of values.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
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
    #: How many low bits of a coarse key top-k first ignores. Probabilities span more octaves.
    coarse_shift: int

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


@helper
def _octave(peak: f32) -> i32:
    """The peak's biased exponent, or something far above any for infinity."""
    exponent = i32(float_bits(peak) >> 23 & 0xFF)
    return i32(1000) if exponent == 0xFF else min(exponent, i32(253))


@helper
def _two_to(power: i32) -> f32:
    return bits_to_float(max(i32(power + 127), i32(0)) << 23)


@helper
def probability_scale(peak: f32) -> f32:
    """A power of two, which scales exactly and keeps any row's sum within float32."""
    return _two_to(127 - _octave(peak))


@helper
def _probability_weight(value: Lanes, peak: f32, sharpness: f32) -> Lanes:
    """An infinite peak scales by 0. Only infinite values, which then give NaN, have weight."""
    return at_most(value * probability_scale(peak), f32(4))


@helper
def _probability_rescale(old_peak: f32, new_peak: f32, sharpness: f32) -> f32:
    return _two_to(_octave(old_peak) - _octave(new_peak))


@helper
def _probability_floor(min_p: f32, peak: f32, sharpness: f32) -> f32:
    return min_p * peak


LOGITS = Weighting("logits", -math.inf, _logit_weight, _logit_weight, _logit_floor, 1)
PROBABILITIES = Weighting(
    "probabilities", 0.0, _probability_weight, _probability_rescale, _probability_floor, 3
)
WEIGHTINGS = (LOGITS, PROBABILITIES)
