"""Moving weights into and out of tiles on the CPU. A tile has a row for each lane of a vector."""

import functools
from collections.abc import Callable
from typing import Any

from numbakern.linear.decoding import weight_reader
from numbakern.linear.format import QUAD, Format
from numbakern.linear.ggml_types import FORMATS
from numbakern.linear.tiles import GgmlRows, Tiles, move_word, word_locator
from numbakern.runtime.cpu.features import LANES, PROCESSOR, VNNI
from numbakern.runtime.cpu.kernel import CpuKernel
from numbakern.runtime.cpu.simd import LINE, prefetch, prefetch_far
from numbakern.runtime.kernel import variants
from numbakern.runtime.language import Pointer, cast, f32, helper, i32, i64, local_array, u8, u32
from numbakern.runtime.operands import Floats, Integers, read_index, write_float
from numbakern.runtime.place import Place
from numbakern.runtime.unrolling import unroll

TILE_ROWS = LANES
_locate = word_locator(TILE_ROWS, piece=1)
_NAN = float("nan")
# How to prefetch, and how many bytes ahead. These were the fastest on Zen 5, Zen 4 and Zen 3.
if PROCESSOR == "znver5":
    _prefetch, _AHEAD = prefetch, 2560
else:
    _prefetch, _AHEAD = (prefetch_far, 4096) if VNNI else (prefetch, 1024)


@functools.cache
def prefetcher(format_: Format, steps: int) -> Callable[..., Any]:
    """Make ``fetch_ahead(unit, step)``. A whole unit's lines in one burst would stall the core."""
    lines = -(-4 * format_.unit_words * TILE_ROWS // LINE)

    @helper
    def fetch_ahead(unit: Pointer[Any], step: i64) -> None:
        for in_step in unroll(-(-lines // steps)):
            line = step * lines // steps + in_step
            if line < (step + 1) * lines // steps:
                _prefetch(cast(unit, u8) + (_AHEAD + line * LINE))

    return fetch_ahead


@CpuKernel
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


def move_tiles(place: Place, tiles: Tiles, ggml: GgmlRows, into_tiles: bool) -> None:
    nanoseconds = tiles.rows * ggml.row_bytes
    retile.launch(-(-tiles.rows // TILE_ROWS), nanoseconds, tiles, ggml, int(into_tiles))


@variants(FORMATS)
def decoder(format_: Format) -> CpuKernel:
    unit_words, unit_weights = format_.unit_words, format_.unit_weights
    weights, one_unit = weight_reader(format_), local_array(u32, unit_words)

    @CpuKernel
    def decode(output: i64, tiles: Tiles, rows: Integers, out: Floats) -> None:
        """out: [outputs, columns]. A task owns one row of it."""
        row, words = read_index(rows, output), one_unit()
        if not 0 <= row < tiles.rows:
            for column in range(tiles.columns):
                write_float(out, output * tiles.columns + column, f32(_NAN))
            return
        for unit in range(tiles.units):
            for word in range(unit_words):
                words[word] = _locate(tiles, unit_words, row, unit, word)[0]
            for number in range(unit_weights // QUAD):
                quad, column = weights(words, number), unit * unit_weights + number * QUAD
                for i in unroll(QUAD):
                    if column + i < tiles.columns:
                        write_float(out, output * tiles.columns + column + i, quad[i])

    return decode


def dequantize(
    place: Place, format_: Format, tiles: Tiles, rows: Integers, outputs: int, out: Floats
) -> None:
    decoder(format_).launch(outputs, 2 * outputs * tiles.columns, tiles, rows, out)
