"""ggml's IQ types whose grids have 512 to 2,048 entries of eight weights.

A block of 256 weights is a unit, with 32 entries. Numbers below are words from the start of it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.linear.formats import EACH_BYTE, Codes, Format, Half, Packed, packed_bit
from numbakern.linear.formats.bytewise import computed_once, negate
from numbakern.linear.formats.grids import Entries, LargeGrid
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Lanes, f32, i64, u32

# The IQ2 types: the grid has magnitudes, and each weight has a sign.

_MAGNITUDES = 8, 25, 43
_MAGNITUDES_WORD = int.from_bytes(bytes(_MAGNITUDES), "little")


def _pack_magnitudes(codes: np.ndarray) -> np.ndarray:
    return (np.searchsorted(_MAGNITUDES, codes) << 4 * np.arange(8)).sum(axis=1)


@nl.device_function
def _unpack_magnitudes(nibbles: u32, half: i64) -> u32:
    return nl.permute(_MAGNITUDES_WORD, 0, nibbles >> 16 * half)


_IQ2_ENTRIES = Entries(lambda grid: grid, _pack_magnitudes, _unpack_magnitudes)


def _iq2(grid: LargeGrid, signs: Callable[..., Any], scales: int) -> Codes:
    """Two words at `scales` have a nibble for each part, and the block's half follows them."""

    @nl.device_function
    def part_scale(unit: Any, part: i64) -> Lanes:
        return (unit[scales + (part >> 3)] >> 4 * (part & 7) & 0xF) << 1 | 1

    scale, ends = Half(4 * scales + 8, times=1 / 8), (_MAGNITUDES[0], _MAGNITUDES[-1])
    return Codes(grid.read, *ends, scale, part_scale=part_scale, parts=2, grid=grid, signs=signs)


# IQ2_XS: 16 bits for each entry, of a 9-bit index below seven signs (0); part scales (16).


@nl.device_function
def _iq2_xs_high_bit(unit: Any, entry: i64) -> Lanes:
    return unit[entry >> 1] >> 16 * (entry & 1) + 8 & 1


def _with_parity_on_cpu(spread: Lanes, seven: Lanes) -> Lanes:
    """The product adds up the signs in the top bit. Low bits keep every byte from being zero."""
    spread = computed_once(spread)
    return computed_once(spread | (spread & 0x08888888) * 0x11111111 & 0x80000000 | EACH_BYTE)


def _with_parity_on_gpu(spread: u32, seven: u32) -> u32:
    return u32(spread | nl.popcount(u32(seven)) << 31)


_with_parity = nl.device_function(_with_parity_on_cpu, _with_parity_on_gpu)


@nl.device_function
def _iq2_xs_signs(unit: Any, number: i64, word: Lanes) -> Lanes:
    """The product copies signs i and 4 + i to bits 3 and 7 of byte i. An eighth evens them."""
    seven = unit[number >> 2] >> 8 * (number & 2) + 9 & 0x7F
    return negate(word, _with_parity(seven * 0x01020408, seven) << 4 - 4 * (number & 1))


_IQ2_XS = _iq2(LargeGrid("IQ2_XS", 512, _IQ2_ENTRIES, 2, _iq2_xs_high_bit), _iq2_xs_signs, 16)
IQ2_XS = Format("iq2_xs", 17, 256, 74, lead=2, codes=_IQ2_XS)


# IQ2_S: a byte for each entry (0); signs (8); two more bits of each index (16); part scales (18).


@nl.device_function
def _iq2_s_high_bits(unit: Any, entry: i64) -> Lanes:
    return unit[16 + (entry >> 4)] >> 2 * (entry & 15) & 3


def _iq2_s_signs_on_cpu(unit: Any, number: i64, word: Lanes) -> Lanes:
    """A low bit keeps each byte from being zero. Seven of a group's quads share that step."""
    signs, bit = unit[8 + (number >> 3)], packed_bit(number)
    return negate(
        word, computed_once(signs | EACH_BYTE) << 7 - bit if bit else signs << 7 | EACH_BYTE
    )


def _iq2_s_signs_on_gpu(unit: Any, number: i64, word: u32) -> u32:
    return negate(word, unit[8 + (number >> 3)] << 7 - packed_bit(number))


