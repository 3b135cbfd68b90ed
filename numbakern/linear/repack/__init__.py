"""Repacking ggml's rows into the layout that kernels read, and back to bytes or floats.

A *tile* is a few neighbouring rows, stored unit by unit. Within a unit, the rows take turns with a
*piece* of one or more words; words that do not fill a piece take turns singly. So a lane that owns
a row loads aligned words, neighbouring lanes load neighbouring memory, and no lanes are added up
while decoding. Missing rows and weights are zero bytes. It is the same for every format.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.linear.formats import WORD_BYTES, Format, Packed
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64, u8, u32


class Tiles(NamedTuple):
    """words: [tiles, units, unit words * tile rows]."""

    words: Pointer[u32]
    rows: i64
    columns: i64
    units: i64


class GgmlRows(NamedTuple):
    """data: [rows, row_bytes], and how its bytes fall into units."""

    data: Pointer[u8]
    row_bytes: i64
    unit_bytes: i32
    unit_words: i32
    block_bytes: i32
    lead: i32
    packed: Packed


def ggml_rows(data: Any, format_: Format) -> GgmlRows:
    block_bytes = format_.block_bytes if format_.lead else format_.unit_bytes
    unit = format_.unit_bytes, format_.unit_words
    return GgmlRows(data, data.shape[1], *unit, block_bytes, format_.lead, format_.packed)


def make_locate(tile_rows: int, piece: int) -> Callable[..., Any]:
    """Make ``locate(tiles, unit_words, row, unit, word)``, which points to that word."""

    @nl.device_function
    def locate(tiles: Tiles, unit_words: i64, row: i64, unit: i64, word: i64) -> Pointer[u32]:
        start = (row // tile_rows * tiles.units + unit) * unit_words * tile_rows
        if word >= unit_words - unit_words % piece:
            return tiles.words + (start + word * tile_rows + row % tile_rows)
        pieces_before = word // piece * tile_rows + row % tile_rows
        return tiles.words + (start + pieces_before * piece + word % piece)

    return locate


@nl.device_function
def _position_in_blocks(ggml: GgmlRows, byte: i64) -> i64:
    """Where a unit's byte lies among its one or two blocks. Padding lies past their end."""
    body, is_pair = ggml.block_bytes - ggml.lead, ggml.unit_bytes > ggml.block_bytes
    if byte < body:
        return byte + ggml.lead
    if is_pair and byte < 2 * body:
        return byte + 2 * ggml.lead
    if byte >= ggml.unit_bytes:
        return ggml.row_bytes
    in_leads = byte - (2 * body if is_pair else body)
    return in_leads if in_leads < ggml.lead else in_leads + body


@nl.device_function
def _swap_bits(value: i64, mask: i64, distance: i64) -> i64:
    """The bits under `mask` trade places with those `distance` above them."""
    differences = (value >> distance ^ value) & mask
    return value ^ differences ^ differences << distance


@nl.device_function
def _transposed(ggml: GgmlRows, word: i64, value: i64) -> i64:
    """Move field i of a packed word to byte ``i % 4``. Doing it again moves it back."""
    if not ggml.packed.start <= word < ggml.packed.stop:
        return value
    if ggml.packed.bits == 1:
        return _swap_bits(_swap_bits(value, 0x00AA00AA, 7), 0x0000CCCC, 14)
    return _swap_bits(_swap_bits(value, 0x00CC00CC, 6), 0x0000F0F0, 12)


@nl.device_function
def repack_word(
    ggml: GgmlRows, row: i64, unit: i64, word: i64, tiled: Pointer[u32], into_tiles: i32
) -> None:
    """Copy a word of a row that exists between ggml's layout and `tiled`, either way."""
    start = unit * ggml.unit_bytes
    blocks, left = ggml.data + (row * ggml.row_bytes + start), ggml.row_bytes - start
    value = 0 if into_tiles else _transposed(ggml, word, i64(tiled[0]))
    for byte in nl.unroll(WORD_BYTES):
        at = _position_in_blocks(ggml, WORD_BYTES * word + byte)
        if at < left and into_tiles:
            value |= blocks[at] << 8 * byte
        elif at < left:
            blocks[at] = value >> 8 * byte
    if into_tiles:
        tiled[0] = _transposed(ggml, word, value)
