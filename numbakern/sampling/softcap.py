"""The softcap, ``cap * tanh(logit / cap)``, to within a few float32 roundings.

A token's value must be the same whichever step reads it, so one formula serves scalars and vectors.
"""

import math
from collections.abc import Callable
from typing import Any

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Lanes, f32

#: Up to here, tanh is its Taylor series, since ``1 - exp(-2 x)`` would cancel.
_SERIES_LIMIT = 0.3
_X2, _X4, _X6, _X8 = -1 / 3, 2 / 15, -17 / 315, 62 / 2835
_MINUS_TWO_LOG2_E = -2 * math.log2(math.e)
#: A cap's inverse must be a normal float. A larger cap would change no logit that matters.
_LEAST_CAP, _MOST_CAP = 1e-30, 1e30

_divide_quickly = nl.instruction("div.approx.ftz.f32 $0, $1, $2;", f32, f32, f32)
_divide = nl.device_function(lambda a, b: a / b, on_gpu=lambda a, b: _divide_quickly(a, b))


@nl.device_function
def valid_softcap(cap: f32) -> f32:
    """0 where it is off."""
    return nl.at_least(cap, f32(_LEAST_CAP)) if f32(0) < cap <= f32(_MOST_CAP) else f32(0)


def _make_softcap(select: Callable[..., Any]) -> Callable[..., Any]:
    @nl.device_function
    def softcap(value: Lanes, cap: f32) -> Lanes:
        """NaN and -inf give -inf, so that a forbidden token stays so."""
        ratio = value * _divide(f32(1), cap)
        size, square = nl.at_least(ratio, f32(0) - ratio), ratio * ratio
        series = nl.fma(nl.fma(square, f32(_X8), f32(_X6)), square, f32(_X4))
        near = value * nl.fma(nl.fma(series, square, f32(_X2)), square, f32(1))
        decay = nl.exp2(size * f32(_MINUS_TWO_LOG2_E))
        far = _divide(f32(1) - decay, f32(1) + decay) * cap
        capped = select(size <= f32(_SERIES_LIMIT), near, select(value > f32(0), far, f32(0) - far))
        return select(value > f32(-math.inf), capped, f32(-math.inf))

    return softcap


softcap = _make_softcap(nl.device_function(lambda holds, a, b: a if holds else b))
#: For a vector, on the CPU.
softcap_lanes = _make_softcap(nl.select)
