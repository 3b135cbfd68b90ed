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

_TASK_VALUES, _VALUES_PER_NANOSECOND = 1 << 15, 2
#: Each step takes this many rows in turn, so that their long chains of arithmetic overlap.
_TILE_ROWS = 8
_LANES = 16
_Floats, _Codes = nl.Vec(f32, _LANES), nl.Vec(i32, _LANES)
_Pairs, _Quads = nl.Vec(u16, _LANES // 2), nl.Vec(u32, _LANES // 4)
_ALL_LANES = 2**_LANES - 1
#: In float32, a value's distance from the bias is off by less than 1e-4 steps.
_SURELY_NEAREST = 0.4999**2
_SMALLEST_HALF, _LARGEST_HALF = 2.0**-24, 65504.0
_SMALLEST_FLOAT, _LARGEST_FLOAT = 2.0**-149, float(np.finfo(FLOAT32).max)
#: A half's last place, and a float32's, in a value from 1 to 2.
_HALF_EPSILON, _FLOAT_EPSILON = 2.0**-10, 2.0**-23
_EXPONENT_FIELD = 0x7FF << 52


class _Rows(NamedTuple):
    values: Pointer[u8]  # [count, dim] of float32, or float64 if `are_wide`
    out: Pointer[u8]  # [count, stride]
    count: i64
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


_tile = nl.local_struct(_Tile, **dict.fromkeys(_Tile._fields, _TILE_ROWS))


@nl.device_function
def _value(rows: _Rows, at: i64) -> f64:
    return nl.cast(rows.values, f64)[at] if rows.are_wide else f64(nl.cast(rows.values, f32)[at])


@nl.device_function
def _vector_columns(rows: _Rows) -> i64:
    return 0 if rows.are_wide else rows.dim & -_LANES


@nl.device_function
def _range_of(rows: _Rows, row: i64) -> tuple[f64, f64]:
    """A row's least and greatest values. The second is NaN unless all are finite."""
    lows, highs = nl.splat(_Floats, np.inf), nl.splat(_Floats, -np.inf)
    zeros, source = nl.splat(_Floats, 0), nl.cast(rows.values, f32) + row * rows.dim
    for column in nl.span(0, _vector_columns(rows), _LANES):
        values = nl.load(_Floats, source + column)
        lows, highs = nl.at_most(lows, values), nl.at_least(highs, values)
        zeros = nl.fma(values, f32(0), zeros)
    low, high = f64(-nl.reduce_max(lows * f32(-1))), f64(nl.reduce_max(highs))
    zero = f64(nl.reduce_add(zeros))
    for column in nl.span(_vector_columns(rows), rows.dim, 1):
        value = _value(rows, row * rows.dim + column)
        low, high, zero = min(low, value), max(high, value), zero + value * 0
    return low, high + zero


@nl.device_function
def _power_below(value: f64) -> f64:
    """The greatest power of two that is no larger than the value's magnitude."""
    return np.int64(np.float64(value).view(np.int64) & _EXPONENT_FIELD).view(np.float64)


@nl.device_function
def _unit(value: f64, grain: f64) -> f64:
    return max(_power_below(value) * _HALF_EPSILON, grain)


@nl.device_function
def _halves_for(low: f64, high: f64, top: i64) -> tuple[f64, f64]:
    """A scale and bias with which codes 0 to `top` come within half a step of the whole range.

    They are the nearest halves where those reach both ends, and are otherwise rounded outward.
    """
    # On multiples of this, ``code * scale + bias`` is exact in float32, so decoding adds no error.
    grain = max(_power_below(f64(f32(2 * max(-low, high)))) * _FLOAT_EPSILON, _SMALLEST_HALF)
    bias = np.rint(low / _unit(low, grain)) * _unit(low, grain)
    step = (high - bias) / top
    scale = np.rint(step / _unit(step, grain)) * _unit(step, grain)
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
def _write_scale_and_bias(rows: _Rows, out: Pointer[u8], scale: f64, bias: f64) -> bool:
    """Give whether the type can hold them."""
    if rows.row_type == INT8_F32:
        trailer = nl.cast(out + rows.dim, f32)
        trailer[0], trailer[1] = scale, bias
        return abs(bias) <= _LARGEST_FLOAT and abs(bias + 255 * scale) <= _LARGEST_FLOAT
    # FBGEMM writes a scale of 1 for a narrow row that its bias holds alone.
    nl.cast(out, u16)[0] = nl.float_to_half(f32(1 if scale == 0 and rows.bits < 8 else scale))
    nl.cast(out, u16)[1] = nl.float_to_half(f32(bias))
    return abs(bias) <= _LARGEST_HALF and scale <= _LARGEST_HALF


@nl.device_function
def _write_exact_codes(
    rows: _Rows, row: i64, first: i64, end: i64, scale: f64, bias: f64, codes: Pointer[u8]
) -> None:
    """Column `first` starts a byte."""
    byte, top = 0, f64((1 << rows.bits) - 1)
    for column in nl.span(first, end, 1):
        steps = (_value(rows, row * rows.dim + column) - bias) / scale if scale else 0.0
        shift = column * rows.bits & 7
        byte = (byte if shift else 0) | i64(min(max(np.rint(steps), 0.0), top)) << shift
        codes[column * rows.bits >> 3] = byte


@nl.device_function
def _write_codes(rows: _Rows, row: i64, scale: f64, bias: f64, codes: Pointer[u8]) -> None:
    source = nl.cast(rows.values, f32) + row * rows.dim
    inverse = f32(1) / f32(scale) if scale else f32(0)
    for column in nl.span(0, _vector_columns(rows), _LANES):
        nl.prefetch(source + (2 * _TILE_ROWS * rows.dim + column))
        steps = (nl.load(_Floats, source + column) - f32(bias)) * inverse
        biased = steps + f32(nl.ROUNDING_BIAS)
        errors = steps - (biased - f32(nl.ROUNDING_BIAS))
        nearest = nl.resize(u8, nl.bitcast(_Codes, biased))
        if nl.lanes_to_bits(errors * errors <= f32(_SURELY_NEAREST)) != _ALL_LANES:
            _write_exact_codes(rows, row, column, column + _LANES, scale, bias, codes)
        elif rows.bits == 8:
            nl.store(codes + column, nearest)
        elif rows.bits == 4:
            pairs = nl.bitcast(_Pairs, nearest)
            nl.store(codes + (column >> 1), nl.resize(u8, pairs | pairs >> 4))
        else:
            quads = nl.bitcast(_Quads, nearest)
            quads = quads | quads >> 6
            nl.store(codes + (column >> 2), nl.resize(u8, quads | quads >> 12))
    _write_exact_codes(rows, row, _vector_columns(rows), rows.dim, scale, bias, codes)


@jit.CpuKernel
def quantize_rows(task: i64, rows: _Rows, task_rows: i64, size: i64, failed: Pointer[i64]) -> None:
    """out[row] = a scale and bias that span values[row], each value's code, and zeros after `size`.

    failed: [1], lowered to the first row that the type cannot hold. A task owns `task_rows` rows.
    """
    tile, end, top = _tile(), min((task + 1) * task_rows, rows.count), (1 << rows.bits) - 1
    for first in range(task * task_rows, end, _TILE_ROWS):
        count = min(end - first, _TILE_ROWS)
        for i in nl.span(0, count, 1):
            tile.lows[i], tile.highs[i] = _range_of(rows, first + i)
        for i in nl.span(0, count, 1):
            if rows.row_type == INT8_F32:
                tile.scales[i], tile.biases[i] = _floats_for(tile.lows[i], tile.highs[i], top)
            else:
                tile.scales[i], tile.biases[i] = _halves_for(tile.lows[i], tile.highs[i], top)
        for i in nl.span(0, count, 1):
            out, scale, bias = rows.out + (first + i) * rows.stride, tile.scales[i], tile.biases[i]
            if not _write_scale_and_bias(rows, out, scale, bias):
                nl.atomic_unsigned_min(failed, first + i)
                return
            codes = out + (0 if rows.row_type == INT8_F32 else HEADER_BYTES)
            _write_codes(rows, first + i, scale, bias, codes)
            for at in range(size, rows.stride):
                out[at] = 0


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
