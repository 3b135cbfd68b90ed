"""The one ordering of tokens: higher value first, then lower index.

A token's *key* is a 56-bit integer that is larger the earlier the token comes. Every filter keeps
a prefix of the ordering, so it is described by a *cut*: the smallest key that stays.
"""

from typing import NamedTuple

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import f32, i32, i64

INDEX_BITS = 24
LARGEST_VOCABULARY = 1 << INDEX_BITS
LAST_INDEX = LARGEST_VOCABULARY - 1
I32_MIN = -(2**31)
#: Of a float32.
FRACTION_BITS, _EXPONENT_BIAS = 23, 127
#: The highest bit of a row's weight in fixed point.
_TOP_BIT = 29
#: An amount this large, which is beyond any count, is as precise as a float32 sum.
PRECISE_AMOUNT = 2**27


@nl.device_function
def to_ordinal(value: f32) -> i32:
    """The *ordinal*: an integer that orders as the value does, with no gaps. Both zeros give 0."""
    bits = nl.float_bits(value)
    return bits if bits >= 0 else i32(I32_MIN - bits)


@nl.device_function
def from_ordinal(ordinal: i32) -> f32:
    return nl.bits_to_float(ordinal if ordinal >= 0 else i32(I32_MIN - ordinal))


@nl.device_function
def next_float(value: f32, steps: i32) -> f32:
    return from_ordinal(i32(to_ordinal(value) + steps))


@nl.device_function
def key_at_ordinal(ordinal: i32, index: i64) -> i64:
    return ordinal - I32_MIN << INDEX_BITS | LAST_INDEX - index


@nl.device_function
def ordinal_in(key: i64) -> i32:
    return i32((key >> INDEX_BITS) + I32_MIN)


@nl.device_function
def key_of(value: f32, index: i64) -> i64:
    return key_at_ordinal(to_ordinal(value), index)


@nl.device_function
def value_of(key: i64) -> f32:
    return from_ordinal(ordinal_in(key))


@nl.device_function
def index_of(key: i64) -> i32:
    return i32(LAST_INDEX - (key & LAST_INDEX))


@nl.device_function
def cut_above(value: f32) -> i64:
    """The cut that keeps every token above `value`."""
    return key_of(value, 0) + 1


@nl.device_function
def cut_at(value: f32) -> i64:
    """The cut that keeps every token at or above `value`."""
    return key_of(value, LAST_INDEX)


@nl.device_function
def lowest_kept(cut: i64, index: i64) -> f32:
    """The lowest value that `cut` keeps at `index`. No later token is kept with less."""
    return from_ordinal(i32(ordinal_in(cut) + (i32(index) > index_of(cut))))


class Budget(NamedTuple):
    """A filter keeps tokens while those ahead of them add up to less than `wanted`.

    A token adds its weight times `multiplier`, in whole numbers so that sums have no order. With a
    multiplier of 0 it adds 1, which makes the filter top-k.
    """

    wanted: i32
    multiplier: f32


@nl.device_function
def top_p_budget(total: f32, top_p: f32) -> Budget:
    """The multiplier is a power of two, which is exact, and brings `total` just below 2**30."""
    exponent = nl.float_bits(total) >> FRACTION_BITS
    multiplier = nl.bits_to_float((2 * _EXPONENT_BIAS + _TOP_BIT - exponent) << FRACTION_BITS)
    exact = top_p * total * multiplier
    whole = i32(exact)
    return Budget(max(i32(whole + (f32(whole) < exact)), i32(1)), multiplier)