_iq2_s_signs = nl.device_function(_iq2_s_signs_on_cpu, _iq2_s_signs_on_gpu)
_IQ2_S = _iq2(LargeGrid("IQ2_S", 1024, _IQ2_ENTRIES, 1, _iq2_s_high_bits), _iq2_s_signs, 18)
IQ2_S = Format("iq2_s", 22, 256, 82, lead=2, codes=_IQ2_S, packed=Packed(bits=1, start=8, stop=16))


# The IQ1 types: the grid has -1, 0 and 1, to which 1/8 is added, or -1/8 where a sign is set.
# Codes count in steps of -1/8 from a centre of 9: ``8 * (1 - grid) + 2 * sign``.

_IQ1_STEP, _IQ1_CENTRE = -1 / 8, 9


def _pack_eights(codes: np.ndarray) -> np.ndarray:
    """The first quad lies as it is in bits 3 and 4 of each byte, and the second above it."""
    return (codes << np.array([0, 8, 16, 24, 2, 10, 18, 26])).sum(axis=1)


@nl.device_function
def _unpack_eights(word: u32, half: i64) -> u32:
    return u32(word >> 2 * half & 0x18181818)


_IQ1_ENTRIES = Entries(lambda grid: 8 * (1 - grid), _pack_eights, _unpack_eights)


def _iq1(high_bits: Callable[..., Any], sign: Callable[..., Any], scale: Any) -> Codes:
    """Both functions take the unit and an entry, whose index starts with a byte (0)."""
    grid = LargeGrid("IQ1_S", 2048, _IQ1_ENTRIES, 1, high_bits)
    read = grid.read

    @nl.device_function
    def quad(unit: Any, number: i64) -> Lanes:
        return read(unit, number) | sign(unit, number >> 1) * 0x02020202

    return Codes(quad, 0, 2 * _IQ1_CENTRE, scale, centre=_IQ1_CENTRE, grid=grid)


# IQ1_S: 16 bits for each group, of four indices' high bits, a scale and a sign (8); a half (12).


@nl.device_function
def _iq1_s_high_bits(unit: Any, entry: i64) -> Lanes:
    return unit[8 + (entry >> 3)] >> 4 * (entry & 4) + 3 * (entry & 3) & 7


@nl.device_function
def _iq1_s_sign(unit: Any, entry: i64) -> Lanes:
    return unit[8 + (entry >> 3)] >> 4 * (entry & 4) + 15 & 1


@nl.device_function
def _iq1_s_part_scale(unit: Any, part: i64) -> Lanes:
    return unit[8 + (part >> 1)] >> 16 * (part & 1) + 11 & 0xE | 1


_IQ1_S = _iq1(_iq1_s_high_bits, _iq1_s_sign, Half(48, times=_IQ1_STEP))
IQ1_S = Format("iq1_s", 19, 256, 50, lead=2, codes=_IQ1_S._replace(part_scale=_iq1_s_part_scale))


# IQ1_M: a nibble for each entry, of its high bits and sign (8); four times 16 bits, of four part
# scales below a nibble of the block's half (12).


@nl.device_function
def _iq1_m_high_bits(unit: Any, entry: i64) -> Lanes:
    return unit[8 + (entry >> 3)] >> 4 * (entry & 7) & 7


@nl.device_function
def _iq1_m_sign(unit: Any, entry: i64) -> Lanes:
    return unit[8 + (entry >> 3)] >> 4 * (entry & 7) + 3 & 1


@nl.device_function
def _iq1_m_part_scale(unit: Any, part: i64) -> Lanes:
    return (unit[12 + (part >> 3)] >> 4 * (part & 4) + 3 * (part & 3) & 7) << 1 | 1


@nl.device_function
def _iq1_m_scale(unit: Any, block: i64) -> Lanes:
    nibbles = unit[12] >> 12 & 0x000F000F | unit[13] >> 4 & 0x0F000F00
    return nl.half_to_float(nibbles | nibbles >> 12) * f32(_IQ1_STEP)


_IQ1_M = _iq1(_iq1_m_high_bits, _iq1_m_sign, _iq1_m_scale)
IQ1_M = Format("iq1_m", 29, 256, 56, codes=_IQ1_M._replace(part_scale=_iq1_m_part_scale, parts=2))
