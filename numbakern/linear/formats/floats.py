"""ggml's float types."""

from typing import Any

from numbakern.linear.formats import Format
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Lanes, i64

_Quad = tuple[Lanes, Lanes, Lanes, Lanes]


@nl.device_function
def _f32_floats(unit: Any, number: i64) -> _Quad:
    a, b, c, d = unit[4 * number], unit[4 * number + 1], unit[4 * number + 2], unit[4 * number + 3]
    return nl.word_to_float(a), nl.word_to_float(b), nl.word_to_float(c), nl.word_to_float(d)


@nl.device_function
def _f16_floats(unit: Any, number: i64) -> _Quad:
    return nl.halves_to_floats(unit[2 * number]) + nl.halves_to_floats(unit[2 * number + 1])


@nl.device_function
def _bf16_floats(unit: Any, number: i64) -> _Quad:
    a, b, high = unit[2 * number], unit[2 * number + 1], 0xFFFF0000
    return (
        nl.word_to_float(a << 16),
        nl.word_to_float(a & high),
        nl.word_to_float(b << 16),
        nl.word_to_float(b & high),
    )


F32 = Format("f32", 0, block_weights=1, block_bytes=4, floats=_f32_floats)
F16 = Format("f16", 1, block_weights=1, block_bytes=2, floats=_f16_floats)
BF16 = Format("bf16", 30, block_weights=1, block_bytes=2, floats=_bf16_floats)
