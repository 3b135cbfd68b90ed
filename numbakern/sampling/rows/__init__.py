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
from numbakern.sampling.ordering import key_of
from numbakern.sampling.rows.patches import (
    PATCH_WORDS,
    TOKEN,
    patched,
    patches_from,
    patches_in_tile,
)
from numbakern.sampling.softcap import softcap
from numbakern.sampling.weighting import LOGITS, Weighting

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
    """values: [rows, vocabulary], `stride` apart. allowed: [rows, mask_words], if not null."""

    values: Pointer[u8]
    allowed: Pointer[u32]
    rows: i64
    mask_words: i64
    stride: i64
    vocabulary: i32
    length: i32  # the vocabulary, or the mask's width if that is less
    splits: i32
    tiles: i32


class Logits(NamedTuple):
    """values: [rows, vocabulary], `stride` apart. For kernels of any dtype."""

    values: nl.Floats
    rows: i64
    stride: i64
    vocabulary: i64


class Row(NamedTuple):
    """Logits are read through their softcap, patches and mask, in that order.

    A kernel that never sets the first two has no code for them.
    """

    values: Pointer[u8]
    allowed: Pointer[u32]  # grammar bits, if not null
    length: i32  # tokens from here on are never read
    splits: i32
    tiles: i32
    scale: f32
    softcap: f32  # 0 when off
    patches: Pointer[u32]  # if not null


class Kept(NamedTuple):
    """A distribution over logits: the tokens that `cut` keeps, by weight under `row_max`."""

    cut: i64
    row_max: f32
    inverse_sum: f32


class ResidualRow(NamedTuple):
    """A `Row` for a weighting that subtracts: its target probabilities, less the draft's."""

    values: Pointer[u8]
    allowed: Pointer[u32]
    length: i32
    splits: i32
    tiles: i32
    scale: f32
    softcap: f32
    patches: Pointer[u32]
    draft: nl.Floats  # float32 or of the target's dtype, if not null
    of_logits: bool  # whether the values are logits, whose probabilities are `kept`
    kept: Kept


@functools.cache
def make_row_at(dtype: np.dtype) -> Callable[..., Any]:
    """Make ``row_at(batch, number, scale)``. A number out of range gives a row of length 0."""
    value_bytes = dtype.itemsize

    @nl.device_function
    def row_at(batch: Batch, number: i64, scale: f32) -> Row:
        length = batch.length if 0 <= number < batch.rows else i32(0)
        values = batch.values + number * batch.stride * value_bytes
        allowed = batch.allowed + number * batch.mask_words
        return Row(
            values, allowed, length, batch.splits, batch.tiles, scale, f32(0), nl.cast(0, u32)
        )

    return row_at


@nl.device_function
def with_adjustments(row: Row, length: i32, cap: f32, patches: Pointer[u32]) -> Row:
    return Row(row.values, row.allowed, length, row.splits, row.tiles, row.scale, cap, patches)


@nl.device_function
def is_plain(row: Row) -> bool:
    """Whether its values are read as they are stored."""
    return (nl.address_of(row.allowed) | nl.address_of(row.patches) == 0) & (row.softcap == f32(0))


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


def _patched_on_cpu(row: Row, value: f32, index: i32) -> f32:
    first, words = patches_in_tile(row.patches, row.splits * row.tiles, index >> TILE_BITS)
    for at in nl.span(0, words, PATCH_WORDS):
        if first[at + TOKEN] == index:
            return patched(value, first + at)
    return value


def _patched_on_gpu(row: Row, value: f32, index: i32) -> f32:
    bits, replacements = patches_from(row.patches, index)
    return replacements[0] if bits & 1 else value


_patched = nl.device_function(_patched_on_cpu, on_gpu=_patched_on_gpu)


@nl.device_function
def adjusted(row: Row, value: f32, index: i32) -> f32:
    """A stored logit after the row's softcap and patches."""
    if row.softcap:
        value = softcap(value, row.softcap)
    return _patched(row, value, index) if nl.address_of(row.patches) else value


@nl.device_function
def residual(weight: f32, inverse_sum: f32, draft: nl.Floats, index: i32) -> f32:
    """A token's probability less the draft's, or 0."""
    drafted = nl.at_least(nl.read_float_or_zero(draft, index), f32(0))
    return nl.at_least(nl.fma(weight, inverse_sum, -drafted), f32(0))


def _make_read_residual(dtype: np.dtype) -> Callable[..., Any]:
    read_target, weight = make_read_token(LOGITS, dtype), LOGITS.weight

    @nl.device_function
    def read_residual(row: ResidualRow, index: i32) -> f32:
        if index >= row.length:
            return f32(0)
        value, (cut, row_max, inverse_sum) = read_target(row, index), row.kept
        if row.of_logits:
            value = weight(value, row_max, row.scale) if key_of(value, index) >= cut else f32(0)
        return residual(value, inverse_sum, row.draft, index)

    return read_residual


@functools.cache
def make_read_token(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    """Make ``read_token(row, index)``, which gives `nothing` for a token that cannot be drawn."""
    if weighting.subtracts:
        return _make_read_residual(dtype)
    (stored, widen), nothing = storage(dtype), weighting.nothing

    @nl.device_function
    def read_token(row: Row, index: i32) -> f32:
        if index >= row.length:
            return f32(nothing)
        value = adjusted(row, widen(nl.cast(row.values, stored)[index]), index)
        if (
            nl.address_of(row.allowed)
            and row.allowed[index >> MASK_SHIFT] >> (index & MASK_BITS - 1) & 1 == 0
        ):
            return f32(nothing)
        return nl.at_least(value, f32(nothing))

    return read_token
