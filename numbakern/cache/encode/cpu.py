"""Row-wise min-max quantization, on the CPU, where tables live.

Every value gets its nearest code, as worked out in float64. Vectors of float32 give that code too,
unless a value is nearly midway between two.
"""

from typing import NamedTuple

import numpy as np
from numba.types import float64 as f64

from numbakern.cache import row_types
from numbakern.cache.row_types import HEADER_BYTES, INT8_F32
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOAT32, FLOAT64, INT64
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8, u16, u32

_TASK_VALUES, _VALUES_PER_NANOSECOND = 1 << 17, 2
#: Each step takes this many rows in turn, so that their long chains of arithmetic overlap.
_TILE_ROWS = 16
#: How many bytes of the result to prefetch ahead.
_CODES_AHEAD = 1024
_LANES = 16
_Floats, _Codes, _Bytes = (nl.Vec(dtype, _LANES) for dtype in (f32, i32, u8))
_Shorts, _Words = nl.Vec(u16, _LANES // 2), nl.Vec(u32, _LANES // 4)
_Pairs, _Header, _Trailer = nl.Vec(f32, 2 * _TILE_ROWS), nl.Vec(u32, 1), nl.Vec(f32, 2)
#: More than the three or four roundings of a value's distance from the bias, in steps, add up to.
_RELATIVE_ERROR = 2.0**-22 if nl.FUSES else 2.0**-21
_SMALLEST_HALF, _LARGEST_HALF = 2.0**-24, 65504.0
_SMALLEST_FLOAT, _LARGEST_FLOAT = 2.0**-149, float(np.finfo(FLOAT32).max)
#: A half's last place, and a float32's, in a value from 1 to 2.
_HALF_EPSILON, _FLOAT_EPSILON = 2.0**-10, 2.0**-23
_EXPONENT_FIELD = 0x7FF << 52


class _Rows(NamedTuple):
    values: Pointer[u8]  # [length, dim] of float32, or float64 if `are_wide`
    out: Pointer[u8]  # [length, stride]
    length: i64
    dim: i64
    stride: i64
    are_wide: i32
    row_type: i32
    bits: i32


class _Tile(NamedTuple):
    lows: Pointer[f64]
    highs: Pointer[f64]
    scales: Pointer[f64]
    biases: Pointer[f64]
    pairs: Pointer[f32]  # [rows, 2] the scale and bias to store
    headers: Pointer[u32]  # the same as halves


_tile = nl.local_struct(
    _Tile, **dict.fromkeys(_Tile._fields, _TILE_ROWS) | {"pairs": 2 * _TILE_ROWS}
)


@nl.device_function
def _value(rows: _Rows, at: i64) -> f64:
    return nl.cast(rows.values, f64)[at] if rows.are_wide else f64(nl.cast(rows.values, f32)[at])


@nl.device_function
def _vector_columns(rows: _Rows) -> i64:
    return 0 if rows.are_wide else rows.dim & -_LANES


@nl.device_function
def _range_of(rows: _Rows, row: i64) -> tuple[f64, f64]:
    """A row's least and greatest values, but for any NaN."""
    lows, highs = nl.splat(_Floats, np.inf), nl.splat(_Floats, -np.inf)
    source = nl.cast(rows.values, f32) + row * rows.dim
    for column in nl.span(0, _vector_columns(rows), _LANES):
        values = nl.load(_Floats, source + column)
        lows, highs = nl.at_most(values, lows), nl.at_least(values, highs)
    low, high = f64(-nl.reduce_max(lows * f32(-1))), f64(nl.reduce_max(highs))
    for column in nl.span(_vector_columns(rows), rows.dim, 1):
        value = _value(rows, row * rows.dim + column)
        low, high = value if value < low else low, value if value > high else high
    return low, high


@nl.device_function
def _power_below(value: f64) -> f64:
    """The greatest power of two that is no larger than the value's magnitude."""
    return np.int64(np.float64(value).view(np.int64) & _EXPONENT_FIELD).view(np.float64)


@nl.device_function
def _unit(value: f64, grain: f64) -> f64:
    return max(_power_below(value) * _HALF_EPSILON, grain)


@nl.device_function
def _nearest(value: f64, grain: f64) -> f64:
    """Beside this number, a float64's last place is the unit, so the addition does the rounding."""
    large = _unit(value, grain) * (1.5 * 2**52)
    return np.copysign(value + large - large, value)


@nl.device_function
def _halves_for(low: f64, high: f64, top: i64) -> tuple[f64, f64]:
    """A scale and bias with which codes 0 to `top` come within half a step of the whole range.

    They are the nearest halves where those reach both ends, and are otherwise rounded outward.
    """
    # On multiples of this, ``code * scale + bias`` is exact in float32, so decoding adds no error.
    grain = max(_power_below(f64(f32(2 * max(-low, high)))) * _FLOAT_EPSILON, _SMALLEST_HALF)
    bias = _nearest(low, grain)
    scale = _nearest((high - bias) / top, grain)
    if bias - scale / 2 <= low and high <= bias + (top + 0.5) * scale:
        return scale, bias
    bias = np.floor(low / _unit(low, grain)) * _unit(low, grain)
    step = (high - bias) / top
    return np.ceil(step / _unit(step, grain)) * _unit(step, grain), bias


@nl.device_function
def _floats_for(low: f64, high: f64, top: i64) -> tuple[f64, f64]:
    """`_halves_for`, in float32."""
    unit = max(_power_below(low) * _FLOAT_EPSILON, _SMALLEST_FLOAT)
    bias = np.floor(low / unit) * unit
    scale = f64(f32((high - bias) / top))
    return scale + _SMALLEST_FLOAT if high - bias > (top + 0.5) * scale else scale, bias


@nl.device_function
def _choose_scales(rows: _Rows, tile: _Tile, count: i64) -> None:
    top = (1 << rows.bits) - 1
    for i in nl.span(0, count, 1):
        if rows.row_type == INT8_F32:
            scale, bias = _floats_for(tile.lows[i], tile.highs[i], top)
        else:
            scale, bias = _halves_for(tile.lows[i], tile.highs[i], top)
        tile.scales[i], tile.biases[i] = scale, bias
        # FBGEMM writes a scale of 1 for a narrow row that its bias holds alone.
        tile.pairs[2 * i], tile.pairs[2 * i + 1] = 1 if scale == 0 and top < 255 else scale, bias
    nl.store(tile.headers, nl.resize(u16, nl.float_to_half(nl.load(_Pairs, tile.pairs))))


@nl.device_function
def _write_scale_and_bias(rows: _Rows, tile: _Tile, i: i64, out: Pointer[u8]) -> bool:
    """Give whether the type can hold them."""
    scale, bias = tile.scales[i], tile.biases[i]
    if rows.row_type == INT8_F32:
        nl.store(out + rows.dim, nl.load(_Trailer, tile.pairs + 2 * i))
        return abs(bias) <= _LARGEST_FLOAT and abs(bias + 255 * scale) <= _LARGEST_FLOAT
    nl.store(out, nl.load(_Header, tile.headers + i))
    return abs(bias) <= _LARGEST_HALF and scale <= _LARGEST_HALF


@nl.device_function
def _write_exact_codes(
    rows: _Rows, row: i64, first: i64, scale: f64, bias: f64, codes: Pointer[u8]
) -> bool:
    """From column `first` on, which starts a byte. Give whether all are numbers."""
    byte, top = 0, f64((1 << rows.bits) - 1)
    for column in nl.span(first, rows.dim, 1):
        steps = (_value(rows, row * rows.dim + column) - bias) / (scale or 1.0)
        if np.isnan(steps):
            return False
        shift = column * rows.bits & 7
        byte = (byte if shift else 0) | i64(min(max(np.rint(steps), 0.0), top)) << shift
        codes[column * rows.bits >> 3] = byte
    return True


@nl.device_function
def _write_vectors(
    rows: _Rows, row: i64, scale: f64, bias: f64, codes: Pointer[u8], bits: i64
) -> bool:
    """Give whether every code is sure to be the nearest: both ends of its error round alike."""
    source, column = nl.cast(rows.values, f32) + row * rows.dim, 0
    inverse, gaps = f32(1) / f32(scale) if scale else f32(0), nl.splat(_Floats, 0)
    lesser, greater = inverse * f32(1 - _RELATIVE_ERROR), inverse * f32(1 + _RELATIVE_ERROR)
    while column < _vector_columns(rows):
        nl.prefetch(source + (_TILE_ROWS * rows.dim + column))
        nl.prefetch(codes + (_CODES_AHEAD + (column * bits >> 3)))
        offsets = nl.load(_Floats, source + column) - f32(bias)
        biased = nl.fma(offsets, lesser, f32(nl.ROUNDING_BIAS))
        gap = nl.fma(offsets, greater, f32(nl.ROUNDING_BIAS)) - biased
        gaps = nl.fma(gap, gap, gaps)
        nearest = nl.resize(u8, nl.bitcast(_Codes, biased))
        if bits == 8:
            nl.store(codes + column, nearest)
        elif bits == 4:
            pairs = nl.bitcast(_Shorts, nearest)
            nl.store(codes + (column >> 1), nl.resize(u8, pairs | pairs >> 4))
        else:
            quads = nl.bitcast(_Words, nearest)
            quads = quads | quads >> 6
            nl.store(codes + (column >> 2), nl.resize(u8, quads | quads >> 12))
        column += _LANES
    return nl.lanes_to_bits(gaps == 0) == (1 << _LANES) - 1


@nl.device_function
def _write_codes(rows: _Rows, row: i64, scale: f64, bias: f64, codes: Pointer[u8]) -> bool:
    if rows.bits == 8:
        are_right = _write_vectors(rows, row, scale, bias, codes, 8)
    elif rows.bits == 4:
        are_right = _write_vectors(rows, row, scale, bias, codes, 4)
    else:
        are_right = _write_vectors(rows, row, scale, bias, codes, 2)
    first = _vector_columns(rows) if are_right else 0
    return _write_exact_codes(rows, row, first, scale, bias, codes)


@nl.device_function
def _zero_padding(out: Pointer[u8], size: i64, stride: i64) -> None:
    """It may also clear the end of the row's own `size` bytes."""
    end = stride
    while end > size and end >= _LANES:
        nl.store(out + (end - _LANES), nl.splat(_Bytes, 0))
        end -= _LANES
    for at in nl.span(size, end, 1):
        out[at] = 0


@jit.CpuKernel
def quantize_rows(task: i64, rows: _Rows, task_rows: i64, size: i64, failed: Pointer[i64]) -> None:
    """out[row] = a scale and bias that span values[row], each value's code, and zeros after `size`.

    failed: [1], lowered to the first row that the type cannot hold. A task owns `task_rows` rows.
    """
    tile, end = _tile(), min((task + 1) * task_rows, rows.length)
    nl.store(tile.pairs, nl.splat(_Pairs, 0))
    for first in range(task * task_rows, end, _TILE_ROWS):
        count = min(end - first, _TILE_ROWS)
        for i in nl.span(0, count, 1):
            tile.lows[i], tile.highs[i] = _range_of(rows, first + i)
        _choose_scales(rows, tile, count)
        for i in nl.span(0, count, 1):
            out, scale, bias = rows.out + (first + i) * rows.stride, tile.scales[i], tile.biases[i]
            codes = out + (0 if rows.row_type == INT8_F32 else HEADER_BYTES)
            _zero_padding(out, size, rows.stride)
            fits = _write_scale_and_bias(rows, tile, i, out)
            if not (fits and _write_codes(rows, first + i, scale, bias, codes)):
                nl.atomic_unsigned_min(failed, first + i)
                return


def encode_integers(values: np.ndarray, row_type: str, out: np.ndarray) -> int | None:
    (count, dim), are_wide = values.shape, values.itemsize == FLOAT64.itemsize
    values = np.require(values, FLOAT64 if are_wide else FLOAT32, ("C", "A"))
    failed, task_rows = np.array([count], INT64), max(_TASK_VALUES // dim, 1)
    layout = out.shape[1], are_wide, row_types.NAMES.index(row_type), row_types.BITS[row_type]
    with CpuContext() as context:
        context.launch(
            quantize_rows,
            nl.ceil_div(count, task_rows),
            values.size // _VALUES_PER_NANOSECOND,
            _Rows(context.upload(values), context.upload(out), count, dim, *layout),
            task_rows,
            row_types.row_bytes(row_type, dim),
            failed,
        )
    return failed.item() if failed.item() < count else None
