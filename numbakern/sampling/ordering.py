"""The one ordering of tokens: higher value first, then lower index.

A token's *key* is a 56-bit integer that is larger the earlier the token comes. Every filter keeps
a prefix of the ordering, so it is described by a *cut*: the smallest key that stays.
"""

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import f32, i32, i64

INDEX_BITS = 24
LARGEST_VOCABULARY = 1 << INDEX_BITS
LAST_INDEX = LARGEST_VOCABULARY - 1


@nl.device_function
def level_of(value: f32) -> i32:
    """An integer that orders as the value does, with no gaps. Both zeros have level 0."""
    bits = nl.float_bits(value)
    return bits if bits >= 0 else i32(-0x80000000 - bits)


@nl.device_function
def value_at_level(level: i32) -> f32:
    return nl.bits_to_float(level if level >= 0 else i32(-0x80000000 - level))


@nl.device_function
def next_float(value: f32, steps: i32) -> f32:
    return value_at_level(i32(level_of(value) + steps))


@nl.device_function
def key_at_level(level: i32, index: i64) -> i64:
    return level + 0x80000000 << INDEX_BITS | LAST_INDEX - index


@nl.device_function
def level_in(key: i64) -> i32:
    return i32((key >> INDEX_BITS) - 0x80000000)


@nl.device_function
def key_of(value: f32, index: i64) -> i64:
    return key_at_level(level_of(value), index)


@nl.device_function
def value_of(key: i64) -> f32:
    return value_at_level(level_in(key))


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
    return value_at_level(i32(level_in(cut) + (i32(index) > index_of(cut))))
