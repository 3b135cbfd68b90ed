"""ggml's types with blocks of 32 weights, two to a unit.

A "_0" block is a scale and codes, which are centred on zero. A "_1" block also has an offset.
"""

from collections.abc import Callable
from typing import Any

from numbakern.linear.formats import Codes, Format, Half, PowerOfTwo
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Lanes, i64


@nl.device_function
def _bytes(unit: Any, number: i64) -> Lanes:
    return unit[number]


def nibbles(group_stride: int, start: int, has_fifth_bits: bool = False) -> Callable[..., Any]:
    """Four words from `start` hold weights 0 to 15 in their low nibbles, and the rest in the high.

    The word before them holds any fifth bits, in order.
    """

    @nl.device_function
    def quad(unit: Any, number: i64) -> Lanes:
        first = (number >> 3) * group_stride + start
        codes = unit[first + (number & 3)] >> (number & 4) & 0x0F0F0F0F
        if has_fifth_bits:  # the product copies bit i of a nibble to bit 4 of byte i
            codes = codes | (unit[first - 1] >> 4 * (number & 7) & 0xF) * 0x02040810 & 0x10101010
        return codes

    return quad


#: The codes of IQ4_NL and IQ4_XS, which lie closer together near zero.
NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
#: Twice the four-bit floats, around a centre of 12.
FP4 = [12 + sign * twice for sign in (1, -1) for twice in (0, 1, 2, 3, 4, 6, 8, 12)]
_ONLY_NIBBLES = nibbles(4, 0)

Q8_0 = Format("q8_0", 8, 32, 34, 2, Codes(_bytes, -128, 127, Half(64, 2)))
Q4_0 = Format("q4_0", 2, 32, 18, 2, Codes(_ONLY_NIBBLES, 0, 15, Half(32, 2), centre=8))
Q5_0 = Format("q5_0", 6, 32, 22, 2, Codes(nibbles(5, 1, True), 0, 31, Half(40, 2), centre=16))
Q4_1 = Format("q4_1", 3, 32, 20, 0, Codes(nibbles(5, 1), 0, 15, Half(0, 20), Half(2, 20)))
Q5_1 = Format("q5_1", 7, 32, 24, 0, Codes(nibbles(6, 2, True), 0, 31, Half(0, 24), Half(2, 24)))

_IQ4_NL = Codes(_ONLY_NIBBLES, -127, 113, Half(32, 2), table=NONLINEAR)
IQ4_NL = Format("iq4_nl", 20, 32, 18, lead=2, codes=_IQ4_NL)
_MXFP4 = Codes(_ONLY_NIBBLES, 0, 24, PowerOfTwo(32, 1), centre=12, table=FP4)
MXFP4 = Format("mxfp4", 39, 32, 17, lead=1, codes=_MXFP4)
