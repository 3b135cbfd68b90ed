"""Copies between buffers on a GPU that are strided, or of different dtypes."""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOAT64, KERNEL_FLOATS, UINT8
from numbakern.runtime.host.buffer import Buffer
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8, u16

_AXES, _THREADS = 6, 256
_ForEachAxis: Any = types.UniTuple(i64, _AXES)
#: After the codes of `nl.Floats`. Anything is copied as an integer to an array of its own dtype.
_FLOAT64_CODE, _INTEGER_CODE = 3, 4


class _Side(NamedTuple):
    data: Pointer[u8]
    code: i32
    itemsize: i32
    strides: _ForEachAxis


@nl.device_function
def _read_integer(source: Pointer[u8], itemsize: i32) -> i64:
    if itemsize >= 4:
        return nl.cast(source, i64)[0] if itemsize == 8 else i64(nl.cast(source, i32)[0])
    return i64(nl.cast(source, u16)[0]) if itemsize == 2 else i64(source[0])


@nl.device_function
def _write_integer(target: Pointer[u8], itemsize: i32, value: i64) -> None:
    if itemsize == 8:
        nl.cast(target, i64)[0] = value
    elif itemsize == 4:
        nl.cast(target, i32)[0] = value
    elif itemsize == 2:
        nl.cast(target, u16)[0] = value
    else:
        target[0] = value


@jit.cuda_kernel(_THREADS)
def copy_elements(target: _Side, source: _Side, lengths: _ForEachAxis, size: i64) -> None:
    """Axes are innermost first, and end with a length of 0. A thread owns an element at a time."""
    nl.wait_for_inputs()
    for element in range(nl.grid_thread(), size, nl.grid_size()):
        written, read, left = target.data, source.data, nl.u64(element)
        for axis in nl.unroll(_AXES):
            index, left = left, nl.u64(0)
            if lengths[axis]:
                left, index = divmod(index, nl.u64(lengths[axis]))
            written = written + i64(index) * target.strides[axis]
            read = read + i64(index) * source.strides[axis]
        if target.code == _INTEGER_CODE:
            _write_integer(written, target.itemsize, _read_integer(read, source.itemsize))
            continue
        if source.code == _INTEGER_CODE:
            value = f32(_read_integer(read, source.itemsize))
        elif source.code == _FLOAT64_CODE:
            value = f32(nl.cast(read, types.float64)[0])
        else:
            value = nl.read_float(nl.Floats(read, source.code), 0)
        if target.code == _FLOAT64_CODE:
            nl.cast(written, types.float64)[0] = value
        else:
            nl.write_float(nl.Floats(written, target.code), 0, value)


def _code(dtype: np.dtype, other: np.dtype) -> int:
    floats = (*KERNEL_FLOATS, FLOAT64)
    return floats.index(dtype) if dtype in floats and dtype != other else _INTEGER_CODE


def _is_aligned(buffer: Buffer) -> bool:
    steps = () if buffer.is_new else (buffer.address, *(buffer.strides or ()))
    return not any(step % buffer.itemsize for step in steps)


def _as_bytes(buffer: Buffer) -> Buffer:
    shape, strides = (*buffer.shape, buffer.itemsize), (*buffer.byte_strides(), 1)
    return Buffer(buffer.address, shape, UINT8, buffer.array, strides)


def copy(context: Any, target: Buffer, source: Buffer) -> None:
    if not _is_aligned(source):
        aligned = context.temporary(source.shape, source.dtype)
        _launch(context, _as_bytes(aligned), _as_bytes(source))
        source = aligned
    if _is_aligned(target):
        _launch(context, target, source)
    else:
        aligned = context.temporary(target.shape, target.dtype)
        _launch(context, aligned, source)
        _launch(context, _as_bytes(target), _as_bytes(aligned))


def _launch(context: Any, target: Buffer, source: Buffer) -> None:
    axes: list[list[Any]] = []
    layouts = zip(target.shape, target.byte_strides(), source.byte_strides(), strict=True)
    for length, *steps in reversed(list(layouts)):
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1:]]:
            axes[-1][0] = axes[-1][0] * length
        elif length != 1:
            axes.append([length, *steps])
    if len(axes) > _AXES:
        for row in range(target.shape[0]):
            one_row = [buffer.rows(row, 1) for buffer in (target, source)]
            _launch(context, *(_without_first_axis(buffer) for buffer in one_row))
        return
    if axes:
        axes[-1][0] = 0  # the outermost needs no division
    lengths, *strides = zip(*axes, *[(0, 0, 0)] * (_AXES - len(axes)), strict=True)
    sides = (
        _Side(buffer, _code(buffer.dtype, other.dtype), buffer.itemsize, steps)
        for buffer, other, steps in zip((target, source), (source, target), strides, strict=True)
    )
    blocks = context.gpu.blocks_for(target.size, _THREADS)
    context.launch(copy_elements, blocks, *sides, lengths, target.size)


def _without_first_axis(buffer: Buffer) -> Buffer:
    strides = buffer.byte_strides()[1:]
    return Buffer(buffer.address, buffer.shape[1:], buffer.dtype, buffer.array, strides)
