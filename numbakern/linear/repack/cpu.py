"""Moving weights into and out of tiles on the CPU. A tile has a row for each lane of a vector."""

import functools
from collections.abc import Callable
from typing import Any

from numbakern.linear.decoding import weight_reader
from numbakern.linear.format import QUAD, Format
from numbakern.linear.ggml_types import FORMATS
from numbakern.linear.tiles import GgmlRows, Tiles, move_word, word_locator
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8, u32

TILE_ROWS = nl.LANES
_locate = word_locator(TILE_ROWS, piece=1)
_NAN = float("nan")
# How to prefetch, and how many bytes ahead. These were the fastest on Zen 5, Zen 4 and Zen 3.
if nl.PROCESSOR == "znver5":
    _prefetch, _AHEAD = nl.prefetch, 2560
else:
    _prefetch, _AHEAD = (nl.prefetch_far, 4096) if nl.VNNI else (nl.prefetch, 1024)


@functools.cache
def prefetcher(format_: Format, steps: int) -> Callable[..., Any]:
    """Make ``fetch_ahead(unit, step)``. A whole unit's lines in one burst would stall the core."""
    lines = -(-4 * format_.unit_words * TILE_ROWS // nl.CACHE_LINE)

    @nl.device_function
    def fetch_ahead(unit: Pointer[Any], step: i64) -> None:
        for in_step in nl.unroll(nl.ceil_div(lines, steps)):
            line = step * lines // steps + in_step
            if line < (step + 1) * lines // steps:
                _prefetch(nl.cast(unit, u8) + (_AHEAD + line * nl.CACHE_LINE))

    return fetch_ahead


@jit.CpuKernel
def retile(tile: i64, tiles: Tiles, ggml: GgmlRows, into_tiles: i32) -> None:
    """A task owns one tile, and the same rows in ggml's layout."""
    for unit in range(tiles.units):
        for word in range(ggml.unit_words):
            for row in range(tile * TILE_ROWS, (tile + 1) * TILE_ROWS):
                tiled = _locate(tiles, ggml.unit_words, row, unit, word)
                if row < tiles.rows:
                    move_word(ggml, row, unit, word, tiled, into_tiles)
                elif into_tiles:
                    tiled[0] = 0


def move_tiles(context: CpuContext, tiles: Tiles, ggml: GgmlRows, into_tiles: bool) -> None:
    nanoseconds = tiles.rows * ggml.row_bytes
    context.launch(
        retile, nl.ceil_div(tiles.rows, TILE_ROWS), nanoseconds, tiles, ggml, int(into_tiles)
    )


@jit.variants(FORMATS)
def decoder(format_: Format) -> jit.CpuKernel:
    unit_words, unit_weights = format_.unit_words, format_.unit_weights
    weights, one_unit = weight_reader(format_), nl.local_array(u32, unit_words)

    @jit.CpuKernel
    def decode(output: i64, tiles: Tiles, rows: nl.Integers, out: nl.Floats) -> None:
        """out: [outputs, columns]. A task owns one row of it."""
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

    return decode


def dequantize(
    context: CpuContext,
    format_: Format,
    tiles: Tiles,
    rows: nl.Integers,
    outputs: int,
    out: nl.Floats,
) -> None:
    context.launch(decoder(format_), outputs, 2 * outputs * tiles.columns, tiles, rows, out)
