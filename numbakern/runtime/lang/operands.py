"""Kernel arguments whose element type is known only at run time, so that it adds no variant."""

from typing import Any, NamedTuple

from numbakern.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, KERNEL_FLOATS
from numbakern.runtime.lang.core import (
    Lanes,
    Pointer,
    address_of,
    bits_to_float,
    cast,
    device_function,
    f32,
    float_bits,
    float_to_half,
    half_to_float,
    i32,
    i64,
    u8,
    u16,
)

_FLOAT_CODES = {dtype: code for code, dtype in enumerate(KERNEL_FLOATS)}
FLOAT32_CODE, FLOAT16_CODE, BFLOAT16_CODE = (_FLOAT_CODES[d] for d in (FLOAT32, FLOAT16, BFLOAT16))
#: The pointer of an array that was left out.
ABSENT: Any = 0


class Floats(NamedTuple):
    """A dense array of float32, float16 or bfloat16."""

    data: Pointer[u8]
    code: i32


class Integers(NamedTuple):
    """A dense array of 32-bit or 64-bit integers, or one scalar that stands for every entry."""

    data: Pointer[u8]
    wide: i32
    step: i32  # 0 where one entry stands for all
    scalar: i64


class Setting(NamedTuple):
    """A dense float32 array, or one scalar that stands for every entry."""

    data: Pointer[f32]
    step: i32
    scalar: f32


#: Indices that were left out, which `read_index` reads as 0, 1, 2 and so on.
IN_ORDER = Integers(ABSENT, 0, 0, 0)


def floats(array: Any) -> Floats:
    return Floats(ABSENT, 0) if array is None else Floats(array, _FLOAT_CODES[array.dtype])


def integers(value: Any) -> Integers:
    if isinstance(value, int):
        return Integers(ABSENT, 0, 0, value)
    return Integers(value, value.itemsize >> 3, 1 if value.ndim else 0, 0)


def setting(value: Any) -> Setting:
    if isinstance(value, (float, int)):
        return Setting(ABSENT, 0, value)
    return Setting(value, int(value.ndim > 0), 0.0)


@device_function
def read_integer(source: Integers, index: i64) -> i64:
    if address_of(source.data) == 0:
        return source.scalar
    if source.wide:
        return cast(source.data, i64)[index * source.step]
    return i64(cast(source.data, i32)[index * source.step])


@device_function
def read_index(source: Integers, position: i64) -> i64:
    return read_integer(source, position) if address_of(source.data) else position


@device_function
def read_setting(source: Setting, index: i64) -> f32:
    return source.scalar if address_of(source.data) == 0 else source.data[index * source.step]


@device_function
def floats_from(source: Floats, index: i64) -> Floats:
    """The values from `index` on."""
    return Floats(source.data + index * (4 if source.code == FLOAT32_CODE else 2), source.code)


@device_function
def read_float(source: Floats, index: i64) -> f32:
    if source.code == FLOAT16_CODE:
        return half_to_float(cast(source.data, u16)[index])
    if source.code == BFLOAT16_CODE:
        return bits_to_float(cast(source.data, u16)[index] << 16)
    return cast(source.data, f32)[index]


@device_function
def read_float_or_zero(source: Floats, index: i64) -> f32:
    """For an array that the caller may leave out."""
    return read_float(source, index) if address_of(source.data) else f32(0)


@device_function
def nearest_bfloat16(bits: Lanes) -> Lanes:
    """From the bits of a float32. Rounding could carry a NaN's payload into its sign."""
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@device_function
def float_to_bfloat16(value: f32) -> i64:
    return nearest_bfloat16(float_bits(value)) if value == value else 0x7FC0


@device_function
def write_float(target: Floats, index: i64, value: f32) -> None:
    if target.code == FLOAT16_CODE:
        cast(target.data, u16)[index] = float_to_half(value)
    elif target.code == BFLOAT16_CODE:
        cast(target.data, u16)[index] = float_to_bfloat16(value)
    else:
        cast(target.data, f32)[index] = value
