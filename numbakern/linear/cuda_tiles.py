"""Moving weights into and out of tiles on the GPU.

A tile has eight rows in 16-byte pieces, so eight lanes read one 128-byte line. Tiles that small
also spread a few thousand rows evenly over all the processors.
"""

import functools
from collections.abc import Callable
from typing import Any

from numbakern.linear.decoding import table_stager, weight_reader
from numbakern.linear.format import QUAD, Format
from numbakern.linear.ggml_types import FORMATS
from numbakern.linear.tiles import GgmlRows, Tiles, move_word, word_locator
from numbakern.runtime.cuda.interleaving import interleaver
from numbakern.runtime.cuda.kernel import CudaKernel, cuda_kernel
from numbakern.runtime.cuda.ptx import (
    block_count,
    block_number,
    grid_size,
    grid_thread,
    load_4_words,
    shared_array,
    start_copy,
    start_word_copy,
    stream_4_words,
    sync_block,
    thread_number,
    wait_for_inputs,
)
from numbakern.runtime.kernel import variants
from numbakern.runtime.language import Pointer, address_of, f32, helper, i32, i64, u32
from numbakern.runtime.operands import Floats, Integers, read_index, write_float
from numbakern.runtime.unrolling import unroll

TILE_ROWS, _PIECE = 8, 4
_LINE = TILE_ROWS * _PIECE
_locate, _view_pieces = word_locator(TILE_ROWS, _PIECE), interleaver(_PIECE, _LINE)
_THREADS = 256
#: The weights that a block decodes at a time.
_SPAN = _THREADS * QUAD
_NAN = float("nan")


@functools.cache
def unit_loader(unit_words: int) -> Callable[..., Any]:
    """Make ``load_unit(source, row, words)``, which reads one row of a tile's unit."""
    pieces = unit_words // _PIECE

    @helper
    def load_unit(source: Pointer[u32], row: i32, words: Pointer[u32]) -> None:
        in_pieces, in_singles = source + row * _PIECE, source + row
        for piece in unroll(pieces):
            loaded = stream_4_words(address_of(in_pieces + piece * _LINE))
            for i in unroll(_PIECE):
                words[piece * _PIECE + i] = loaded[i]
        for single in unroll(unit_words - pieces * _PIECE):
            words[pieces * _PIECE + single] = in_singles[(pieces * _PIECE + single) * TILE_ROWS]

    return load_unit


def staged_words(format_: Format) -> int:
    """The size of a tile's unit in shared memory, where any single words make up a last piece."""
    return -(-format_.unit_words // _PIECE) * _LINE


@functools.cache
def unit_stager(unit_words: int) -> Callable[..., Any]:
    """Make ``stage_unit(source, row, staged)``, which starts to copy one row of a tile's unit.

    Pieces keep their places: a copy that scatters them takes twice as long.
    """
    pieces, singles = divmod(unit_words, _PIECE)

    @helper
    def stage_unit(source: Pointer[u32], row: i32, staged: Pointer[u32]) -> None:
        own, in_pieces, in_singles = staged + row * _PIECE, source + row * _PIECE, source + row
        for piece in unroll(pieces):
            start_copy(own + piece * _LINE, in_pieces + piece * _LINE)
        for single in unroll(singles):
            first = pieces * _LINE
            start_word_copy(own + (first + single), in_singles + (first + single * TILE_ROWS))

    return stage_unit


@helper
def staged_row(staged: Pointer[u32], row: i32) -> Any:
    """A row of a staged unit, to be indexed by word."""
    return _view_pieces(staged + row * _PIECE)


@helper
def read_staged_row(staged: Pointer[u32], row: i32, count: i64, words: Pointer[u32]) -> None:
    """The same in registers. Lanes that each read single words of their rows would take turns."""
    for piece in unroll(count // _PIECE):
        four = load_4_words(staged + row * _PIECE + piece * _LINE)
        for i in unroll(_PIECE):
            words[piece * _PIECE + i] = four[i]


@cuda_kernel(_THREADS)
def retile(tiles: Tiles, ggml: GgmlRows, into_tiles: i32) -> None:
    """A thread owns one word at a time, in both layouts."""
    wait_for_inputs()
    row_words, padded_rows = tiles.units * ggml.unit_words, tiles.rows + TILE_ROWS - 1 & -TILE_ROWS
    for number in range(grid_thread(), padded_rows * row_words, grid_size()):
        row, unit = number // row_words, number % row_words // ggml.unit_words
        word = number % ggml.unit_words
        tiled = _locate(tiles, ggml.unit_words, row, unit, word)
        if row < tiles.rows:
            move_word(ggml, row, unit, word, tiled, into_tiles)
        elif into_tiles:
            tiled[0] = 0


def move_tiles(place: Any, tiles: Tiles, ggml: GgmlRows, into_tiles: bool) -> None:
    words = (tiles.rows + TILE_ROWS) * tiles.units * ggml.unit_words
    retile.launch(place, place.gpu.blocks_for(words, _THREADS), tiles, ggml, int(into_tiles))


@variants(FORMATS)
def decoder(format_: Format) -> CudaKernel:
    weights, stage_table = weight_reader(format_), table_stager(format_)
    unit_words, unit_weights = format_.unit_words, format_.unit_weights
    span_units, unit_quads = _SPAN // unit_weights, unit_weights // QUAD
    staged = shared_array(u32, span_units * unit_words)

    @cuda_kernel(_THREADS)
    def decode(tiles: Tiles, rows: Integers, outputs: i64, out: Floats) -> None:
        """out: [outputs, columns]. A block stages a span of one row; a thread decodes a quad."""
        stage_table()
        wait_for_inputs()
        spans, thread = (tiles.columns + _SPAN - 1) // _SPAN, thread_number()
        for job in range(block_number(), outputs * spans, block_count()):
            output, first_unit = job // spans, job % spans * span_units
            row = read_index(rows, output)
            exists = 0 <= row < tiles.rows
            present = min(tiles.units - first_unit, span_units) * unit_words if exists else 0
            for at in range(thread, present, _THREADS):
                unit, word = first_unit + at // unit_words, at % unit_words
                staged()[at] = _locate(tiles, unit_words, row, unit, word)[0]
            sync_block()
            quad = weights(staged() + thread // unit_quads * unit_words, thread % unit_quads)
            column = first_unit * unit_weights + thread * QUAD
            for i in unroll(QUAD):
                if column + i < tiles.columns:
                    value = quad[i] if exists else f32(_NAN)
                    write_float(out, output * tiles.columns + column + i, value)
            sync_block()

    return decode


def dequantize(
    place: Any, format_: Format, tiles: Tiles, rows: Integers, outputs: int, out: Floats
) -> None:
    blocks = place.gpu.blocks_for(outputs * -(-tiles.columns // _SPAN), 1)
    decoder(format_).launch(place, blocks, tiles, rows, outputs, out)
