"""ggml's types with codes of one or two bits or a ternary digit, and only a half for each block.

Numbers below are words from the start of the unit.
"""

from typing import Any

from numbakern.linear.formats import EACH_BYTE, Codes, Format, Half
from numbakern.linear.formats.k_quants import plane_field
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Lanes, i8, i64, u32

# Q1_0 and Q2_0: two blocks' codes, which `repack` has transposed (0); halves (8).


@nl.device_function
def _q1_quad(unit: Any, number: i64) -> Lanes:
    return (unit[number >> 3] >> 4 * (number & 1) + (number >> 1 & 3) & EACH_BYTE) << 1


@nl.device_function
def _q2_quad(unit: Any, number: i64) -> Lanes:
    return unit[number >> 2] >> 2 * (number & 3) & 3 * EACH_BYTE


Q1_0 = Format("q1_0", 41, 128, 18, 2, Codes(_q1_quad, 0, 2, Half(32, 2), centre=1), packed_bits=1)
Q2_0 = Format("q2_0", 42, 64, 18, 2, Codes(_q2_quad, 0, 3, Half(32, 2), centre=1), packed_bits=2)


# TQ2_0: codes in planes, as Q2_K has them (0); a half (16).


@nl.device_function
def _tq2_quad(unit: Any, number: i64) -> Lanes:
    return plane_field(unit, 0, 2, number)


TQ2_0 = Format("tq2_0", 35, 256, 66, codes=Codes(_tq2_quad, 0, 3, Half(64), centre=1))


# TQ1_0: a byte is a fraction, whose ternary digits are codes. Three runs of words (0, 8 and 12)
# give all their first digits, then their second ones, and so on; a half (13).

#: The words in each run, and the digits in each of its bytes.
TERNARY_RUNS = (8, 5), (4, 5), (1, 4)
#: A byte for each of 1, 3, 9, 27 and 81.
_POWERS_OF_3 = 0x51_1B_09_03_01
_Bytes = nl.Vec(i8, 4 * nl.LANES)


@nl.intrinsic
def _as_wide_as(words: Any, model: Any) -> nl.Typed:
    """A `WordVec` as it is if `model` is a vector, and else its first lane."""
    if isinstance(model, nl.Vec):
        return words(words, model), lambda context, builder, signature, args: args[0]
    return u32(words, model), lambda context, builder, signature, args: builder.extract_element(
        args[0], context.get_constant(u32, 0)
    )


def _leading_digits_on_cpu(word: Lanes, power: i64) -> Lanes:
    """The first ternary digit of each byte times `power`, by comparing it with 1/3 and 2/3."""
    signed = nl.bitcast(_Bytes, nl.splat(nl.WordVec, word ^ 0x80808080)) * power
    ones = nl.splat(_Bytes, 1)
    digits = nl.select(signed > 85 - 128, ones, 0) + nl.select(signed > 170 - 128, ones, 0)
    return _as_wide_as(nl.bitcast(nl.WordVec, digits), word)


def _leading_digits_on_gpu(word: u32, power: i64) -> u32:
    """Each byte has 16 bits to itself, so that tripling it carries the digit into the upper 8."""
    even, odd = u32((word & 0x00FF00FF) * power), u32(nl.permute(word, 0, 0x4341) * power)
    return nl.permute((even & 0x00FF00FF) * 3, (odd & 0x00FF00FF) * 3, 0x7351)


_leading_digits = nl.device_function(_leading_digits_on_cpu, _leading_digits_on_gpu)


@nl.device_function
def _tq1_quad(unit: Any, number: i64) -> Lanes:
    word = number & 7 if number < 40 else 8 + (number & 3) if number < 60 else 12
    digit = number >> 3 if number < 40 else (number >> 2) - 10 if number < 60 else number & 3
    return _leading_digits(unit[word], _POWERS_OF_3 >> 8 * digit & 0xFF)


TQ1_0 = Format("tq1_0", 34, 256, 54, codes=Codes(_tq1_quad, 0, 2, Half(52), centre=1))
