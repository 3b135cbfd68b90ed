"""How a row is divided, and reading it a few tokens at a time.

A row is at most 256 *segments*, a segment is one or more *strips*, and a strip is 256 *quads* of
four tokens. A draw picks one of each in turn, with a fresh uniform each time, and then a token. The
division depends on the vocabulary alone, so a token never depends on the launch.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakern.runtime.dtypes import BFLOAT16, FLOAT16
from numbakern.runtime.language import (
    Lanes,
    Pointer,
    address_of,
    at_least,
    at_most,
    cast,
    f32,
    half_to_float,
    helper,
    i32,
    u8,
    u16,
    u32,
    word_to_float,
)
from numbakern.sampling.weighting import Weighting

MOST_SEGMENTS = QUADS = 256
QUAD = 4
STRIP = QUADS * QUAD
#: A segment's tokens fall into this many *classes*, whose peaks bound the top-k cut.
CLASSES = 32


def divide(vocabulary: int) -> tuple[int, int]:
    """The segments in a row, and the strips in a segment."""
    strips = -(-vocabulary // (MOST_SEGMENTS * STRIP))
    return -(-vocabulary // (strips * STRIP)), strips


class Row(NamedTuple):
    values: Pointer[u8]
    allowed: Pointer[u32]  # grammar bits, if not null
    length: i32  # tokens from here on are never read
    segments: i32
    strips: i32
    sharpness: f32


@helper
def _bfloat16_to_float(bits: Lanes) -> Lanes:
    return word_to_float(bits << 16)


def storage(dtype: np.dtype) -> tuple[Any, Callable[..., Any]]:
    """The integer type that holds a value of `dtype`, and the function that widens it."""
    narrow = {FLOAT16: (u16, half_to_float), BFLOAT16: (u16, _bfloat16_to_float)}
    return narrow.get(dtype, (u32, word_to_float))


class ScalarReader(NamedTuple):
    """Helpers that read any row, however it is aligned and wherever it ends."""

    #: ``value(row, index)``, before the grammar mask.
    value: Callable[..., Any]
    #: ``quad(row, start)`` gives four values, with `nothing` for tokens that cannot be drawn.
    quad: Callable[..., Any]


@functools.cache
def scalar_reader(weighting: Weighting, dtype: np.dtype) -> ScalarReader:
    (stored, widen), nothing = storage(dtype), weighting.nothing

    @helper
    def value(row: Row, index: i32) -> f32:
        return at_least(widen(cast(row.values, stored)[index]), f32(nothing))

    @helper
    def quad(row: Row, start: i32) -> tuple[f32, f32, f32, f32]:
        left, last, no = i32(row.length - start), i32(row.length - 1), f32(nothing)
        a, b = value(row, min(i32(start), last)), value(row, min(i32(start + 1), last))
        c, d = value(row, min(i32(start + 2), last)), value(row, min(i32(start + 3), last))
        bits = u32(u32(1) << max(min(left, i32(QUAD)), i32(0))) - 1
        if left > 0 and address_of(row.allowed):
            bits &= row.allowed[start >> 5] >> (start & 31)
        # Limits, because a choice lets the compiler put each load behind its own branch.
        yes = f32(math.inf)
        a, b = at_most(a, yes if bits & 1 else no), at_most(b, yes if bits & 2 else no)
        return a, b, at_most(c, yes if bits & 4 else no), at_most(d, yes if bits & 8 else no)

    return ScalarReader(value, quad)


@helper
def pick_in_quad(a: f32, b: f32, c: f32, d: f32, uniform: f32) -> i32:
    """Draw among four weights. The choice has weight, if any has."""
    target, chosen = uniform * (a + b + c + d), i32(0)
    if (a <= target) & (b > f32(0)):
        chosen = i32(1)
    if (a + b <= target) & (c > f32(0)):
        chosen = i32(2)
    if (a + b + c <= target) & (d > f32(0)):
        chosen = i32(3)
    return chosen
