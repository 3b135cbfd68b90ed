"""ggml's types with codes of one or two bits or a ternary digit, and only a half for each block.

Numbers below are words from the start of the unit.
"""

from typing import Any

from numbakern.linear.formats import EACH_BYTE, Codes, Format, Half, Packed, packed_bit
from numbakern.linear.formats.bytewise import computed_once, leading_digits
from numbakern.linear.formats.k_quants import plane_field
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Lanes, i64

# Q1_0 and Q2_0: two blocks' codes, which `repack` has transposed (0); halves (8).


@nl.device_function
def _q1_quad(unit: Any, number: i64) -> Lanes:
    return (unit[number >> 3] >> packed_bit(number) & EACH_BYTE) << 1


@nl.device_function
def _q2_quad(unit: Any, number: i64) -> Lanes:
    return unit[number >> 2] >> 2 * (number & 3) & 3 * EACH_BYTE


_Q1 = Codes(_q1_quad, 0, 2, Half(32, 2), centre=1)
_Q2 = Codes(_q2_quad, 0, 3, Half(32, 2), centre=1)
Q1_0 = Format("q1_0", 41, 128, 18, lead=2, codes=_Q1, packed=Packed(bits=1, start=0, stop=8))
Q2_0 = Format("q2_0", 42, 64, 18, lead=2, codes=_Q2, packed=Packed(bits=2, start=0, stop=8))


# TQ2_0: codes in planes, as Q2_K has them (0); a half (16).


def _tq2_quad_on_cpu(unit: Any, number: i64) -> Lanes:
    """With the mask first, it needs no load of its own: AVX2 cannot shift a word in memory."""
    shift = 2 * (number >> 3 & 3)
    return computed_once(unit[8 * (number >> 5) + (number & 7)] & 3 * EACH_BYTE << shift) >> shift


def _tq2_quad_on_gpu(unit: Any, number: i64) -> Lanes:
    return plane_field(unit, 0, 2, number)


_tq2_quad = nl.device_function(_tq2_quad_on_cpu, _tq2_quad_on_gpu)
TQ2_0 = Format("tq2_0", 35, 256, 66, codes=Codes(_tq2_quad, 0, 3, Half(64), centre=1))


# TQ1_0: a byte is a fraction, whose ternary digits are codes. Three runs of words (0, 8 and 12)
# give all their first digits, then their second ones, and so on; a half (13).

#: The words in each run, and the digits in each of its bytes.
TERNARY_RUNS = (8, 5), (4, 5), (1, 4)
#: A byte for each of 1, 3, 9, 27 and 81.
_POWERS_OF_3 = 0x51_1B_09_03_01


@nl.device_function
def _tq1_quad(unit: Any, number: i64) -> Lanes:
    word = number & 7 if number < 40 else 8 + (number & 3) if number < 60 else 12
    digit = number >> 3 if number < 40 else (number >> 2) - 10 if number < 60 else number & 3
    return leading_digits(unit[word], _POWERS_OF_3 >> 8 * digit & 0xFF)


TQ1_0 = Format("tq1_0", 34, 256, 54, codes=Codes(_tq1_quad, 0, 2, Half(52), centre=1))
