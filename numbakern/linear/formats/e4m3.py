"""ggml's types that are built on E4M3, the 8-bit float with four exponent bits and no infinity.

Its exponent and mantissa, placed at the low end of a half's, make a half of 1/256 of its value.
"""

from typing import Any

from numbakern.linear.formats import EACH_BYTE, Codes, Format
from numbakern.linear.formats.blocks_of_32 import FP4
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Lanes, f32, i64, u32

_Quad = tuple[Lanes, Lanes, Lanes, Lanes]
#: An E4M3 over the half that is made of its bits, and how far up those bits lie.
HALF_RATIO, HALF_SHIFT = 256, 7
#: What all its blocks are scaled by. The table has twice the four-bit floats.
NVFP4_SCALE = HALF_RATIO / 2
_SIGNS, _MAGNITUDES = 0x80808080, 0x7F7F7F7F
_BOTH_TO_HALVES = "{.reg .b16 a, b; mov.b32 {a, b}, $1; cvt.rn.f16x2.e4m3x2 $0, a;}"
_low_pair_to_halves = nl.instruction(_BOTH_TO_HALVES, u32, u32)


@nl.device_function
def _nan_flags(word: Lanes) -> Lanes:
    """The top bit of each byte whose other seven are all set."""
    return (word & _MAGNITUDES) + EACH_BYTE & _SIGNS


@nl.device_function
def _four_by_shifts(word: Lanes) -> _Quad:
    """A NaN's flag fills up the half's exponent."""
    wide, ratio = word & _MAGNITUDES | _nan_flags(word), f32(HALF_RATIO)
    a, c = nl.halves_to_floats(wide << HALF_SHIFT & 0x7F807F80 | word << 8 & 0x80008000)
    b, d = nl.halves_to_floats(wide >> 8 - HALF_SHIFT & 0x7F807F80 | word & 0x80008000)
    return a * ratio, b * ratio, c * ratio, d * ratio


def _f8_floats_on_cpu(unit: Any, number: i64) -> _Quad:
    return _four_by_shifts(unit[number])


def _f8_floats_on_gpu(unit: Any, number: i64) -> _Quad:
    word = unit[number]
    if not nl.is_hopper():
        return _four_by_shifts(word)
    first, second = _low_pair_to_halves(word), _low_pair_to_halves(word >> 16)
    return nl.halves_to_floats(first) + nl.halves_to_floats(second)


F8_E4M3 = Format(
    "f8_e4m3", 43, 1, 1, floats=nl.device_function(_f8_floats_on_cpu, _f8_floats_on_gpu)
)


# NVFP4: an unsigned E4M3 for each part (0); two words of four-bit floats for each part (1).


@nl.device_function
def _nvfp4_quad(unit: Any, number: i64) -> Lanes:
    return unit[1 + (number >> 1 & -2) + (number & 1)] >> 2 * (number & 2) & 0x0F0F0F0F


@nl.device_function
def _nvfp4_part_bits(unit: Any, part: i64) -> Lanes:
    """As in ggml, the byte 0x7F counts as zero, and otherwise a top bit is ignored."""
    flags = _nan_flags(unit[0]) & (unit[0] ^ _SIGNS)
    return (unit[0] ^ flags - (flags >> 7)) >> 8 * part & 0x7F


@nl.device_function
def part_bits_to_float(bits: Lanes) -> Lanes:
    return nl.half_to_float(bits << HALF_SHIFT)


@nl.device_function
def _nvfp4_scale(unit: Any, block: i64) -> f32:
    return f32(NVFP4_SCALE)


_NVFP4 = Codes(_nvfp4_quad, 0, 24, _nvfp4_scale, parts=2, centre=12, table=FP4, nibble_gap=2)
_NVFP4 = _NVFP4._replace(part_scale=_nvfp4_part_bits, part_bits_to_float=part_bits_to_float)
NVFP4 = Format("nvfp4", 40, 64, 36, codes=_NVFP4)
