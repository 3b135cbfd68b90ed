"""Moving weights into and out of tiles on the GPU.

A tile has eight rows in 16-byte pieces, so eight lanes read one 128-byte line. Tiles that small
also spread a few thousand rows evenly over all the SMs.
"""

import functools
from collections.abc import Callable
from typing import Any

from numbakern.linear.formats import QUAD, Format
from numbakern.linear.formats.decoding import make_read_weights, make_stage_table
from numbakern.linear.formats.ggml import FORMATS
from numbakern.linear.repack import GgmlRows, Tiles, make_locate, repack_word
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32

#: The most that a thread loads or copies with one instruction.
COPY_WORDS = 4
TILE_ROWS, _PIECE = 8, COPY_WORDS
_LINE = TILE_ROWS * _PIECE
_locate = make_locate(TILE_ROWS, _PIECE)
_THREADS = 256
#: The weights that a thread block decodes at a time.
_K_TILE = _THREADS * QUAD
_NAN = float("nan")


@functools.cache
def make_load_unit(unit_words: int) -> Callable[..., Any]:
    """Make ``load_unit(source, row, words)``, which reads one row of a tile's unit."""
    pieces = unit_words // _PIECE

    @nl.device_function
    def load_unit(source: Pointer[u32], row: i32, words: Pointer[u32]) -> None:
        in_pieces, in_singles = source + row * _PIECE, source + row
        for piece in nl.unroll(pieces):
            loaded = nl.stream_4_words(nl.address_of(in_pieces + piece * _LINE))
            for i in nl.unroll(_PIECE):
                words[piece * _PIECE + i] = loaded[i]
        for single in nl.unroll(unit_words - pieces * _PIECE):
            words[pieces * _PIECE + single] = in_singles[(pieces * _PIECE + single) * TILE_ROWS]

    return load_unit


@jit.cuda_kernel(_THREADS)
def repack_tiles(tiles: Tiles, ggml: GgmlRows, into_tiles: i32) -> None:
    """Copy W from ggml's layout into tiles, or back. A thread owns one word at a time."""
    nl.wait_for_inputs()
    row_words, padded_rows = tiles.units * ggml.unit_words, tiles.rows + TILE_ROWS - 1 & -TILE_ROWS
    for number in range(nl.grid_thread(), padded_rows * row_words, nl.grid_size()):
        row, unit = number // row_words, number % row_words // ggml.unit_words
        word = number % ggml.unit_words
        tiled = _locate(tiles, ggml.unit_words, row, unit, word)
        if row < tiles.rows:
            repack_word(ggml, row, unit, word, tiled, into_tiles)
        elif into_tiles:
            tiled[0] = 0


def repack(context: Any, tiles: Tiles, ggml: GgmlRows, into_tiles: bool) -> None:
    words = (tiles.rows + TILE_ROWS) * tiles.units * ggml.unit_words
    context.launch(
        repack_tiles, context.gpu.blocks_for(words, _THREADS), tiles, ggml, int(into_tiles)
    )
    if into_tiles:  # GEMM reads weights without waiting for the kernels that it overlaps
        context.launch(repack_tiles, 1, tiles._replace(rows=0), ggml, 1, may_overlap=False)


@jit.variants(FORMATS)
def dequantize_kernel(format_: Format) -> jit.CudaKernel:
    weights, stage_table = make_read_weights(format_), make_stage_table(format_)
    unit_words, unit_weights = format_.unit_words, format_.unit_weights
    k_tile_units, unit_quads = _K_TILE // unit_weights, unit_weights // QUAD
    staged = nl.shared_array(u32, k_tile_units * unit_words)

    @jit.cuda_kernel(_THREADS)
    def dequantize_tiles(tiles: Tiles, rows: nl.Integers, outputs: i64, out: nl.Floats) -> None:
        """Dequantize: out[outputs, K] = W[rows], with NaN for a row out of range.

        A thread block stages `_K_TILE` weights of one row, and a thread decodes a quad of them.
        """
        stage_table()
        nl.wait_for_inputs()
        k_tiles, thread = nl.ceil_div(tiles.columns, _K_TILE), nl.thread_index()
        for job in range(nl.block_index(), outputs * k_tiles, nl.block_count()):
            output, first_unit = job // k_tiles, job % k_tiles * k_tile_units
            row = nl.read_index(rows, output)
            exists = 0 <= row < tiles.rows
            present = min(tiles.units - first_unit, k_tile_units) * unit_words if exists else 0
            for at in range(thread, present, _THREADS):
                unit, word = first_unit + at // unit_words, at % unit_words
                staged()[at] = _locate(tiles, unit_words, row, unit, word)[0]
            nl.sync_block()
            quad = weights(staged() + thread // unit_quads * unit_words, thread % unit_quads)
            column = first_unit * unit_weights + thread * QUAD
            for i in nl.unroll(QUAD):
                if column + i < tiles.columns:
                    value = quad[i] if exists else f32(_NAN)
                    nl.write_float(out, output * tiles.columns + column + i, value)
            nl.sync_block()

    return dequantize_tiles


def dequantize(
    context: Any, format_: Format, tiles: Tiles, rows: nl.Integers, outputs: int, out: nl.Floats
) -> None:
    blocks = context.gpu.blocks_for(outputs * nl.ceil_div(tiles.columns, _K_TILE), 1)
    context.launch(dequantize_kernel(format_), blocks, tiles, rows, outputs, out)
