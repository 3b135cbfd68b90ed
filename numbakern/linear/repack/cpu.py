"""Moving weights into and out of tiles on the CPU. A tile has a row for each lane of a vector."""

import functools
from collections.abc import Callable
from typing import Any

from numbakern.linear.formats import QUAD, WORD_BYTES, Format
from numbakern.linear.formats.decoding import make_read_weights
from numbakern.linear.formats.ggml import FORMATS
from numbakern.linear.repack import GgmlRows, Tiles, make_locate, repack_word
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8, u32

TILE_ROWS = nl.LANES
_locate = make_locate(TILE_ROWS, piece=1)
_NAN = float("nan")
_NANOSECONDS_PER_BYTE, _NANOSECONDS_PER_WEIGHT = 1, 2
# How to prefetch, and how many bytes ahead. These were the fastest on Zen 5, Zen 4 and Zen 3.
if nl.PROCESSOR == "znver5":
    _prefetch_line, _PREFETCH_BYTES = nl.prefetch, 2560
else:
    _prefetch_line, _PREFETCH_BYTES = (nl.prefetch_far, 4096) if nl.VNNI else (nl.prefetch, 1024)


@functools.cache
def make_prefetch(format_: Format, calls: int) -> Callable[..., Any]:
    """Make ``prefetch(unit, call)``, which spreads a later unit's cache lines over `calls` calls.

    A whole unit's lines in one burst would stall the core.
    """
    lines = nl.ceil_div(WORD_BYTES * format_.unit_words * TILE_ROWS, nl.CACHE_LINE)

    @nl.device_function
    def prefetch(unit: Pointer[Any], call: i64) -> None:
        for in_call in nl.unroll(nl.ceil_div(lines, calls)):
            line = call * lines // calls + in_call
            if line < (call + 1) * lines // calls:
                _prefetch_line(nl.cast(unit, u8) + (_PREFETCH_BYTES + line * nl.CACHE_LINE))

    return prefetch


@jit.CpuKernel
def repack_tiles(tile: i64, tiles: Tiles, ggml: GgmlRows, into_tiles: i32) -> None:
    """Copy W from ggml's layout into tiles, or back. A task owns one tile's rows."""
    for unit in range(tiles.units):
        for word in range(ggml.unit_words):
            for row in range(tile * TILE_ROWS, (tile + 1) * TILE_ROWS):
                tiled = _locate(tiles, ggml.unit_words, row, unit, word)
                if row < tiles.rows:
                    repack_word(ggml, row, unit, word, tiled, into_tiles)
                elif into_tiles:
                    tiled[0] = 0


def repack(context: CpuContext, tiles: Tiles, ggml: GgmlRows, into_tiles: bool) -> None:
    nanoseconds = _NANOSECONDS_PER_BYTE * tiles.rows * ggml.row_bytes
    tasks = nl.ceil_div(tiles.rows, TILE_ROWS)
    context.launch(repack_tiles, tasks, nanoseconds, tiles, ggml, int(into_tiles))


@jit.variants(FORMATS)
def dequantize_kernel(format_: Format) -> jit.CpuKernel:
    unit_words, unit_weights = format_.unit_words, format_.unit_weights
    weights, one_unit = make_read_weights(format_), nl.local_array(u32, unit_words)

    @jit.CpuKernel
    def dequantize_tiles(output: i64, tiles: Tiles, rows: nl.Integers, out: nl.Floats) -> None:
        """Dequantize: out[outputs, K] = W[rows], with NaN for a row out of range.

        A task owns one row of out.
        """
        row, words = nl.read_index(rows, output), one_unit()
        if not 0 <= row < tiles.rows:
            for column in range(tiles.columns):
                nl.write_float(out, output * tiles.columns + column, f32(_NAN))
            return
        for unit in range(tiles.units):
            for word in range(unit_words):
                words[word] = _locate(tiles, unit_words, row, unit, word)[0]
            for number in range(unit_weights // QUAD):
                quad, column = weights(words, number), unit * unit_weights + number * QUAD
                for i in nl.unroll(QUAD):
                    if column + i < tiles.columns:
                        nl.write_float(out, output * tiles.columns + column + i, quad[i])

    return dequantize_tiles


def dequantize(
    context: CpuContext,
    format_: Format,
    tiles: Tiles,
    rows: nl.Integers,
    outputs: int,
    out: nl.Floats,
) -> None:
    nanoseconds = _NANOSECONDS_PER_WEIGHT * outputs * tiles.columns
    context.launch(dequantize_kernel(format_), outputs, nanoseconds, tiles, rows, out)
