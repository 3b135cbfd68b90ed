"""Reading rows of each type on the GPU, a *quad* of four columns at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.cache import row_types
from numbakern.cache.row_types import (
    FP8,
    FP8_MASK,
    FP8_SCALE,
    FP8_SHIFT,
    FP16,
    FP32,
    HEADER_BYTES,
    INT2,
    INT4,
    INT8,
    INT8_F32,
)
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8, u32

QUAD, QUAD_SHIFT = 4, 2
#: Plus a byte's number, the selector with which `permute` widens that byte to a word.
_WIDEN_BYTE = 0x4440
_read_word = nl.global_loads[32]


class Decoder(NamedTuple):
    quad_words: int
    #: Whether a scale and a bias come before the codes.
    has_header: bool
    #: ``read_header(address, dim)`` gives the words that hold them, wherever they are.
    read_header: Callable[..., Any]
    #: ``scale_and_bias(header, weight)`` gives both, times the weight.
    scale_and_bias: Callable[..., Any]
    #: ``load(row, quad, words)``
    load: Callable[..., Any]
    #: ``value(words, column)`` is what the scale and bias apply to.
    value: Callable[..., Any]


@nl.device_function
def _read_trailer(address: i64, dim: i32) -> tuple[u32, u32]:
    """It need not be aligned, but the row is aligned and padded."""
    start, shift = address + (dim & -4), 8 * (dim & 3)
    low, middle = i64(_read_word(start)), i64(_read_word(start + 4))
    high = i64(_read_word(start + (8 if shift else 4)))
    return u32((low | middle << 32) >> shift), u32((middle | high << 32) >> shift)


def make_decoder(row_type: int) -> Decoder:
    bits, has_header = row_types.BITS[row_types.NAMES[row_type]], row_type in (INT8, INT4, INT2)
    read_codes, first_code = nl.global_loads[QUAD * min(bits, 8)], HEADER_BYTES * has_header

    @nl.device_function
    def read_header(address: i64, dim: i32) -> tuple[u32, u32]:
        if row_type == INT8_F32:
            return _read_trailer(address, dim)
        return _read_word(address) if has_header else u32(0), u32(0)

    @nl.device_function
    def scale_and_bias(header: tuple[u32, u32], weight: f32) -> tuple[f32, f32]:
        if has_header:
            return nl.half_to_float(header[0]) * weight, nl.half_to_float(header[0] >> 16) * weight
        if row_type == INT8_F32:
            return nl.word_to_float(header[0]) * weight, nl.word_to_float(header[1]) * weight
        return weight * f32(FP8_SCALE) if row_type == FP8 else weight, f32(0)

    def load_fp32(row: Pointer[u8], quad: i32, words: Pointer[u32]) -> None:
        words[0], words[1], words[2], words[3] = nl.load_4_words(row + 16 * quad)

    def load_fp16(row: Pointer[u8], quad: i32, words: Pointer[u32]) -> None:
        words[0], words[1] = nl.load_2_words(row + 8 * quad)

    def load_codes(row: Pointer[u8], quad: i32, words: Pointer[u32]) -> None:
        words[0] = read_codes(nl.address_of(row) + (first_code + QUAD * bits // 8 * quad))

    def fp32_value(words: Pointer[u32], column: i64) -> f32:
        return nl.word_to_float(words[column])

    def fp16_value(words: Pointer[u32], column: i64) -> f32:
        return nl.halves_to_floats(words[column >> 1])[column & 1]

    def fp8_value(words: Pointer[u32], column: i64) -> f32:
        return nl.half_to_float(i32(words[0] << 24 - 8 * column) >> 24 - FP8_SHIFT & FP8_MASK)

    def code_value(words: Pointer[u32], column: i64) -> f32:
        if bits == 8:
            return nl.to_float(nl.permute(words[0], 0, _WIDEN_BYTE + column))
        return nl.to_float(words[0] >> bits * column & (1 << bits) - 1)

    readers: dict[int, tuple[int, Any, Any]] = {
        FP32: (4, load_fp32, fp32_value),
        FP16: (2, load_fp16, fp16_value),
        FP8: (1, load_codes, fp8_value),
    }
    quad_words, load, value = readers.get(row_type, (1, load_codes, code_value))
    load, value = nl.device_function(load), nl.device_function(value)
    return Decoder(quad_words, has_header, read_header, scale_and_bias, load, value)
