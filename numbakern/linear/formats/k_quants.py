"""ggml's K types, whose blocks of 256 weights are a unit each.

Their codes lie in *planes* of eight words, where a field of each byte belongs to each of several
groups in turn. Numbers below are words from the start of the block.
"""

from collections.abc import Callable
from typing import Any

from numbakern.linear.formats import EACH_BYTE, Codes, Format, Half, byte_of
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Lanes, i64


@nl.device_function
def plane_field(unit: Any, start: i64, bits: i64, number: i64) -> Lanes:
    """A quad's fields of `bits` bits, from the planes at `start`."""
    position = (number >> 3) * bits
    word = unit[start + (position & -8) + (number & 7)]
    return word >> (position & 7) & ((1 << bits) - 1) * EACH_BYTE


# Q2_K: a byte for each part (0), with its scale below its offset; codes (4); two halves (20).


@nl.device_function
def _q2_quad(unit: Any, number: i64) -> Lanes:
    return plane_field(unit, 4, 2, number)


@nl.device_function
def _q2_scale(unit: Any, part: i64) -> Lanes:
    return byte_of(unit[part >> 2] & 0x0F0F0F0F, part)


@nl.device_function
def _q2_offset(unit: Any, part: i64) -> Lanes:
    return byte_of(unit[part >> 2] >> 4 & 0x0F0F0F0F, part)


_Q2 = Codes(_q2_quad, 0, 3, Half(80), Half(82, times=-1), _q2_scale, _q2_offset, parts=2)
Q2_K = Format("q2_k", 10, 256, 84, codes=_Q2)


# Q3_K: third bits (0); low bits (8); the part scales' nibbles (24) and tops (26); a half (27).


@nl.device_function
def _q3_quad(unit: Any, number: i64) -> Lanes:
    return plane_field(unit, 8, 2, number) | plane_field(unit, 0, 1, number) << 2


@nl.device_function
def _q3_scale(unit: Any, part: i64) -> Lanes:
    low = unit[24 + (part >> 2 & 1)] >> (part >> 1 & 4) & 0x0F0F0F0F
    return byte_of(low | (unit[26] >> 2 * (part >> 2) & 0x03030303) << 4, part) - 32


_Q3 = Codes(_q3_quad, 0, 7, Half(108), part_scale=_q3_scale, parts=2, centre=4)
Q3_K = Format("q3_k", 11, 256, 110, codes=_Q3)


# Q4_K: two halves (0); the parts' 6-bit scales and offsets (1); codes (4).
# Q5_K has fifth bits (4) before its codes (12).


@nl.device_function
def _q4_quad(unit: Any, number: i64) -> Lanes:
    return plane_field(unit, 4, 4, number)


@nl.device_function
def _q5_quad(unit: Any, number: i64) -> Lanes:
    return plane_field(unit, 12, 4, number) | plane_field(unit, 4, 1, number) << 4


def _six_bits(which: int) -> Callable[..., Any]:
    """Make the reader of a part's scale (`which` is 0) or offset (1)."""

    @nl.device_function
    def read(unit: Any, part: i64) -> Lanes:
        early, nibbles = unit[1 + which], unit[3] >> 4 * which
        four = early & 0x3F3F3F3F if part < 4 else nibbles & 0x0F0F0F0F | early >> 2 & 0x30303030
        return byte_of(four, part)

    return read


_Q4 = Codes(_q4_quad, 0, 15, Half(0), Half(2, times=-1), _six_bits(0), _six_bits(1))
Q4_K = Format("q4_k", 12, 256, 144, codes=_Q4)
Q5_K = Format("q5_k", 13, 256, 176, codes=_Q4._replace(quad=_q5_quad, highest=31))


# Q6_K: low nibbles, in planes of 16 words (0); top bits (32); int8 part scales (48); a half (52).


@nl.device_function
def _q6_quad(unit: Any, number: i64) -> Lanes:
    low = unit[16 * (number >> 5) + (number & 15)] >> (number >> 2 & 4) & 0x0F0F0F0F
    return low | plane_field(unit, 32, 2, number) << 4


@nl.device_function
def _q6_scale(unit: Any, part: i64) -> Lanes:
    return byte_of(unit[48 + (part >> 2)] ^ 0x80808080, part) - 0x80


_Q6 = Codes(_q6_quad, 0, 63, Half(208), part_scale=_q6_scale, parts=2, centre=32)
Q6_K = Format("q6_k", 14, 256, 210, codes=_Q6)
