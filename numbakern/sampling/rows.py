"""How a row is divided, and reading it a token at a time.

A row is at most 256 *segments*, a segment is one or more *strips*, and a strip is 32 *lines* of 32
tokens. A draw picks one of each in turn, with a fresh uniform each time, and then a token. The
division depends on the vocabulary alone, so a token never depends on the launch.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import BFLOAT16, FLOAT16
from numbakern.runtime.lang import Lanes, Pointer, f32, i32, i64, u8, u16, u32
from numbakern.sampling.weighting import Weighting

MOST_SEGMENTS = 256
LINE = LINES = 32
STRIP, STRIP_BITS = LINES * LINE, 10
MOST_STRIPS = 64
#: A segment's tokens fall into this many *classes*, whose peaks bound the top-k cut.
CLASSES = 32


@functools.lru_cache(maxsize=64)
def divide(vocabulary: int) -> tuple[int, int]:
    """The segments in a row, and the strips in a segment."""
    strips = nl.ceil_div(vocabulary, MOST_SEGMENTS * STRIP)
    return nl.ceil_div(vocabulary, strips * STRIP), strips


class Batch(NamedTuple):
    """values: [rows, vocabulary]. allowed: [rows, mask_words], if not null."""

    values: Pointer[u8]
    allowed: Pointer[u32]
    rows: i64
    mask_words: i64
    vocabulary: i32
    length: i32  # the vocabulary, or the mask's width if that is less
    segments: i32
    strips: i32


class Row(NamedTuple):
    values: Pointer[u8]
    subtracted: Pointer[u8]  # for a weighting that subtracts, if not null
    allowed: Pointer[u32]  # grammar bits, if not null
    length: i32  # tokens from here on are never read
    segments: i32
    strips: i32
    sharpness: f32


@functools.cache
def row_finder(dtype: np.dtype) -> Callable[..., Any]:
    """Make ``row_at(batch, number, sharpness)``. A number out of range gives a row of length 0."""
    value_bytes = dtype.itemsize

    @nl.device_function
    def row_at(batch: Batch, number: i64, sharpness: f32) -> Row:
        length = batch.length if 0 <= number < batch.rows else i32(0)
        values = batch.values + number * batch.vocabulary * value_bytes
        allowed = batch.allowed + number * batch.mask_words
        return Row(values, nl.cast(0, u8), allowed, length, batch.segments, batch.strips, sharpness)

    return row_at


@nl.device_function
def less(row: Row, subtracted: Pointer[u8]) -> Row:
    return Row(row.values, subtracted, *row[2:])


@nl.device_function
def strips_of(row: Row, segment: i32) -> Iterable[i32]:
    return nl.span(segment * row.strips, (segment + 1) * row.strips, 1)


@nl.device_function
def segment_start(row: Row, segment: i32) -> i32:
    return i32(segment * row.strips * STRIP)


@nl.device_function
def segment_last(row: Row, segment: i32) -> i32:
    """The index of a segment's last token."""
    return i32(min(segment_start(row, segment + 1), row.length) - 1)


@nl.device_function
def _bfloat16_to_float(bits: Lanes) -> Lanes:
    return nl.word_to_float(bits << 16)


def storage(dtype: np.dtype) -> tuple[Any, Callable[..., Any]]:
    """The integer type that holds a value of `dtype`, and the function that widens it."""
    narrow = {FLOAT16: (u16, nl.half_to_float), BFLOAT16: (u16, _bfloat16_to_float)}
    return narrow.get(dtype, (u32, nl.word_to_float))


@functools.cache
def token_reader(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    """Make ``read_token(row, index)``, which gives `nothing` for a token that cannot be drawn."""
    (stored, widen), nothing, subtracts = storage(dtype), weighting.nothing, weighting.subtracts

    @nl.device_function
    def read_token(row: Row, index: i32) -> f32:
        if index >= row.length:
            return f32(nothing)
        value = widen(nl.cast(row.values, stored)[index])
        if subtracts and nl.address_of(row.subtracted):
            value -= nl.at_least(widen(nl.cast(row.subtracted, stored)[index]), f32(0))
        if nl.address_of(row.allowed) and row.allowed[index >> 5] >> (index & 31) & 1 == 0:
            return f32(nothing)
        return nl.at_least(value, f32(nothing))

    return read_token
