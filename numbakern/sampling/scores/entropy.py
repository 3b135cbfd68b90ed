"""A summarized row's distribution and its entropy: what both devices share."""

import math
from typing import NamedTuple

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Lanes, Pointer, f32, i32, i64
from numbakern.sampling.scores.summary import Summary
from numbakern.sampling.settings import LOG2_E, NO_TOKEN

#: A power of two that is 0 in float32, and whose product with that is not NaN.
_LEAST_POWER = -200.0


class Described(NamedTuple):
    """probs: [rows, V]. The others have an entry for each row."""

    probs: nl.Floats
    entropy: Pointer[f32]
    argmax: Pointer[i64]
    first_tokens: Pointer[i32]  # what `argmax` gets


@nl.device_function
def chance_and_surprise(value: Lanes, summary: Summary) -> tuple[Lanes, Lanes]:
    """The surprise is in bits, and counts from that of the row's maximum."""
    _, row_max, inverse_sum = summary.kept
    power = nl.at_most((nl.at_least(value, f32(-math.inf)) - row_max) * summary.scale, f32(0))
    power = nl.at_least(power, f32(_LEAST_POWER))
    return nl.exp2(power) * inverse_sum, f32(0) - power


@nl.device_function
def describe(target: Described, number: i64, summary: Summary, mean_surprise: f32) -> None:
    nats = mean_surprise * f32(1 / LOG2_E) - f32(math.log(summary.kept.inverse_sum))
    target.entropy[number] = nats
    target.argmax[number] = NO_TOKEN if summary.token == NO_TOKEN else target.first_tokens[number]
