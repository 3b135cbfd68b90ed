"""ggml's IQ types with blocks of 256 weights, a unit each, and with no grid or a small one.

Numbers below are words from the start of the unit.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.linear.formats import Codes, Format, Half
from numbakern.linear.formats.blocks_of_32 import NONLINEAR, nibbles
from numbakern.linear.formats.grids import ggml_grid
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Lanes, i64, u32


def _grid(name: str, entries: int, width: int) -> nl.WordTable:
    return nl.WordTable(entries, width, lambda: ggml_grid(name).astype(np.uint8).tobytes())


def _make_read_quad(entry: Callable[..., Any], grid: nl.WordTable) -> Callable[..., Any]:
    """``entry(unit, number)`` gives the byte and the bit for the grid's `read`."""
    read = grid.read

    @nl.device_function
    def quad(unit: Any, number: i64) -> Lanes:
        byte, bit = entry(unit, number)
        return read(unit, byte, bit)

    return quad


def _make_apply_signs(signs: Callable[..., Any]) -> Callable[..., Any]:
    """``signs(unit, number)`` gives a word, and the first of four bits in it that negate."""

    @nl.device_function
    def apply_signs(unit: Any, number: i64, word: Lanes) -> Lanes:
        bits, first = signs(unit, number)
        return nl.negate_bytes(word, bits, first)

    return apply_signs


# IQ4_XS: a half and the part scales' tops (0); their nibbles (1); groups like IQ4_NL's blocks (2).


@nl.device_function
def _iq4_scale(unit: Any, part: i64) -> Lanes:
    return (unit[1] >> 4 * part & 0xF | (unit[0] >> 16 + 2 * part & 3) << 4) - 32


_IQ4 = Codes(nibbles(4, 2), -127, 113, Half(0), part_scale=_iq4_scale, table=NONLINEAR)
IQ4_XS = Format("iq4_xs", 23, 256, 136, codes=_IQ4)


# IQ3_S: a byte for each quad (0); their ninth bits (16); signs (18); part scales (26); a half (27).


@nl.device_function
def _iq3_s_entry(unit: Any, number: i64) -> tuple[i64, Lanes]:
    return number, unit[16 + (number >> 5)] >> (number & 16) >> (number & 15) & 1


@nl.device_function
def _iq3_s_signs(unit: Any, number: i64) -> tuple[Lanes, i64]:
    return unit[18 + (number >> 3)], 4 * (number & 7)


@nl.device_function
def _iq3_s_scale(unit: Any, part: i64) -> Lanes:
    return (unit[26] >> 4 * part & 0xF) << 1 | 1


_IQ3_S_GRID = _grid("IQ3_S", 512, 1)
_iq3_s_quad = _make_read_quad(_iq3_s_entry, _IQ3_S_GRID)
_IQ3_S = Codes(_iq3_s_quad, 1, 15, Half(108), part_scale=_iq3_s_scale, grid=_IQ3_S_GRID)
_IQ3_S = _IQ3_S._replace(signs=_make_apply_signs(_iq3_s_signs))
IQ3_S = Format("iq3_s", 21, 256, 110, lead=2, codes=_IQ3_S)


# The XXS types have a word for each group: seven signs for each eight weights, then its scale.
# IQ3_XXS: a byte for each quad (0); those words (16); a half (24).
# IQ2_XXS: for each group, a byte for each two quads, and then that word; a half (16).


def _xxs(
    entry: Callable[..., Any],
    grid: nl.WordTable,
    highest: int,
    scale: Half,
    start: int,
    stride: int,
) -> Codes:
    def signs_on_cpu(unit: Any, number: i64) -> tuple[Lanes, i64]:
        """The eighth sign makes their count even. All four fields get theirs at once."""
        word = unit[start + stride * (number >> 3)]
        twos = word ^ word >> 1
        sevens = twos ^ twos >> 2 ^ twos >> 4 ^ word >> 6
        late = word >> 4 & 0x00E1C387 | sevens << 3 & 0x01020408
        return late if number & 1 else word, 7 * (number >> 1 & 3)

    def signs_on_gpu(unit: Any, number: i64) -> tuple[Lanes, i64]:
        """A lane of a GEMM needs only one field."""
        field = u32(unit[start + stride * (number >> 3)] >> 7 * (number >> 1 & 3) & 0x7F)
        return u32(field | nl.popcount(field) << 7), 4 * (number & 1)

    @nl.device_function
    def part_scale(unit: Any, part: i64) -> Lanes:
        return unit[start + stride * part] >> 27 | 1

    quad = _make_read_quad(entry, grid)
    signs = _make_apply_signs(nl.device_function(signs_on_cpu, signs_on_gpu))
    return Codes(quad, 1, highest, scale, part_scale=part_scale, grid=grid, signs=signs)


@nl.device_function
def _iq3_xxs_entry(unit: Any, number: i64) -> tuple[i64, i64]:
    return number, 0


@nl.device_function
def _iq2_entry(unit: Any, number: i64) -> tuple[i64, i64]:
    return (number & -8) + (number >> 1 & 3), number & 1


_IQ3_XXS = _xxs(_iq3_xxs_entry, _grid("IQ3_XXS", 256, 1), 62, Half(96, times=1 / 4), 16, 1)
IQ3_XXS = Format("iq3_xxs", 18, 256, 98, lead=2, codes=_IQ3_XXS)
_IQ2_XXS = _xxs(_iq2_entry, _grid("IQ2_XXS", 256, 2), 43, Half(64, times=1 / 8), 1, 2)
IQ2_XXS = Format("iq2_xxs", 16, 256, 66, lead=2, codes=_IQ2_XXS)
