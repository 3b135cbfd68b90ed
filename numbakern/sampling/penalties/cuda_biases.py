"""Adding up a token's biases on the GPU, in fixed point, so that their order does not matter.

Every bias is first measured. After a barrier each is added, in units set by its slot's largest.
"""

import math
from typing import NamedTuple

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32
from numbakern.sampling.ordering import FRACTION_BITS

#: What `BiasSums` takes for each slot.
SUM_WORDS = 3
#: A sum has this many bits below the largest bias's last.
_GUARD_BITS = 9
_MAGNITUDE, _INFINITY, _FRACTION = 0x7FFFFFFF, 0x7F800000, 0x007FFFFF


class BiasSums(NamedTuple):
    totals: Pointer[i64]
    largest: Pointer[u32]  # a magnitude's bits, inverted


@nl.device_function
def bias_sums_at(words: Pointer[u32], count: i32) -> BiasSums:
    return BiasSums(nl.cast(words, i64), words + 2 * count)


@nl.device_function
def clear_sum(sums: BiasSums, slot: i32) -> None:
    sums.totals[slot], sums.largest[slot] = 0, ~0


@nl.device_function
def measure_bias(sums: BiasSums, slot: i32, bias: f32) -> None:
    nl.atomic_unsigned_min(sums.largest + slot, ~(nl.float_bits(bias) & _MAGNITUDE))


@nl.device_function
def _exponent(magnitude: i32) -> i32:
    return max(i32(magnitude >> FRACTION_BITS), i32(1))


@nl.device_function
def add_bias(sums: BiasSums, slot: i32, bias: f32) -> None:
    """Beside an infinity, only the infinities are counted: each sign in one half of the sum."""
    bits, largest = nl.float_bits(bias), i32(~sums.largest[slot])
    magnitude = i32(bits & _MAGNITUDE)
    if largest >= _INFINITY:
        amount = i64(magnitude == _INFINITY) << (32 if bits < 0 else 0)
    else:
        whole = magnitude & _FRACTION | i64(magnitude > _FRACTION) << FRACTION_BITS
        amount = whole << _GUARD_BITS >> min(_exponent(largest) - _exponent(magnitude), 63)
        amount = -amount if bits < 0 else amount
    nl.atomic_add(sums.totals + slot, amount)


@nl.device_function
def bias_in(sums: BiasSums, slot: i32) -> f32:
    largest, total = i32(~sums.largest[slot]), sums.totals[slot]
    if largest > _INFINITY:
        return f32(math.nan)
    if largest == _INFINITY:
        return (f32(math.inf) if u32(total) else f32(0)) - (
            f32(math.inf) if total >> 32 else f32(0)
        )
    unit = nl.bits_to_float(_exponent(largest) << FRACTION_BITS)
    return nl.multiply_unfused(f32(total) * f32(2.0 ** -(FRACTION_BITS + _GUARD_BITS)), unit)
