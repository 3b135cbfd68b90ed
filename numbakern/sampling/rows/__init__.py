"""How a row is divided, and reading it a token at a time.

A row is at most 256 *splits*, a split is one or more *tiles*, and a tile is 32 *groups* of 32
consecutive tokens. The division depends on the vocabulary alone, so a token never depends on the
launch.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import BFLOAT16, FLOAT16
from numbakern.runtime.lang import Lanes, Pointer, f32, i32, i64, u8, u16, u32
from numbakern.sampling.weighting import Weighting

MAX_SPLITS = 256
GROUP, TILE_BITS = 32, 10
TILE = 1 << TILE_BITS
MAX_TILES = 64
#: A split's tokens fall into this many *buckets*, whose maxima bound the top-k cut.
BUCKETS, BUCKET_BITS = 32, 5
#: The tokens in a word of a grammar mask, and its logarithm.
MASK_BITS, MASK_SHIFT = 32, 5


@functools.lru_cache(maxsize=64)
def split_row(vocabulary: int) -> tuple[int, int]:
    """The splits in a row, and the tiles in a split."""
    tiles = nl.ceil_div(vocabulary, MAX_SPLITS * TILE)
    return nl.ceil_div(vocabulary, tiles * TILE), tiles


class Batch(NamedTuple):
    """values: [rows, vocabulary]. allowed: [rows, mask_words], if not null."""

    values: Pointer[u8]
    allowed: Pointer[u32]
    rows: i64
    mask_words: i64
    vocabulary: i32
    length: i32  # the vocabulary, or the mask's width if that is less
    splits: i32
    tiles: i32


class Row(NamedTuple):
    values: Pointer[u8]
    subtracted: Pointer[u8]  # for a weighting that subtracts, if not null
    allowed: Pointer[u32]  # grammar bits, if not null
    length: i32  # tokens from here on are never read
    splits: i32
    tiles: i32
    scale: f32


@functools.cache
def make_row_at(dtype: np.dtype) -> Callable[..., Any]:
    """Make ``row_at(batch, number, scale)``. A number out of range gives a row of length 0."""
    value_bytes = dtype.itemsize

    @nl.device_function
    def row_at(batch: Batch, number: i64, scale: f32) -> Row:
        length = batch.length if 0 <= number < batch.rows else i32(0)
        values = batch.values + number * batch.vocabulary * value_bytes
        allowed = batch.allowed + number * batch.mask_words
        return Row(values, nl.cast(0, u8), allowed, length, batch.splits, batch.tiles, scale)

    return row_at


@nl.device_function
def subtract_row(row: Row, subtracted: Pointer[u8]) -> Row:
    return Row(row.values, subtracted, *row[2:])


@nl.device_function
def tiles_of(row: Row, split: i32) -> Iterable[i32]:
    return nl.span(split * row.tiles, (split + 1) * row.tiles, 1)


@nl.device_function
def split_start(row: Row, split: i32) -> i32:
    return i32(split * row.tiles * TILE)


@nl.device_function
def split_last(row: Row, split: i32) -> i32:
    """The index of a split's last token."""
    return i32(min(split_start(row, split + 1), row.length) - 1)


@nl.device_function
def _bfloat16_to_float(bits: Lanes) -> Lanes:
    return nl.word_to_float(bits << 16)


def storage(dtype: np.dtype) -> tuple[Any, Callable[..., Any]]:
    """The integer type that holds a value of `dtype`, and the function that widens it."""
    narrow = {FLOAT16: (u16, nl.half_to_float), BFLOAT16: (u16, _bfloat16_to_float)}
    return narrow.get(dtype, (u32, nl.word_to_float))


@functools.cache
def make_read_token(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    """Make ``read_token(row, index)``, which gives `nothing` for a token that cannot be drawn."""
    (stored, widen), nothing, subtracts = storage(dtype), weighting.nothing, weighting.subtracts

    @nl.device_function
    def read_token(row: Row, index: i32) -> f32:
        if index >= row.length:
            return f32(nothing)
        value = widen(nl.cast(row.values, stored)[index])
        if subtracts and nl.address_of(row.subtracted):
            value -= nl.at_least(widen(nl.cast(row.subtracted, stored)[index]), f32(0))
        if (
            nl.address_of(row.allowed)
            and row.allowed[index >> MASK_SHIFT] >> (index & MASK_BITS - 1) & 1 == 0
        ):
            return f32(nothing)
        return nl.at_least(value, f32(nothing))

    return read_token
