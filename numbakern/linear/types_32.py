"""ggml's types with blocks of 32 weights, two to a unit. `format` explains the terms.

A "_0" block is a scale and codes, which are centred on zero. A "_1" block also has an offset.
"""

from collections.abc import Callable
from typing import Any

from numbakern.linear.format import Codes, Format, half_at
from numbakern.runtime.language import Lanes, helper, i64


@helper
def _bytes(unit: Any, number: i64) -> Lanes:
    return unit[number]


def _nibbles(block_words: int, start: int, has_fifth_bits: bool = False) -> Callable[..., Any]:
    """Four words from `start` hold weights 0 to 15 in their low nibbles, and the rest in the high.

    The word before them holds any fifth bits, in order.
    """

    @helper
    def quad(unit: Any, number: i64) -> Lanes:
        first = (number >> 3) * block_words + start
        codes = unit[first + (number & 3)] >> (number & 4) & 0x0F0F0F0F
        if has_fifth_bits:  # the product copies bit i of a nibble to bit 4 of byte i
            codes = codes | (unit[first - 1] >> 4 * (number & 7) & 0xF) * 0x02040810 & 0x10101010
        return codes

    return quad


def _centred(quad: Callable[..., Any], highest: int, scales_at: int) -> Codes:
    scale, offset = half_at(scales_at, step=2), half_at(scales_at, step=2, times=-(highest + 1) / 2)
    return Codes(quad, 0, highest, scale, offset)


def _with_offset(quad: Callable[..., Any], highest: int, block_bytes: int) -> Codes:
    return Codes(quad, 0, highest, half_at(0, block_bytes), half_at(2, block_bytes))


Q8_0 = Format("q8_0", 8, 32, 34, lead=2, codes=Codes(_bytes, -128, 127, half_at(64, step=2)))
Q4_0 = Format("q4_0", 2, 32, 18, lead=2, codes=_centred(_nibbles(4, 0), 15, scales_at=32))
Q5_0 = Format("q5_0", 6, 32, 22, lead=2, codes=_centred(_nibbles(5, 1, True), 31, scales_at=40))
Q4_1 = Format("q4_1", 3, 32, 20, codes=_with_offset(_nibbles(5, 1), 15, block_bytes=20))
Q5_1 = Format("q5_1", 7, 32, 24, codes=_with_offset(_nibbles(6, 2, True), 31, block_bytes=24))
