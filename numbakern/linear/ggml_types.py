"""ggml's weight types, each described once for both devices. `format` explains the terms."""

import enum
import numbers
from collections.abc import Callable
from typing import Any

from numbakern.linear.format import Codes, Format
from numbakern.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from numbakern.runtime.language import (
    Lanes,
    f32,
    half_to_float,
    helper,
    i64,
    word_to_float,
)

_Quad = tuple[Lanes, Lanes, Lanes, Lanes]


@helper
def _f32_floats(unit: Any, number: i64) -> _Quad:
    a, b, c, d = unit[4 * number], unit[4 * number + 1], unit[4 * number + 2], unit[4 * number + 3]
    return word_to_float(a), word_to_float(b), word_to_float(c), word_to_float(d)


@helper
def _f16_floats(unit: Any, number: i64) -> _Quad:
    a, b = unit[2 * number], unit[2 * number + 1]
    return half_to_float(a), half_to_float(a >> 16), half_to_float(b), half_to_float(b >> 16)


@helper
def _bf16_floats(unit: Any, number: i64) -> _Quad:
    a, b, high = unit[2 * number], unit[2 * number + 1], 0xFFFF0000
    return (
        word_to_float(a << 16),
        word_to_float(a & high),
        word_to_float(b << 16),
        word_to_float(b & high),
    )


F32 = Format("f32", 0, block_weights=1, block_bytes=4, floats=_f32_floats)
F16 = Format("f16", 1, block_weights=1, block_bytes=2, floats=_f16_floats)
BF16 = Format("bf16", 30, block_weights=1, block_bytes=2, floats=_bf16_floats)


# Q8_0. Words 0 to 15 hold both blocks' int8 codes, and word 16 their scales, as halves.


@helper
def _q8_0_quad(unit: Any, number: i64) -> Lanes:
    return unit[number]


@helper
def _q8_0_scale(unit: Any, block: i64) -> Lanes:
    return half_to_float(unit[16] >> 16 * block)


Q8_0 = Format("q8_0", 8, 32, 34, lead=2, codes=Codes(_q8_0_quad, -128, 127, _q8_0_scale))


# Q4_K. Word 0 holds the scale and the offset, as halves, and words 1 to 3 the groups' 6-bit ones.
# From word 4, each eight words hold an even group in their low nibbles and the next in their high.


@helper
def _q4_k_quad(unit: Any, number: i64) -> Lanes:
    return unit[4 + 8 * (number >> 4) + (number & 7)] >> (number >> 1 & 4) & 0x0F0F0F0F


@helper
def _q4_k_scale(unit: Any, block: i64) -> Lanes:
    return half_to_float(unit[0])


@helper
def _q4_k_offset(unit: Any, block: i64) -> Lanes:
    return f32(-1) * half_to_float(unit[0] >> 16)


def _six_bits(which: int) -> Callable[..., Any]:
    """Make the reader of a group's scale (`which` is 0) or offset (1)."""

    @helper
    def read(unit: Any, group: i64) -> Lanes:
        early, nibbles = unit[1 + which], unit[3] >> 4 * which
        four = early & 0x3F3F3F3F if group < 4 else nibbles & 0x0F0F0F0F | early >> 2 & 0x30303030
        return four >> 8 * (group & 3) & 0xFF

    return read


_Q4_K_CODES = Codes(_q4_k_quad, 0, 15, _q4_k_scale, _q4_k_offset, _six_bits(0), _six_bits(1))
Q4_K = Format("q4_k", 12, 256, 144, codes=_Q4_K_CODES)

#: The formats that are arrays of a NumPy dtype.
PLAIN = {F32: FLOAT32, F16: FLOAT16, BF16: BFLOAT16}
FORMATS = (F32, F16, BF16, Q8_0, Q4_K)
QUANTIZED = tuple(format_ for format_ in FORMATS if format_.codes)


def format_of(qtype: Any) -> Format:
    """Read a ``qtype`` argument: a name in any case, or ggml's id or enum."""
    if isinstance(qtype, bool) or not isinstance(qtype, (str, numbers.Integral)):
        raise TypeError(f"qtype is {qtype!r}; expected a name such as 'q4_k', or ggml's id or enum")
    for format_ in FORMATS:
        if qtype.lower() == format_.name if isinstance(qtype, str) else qtype == format_.ggml_id:
            return format_
    names = ", ".join(format_.name for format_ in FORMATS)
    raise ValueError(f"qtype is {_describe(qtype)}, which has no kernel; expected one of {names}")


def _describe(qtype: Any) -> str:
    if isinstance(qtype, str):
        return repr(qtype)
    from gguf import GGMLQuantizationType

    known: dict[int, enum.Enum] = {member.value: member for member in GGMLQuantizationType}
    return known[qtype].name if qtype in known else str(qtype)
