"""How a row's values become weights. Logits and probabilities differ in nothing else.

A *weight* is an unnormalized probability, relative to the largest value in sight: for a logit,
``exp2((value - maximum) * scale)``. These functions work on a scalar or a vector of values.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Lanes, f32, i32


@dataclass(frozen=True, eq=False)
class Weighting:
    name: str
    #: The value of a token that cannot be drawn. NaN and anything lower are raised to it.
    nothing: float
    #: ``weight(value, maximum, scale)``, for a `maximum` above `nothing`.
    weight: Callable[..., Any]
    #: ``rescale(old_max, new_max, scale)`` turns weights under one maximum into the other's.
    rescale: Callable[..., Any]
    #: ``min_p_floor(min_p, maximum, scale)`` is the lowest value that min-p keeps.
    min_p_floor: Callable[..., Any]
    #: Whether its rows are `rows.ResidualRow`s.
    subtracts: bool = False

    def __str__(self) -> str:
        return self.name


@nl.device_function
def _logit_weight(value: Lanes, maximum: f32, scale: f32) -> Lanes:
    """`scale` is log2(e) over the temperature, and infinite for a greedy row.

    The product is NaN only at the maximum itself, when that or `scale` is infinite. Taking NaN
    as 0 gives those tokens weight 1, and all others get 0.
    """
    return nl.exp2(nl.at_most((value - maximum) * scale, f32(0)))


@nl.device_function
def _logit_floor(min_p: f32, maximum: f32, scale: f32) -> f32:
    return nl.at_most(maximum + f32(math.log2(min_p)) / scale, maximum)


#: The bits of floats. None is subnormal, since the caller's thread may flush those to zero.
_EXPONENT, _TWO_TO_MINUS_126, _TWO_TO_127 = 0x7F800000, 0x00800000, 0x7F000000


@nl.device_function
def _octave(maximum: f32) -> f32:
    """The power of two at or below a maximum, but not a subnormal one."""
    return nl.bits_to_float(max(i32(nl.float_bits(maximum) & _EXPONENT), i32(_TWO_TO_MINUS_126)))


@nl.device_function
def probability_factor(maximum: f32) -> f32:
    """The inverse of the maximum's octave. It is exact, and keeps any row's sum in float32."""
    bits = i32(_TWO_TO_127 - nl.float_bits(_octave(maximum)))
    return nl.bits_to_float(max(bits, i32(_TWO_TO_MINUS_126))) if bits >= 0 else f32(0)


@nl.device_function
def _probability_weight(value: Lanes, maximum: f32, scale: f32) -> Lanes:
    """An infinite maximum scales by 0. Only infinite values, which then give NaN, have weight."""
    return nl.at_most(value * probability_factor(maximum), f32(4))


@nl.device_function
def _probability_rescale(old_max: f32, new_max: f32, scale: f32) -> f32:
    return nl.at_most(_octave(old_max) * probability_factor(new_max), f32(1))


@nl.device_function
def _probability_floor(min_p: f32, maximum: f32, scale: f32) -> f32:
    return min_p * maximum


LOGITS = Weighting("logits", -math.inf, _logit_weight, _logit_weight, _logit_floor)
PROBABILITIES = Weighting(
    "probabilities", 0.0, _probability_weight, _probability_rescale, _probability_floor
)
WEIGHTINGS = (LOGITS, PROBABILITIES)
#: What speculative sampling draws from after a rejection: the target less the draft.
RESIDUALS = replace(PROBABILITIES, name="residuals", subtracts=True)
