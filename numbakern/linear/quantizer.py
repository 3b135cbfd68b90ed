"""From floats to ggml's bytes. This runs on the CPU, wherever the floats are."""

from typing import Any

import numpy as np

from numbakern.linear.format import GROUP, Format
from numbakern.linear.ggml_types import PLAIN, format_of
from numbakern.linear.matrix import QuantizedMatrix
from numbakern.linear.types_32 import Q8_0
from numbakern.runtime.checks import check_dtype, check_ndim
from numbakern.runtime.cpu.kernel import CpuKernel
from numbakern.runtime.cpu.place import HOST
from numbakern.runtime.dispatch import place_of
from numbakern.runtime.dtypes import FLOATS, UINT8, computed_as
from numbakern.runtime.language import (
    Pointer,
    cast,
    f32,
    float_to_half,
    i8,
    i32,
    i64,
    local_array,
    u8,
)
from numbakern.runtime.operands import Floats, floats, read_float
from numbakern.runtime.place import Array

_HALF_INFINITY = 0x7C00
_Q8_0_BYTES = Q8_0.block_bytes
_one_block = local_array(f32, GROUP)


@CpuKernel
def encode_q8_0(
    row: i64, values: Floats, blocks: i64, data: Pointer[u8], failed: Pointer[u8]
) -> None:
    """values: [rows, blocks * 32]. data: [rows, blocks * 34]. failed: [rows]. A task owns a row."""
    weights = _one_block()
    for block in range(row * blocks, (row + 1) * blocks):
        peak, has_nan = f32(0), False
        for i in range(GROUP):
            weights[i] = read_float(values, block * GROUP + i)
            peak, has_nan = max(peak, abs(weights[i])), has_nan | (weights[i] != weights[i])
        scale, target = peak / f32(127), data + block * _Q8_0_BYTES
        half = float_to_half(scale)
        if has_nan or half >= _HALF_INFINITY:
            failed[row] = 1
            return
        inverse = f32(1) / scale if scale > f32(1e-36) else f32(0)
        target[0], target[1] = half, half >> 8
        for i in range(GROUP):
            scaled = weights[i] * inverse
            whole = i32(scaled)  # ggml rounds halves away from zero
            cast(target, i8)[2 + i] = whole + i32(f32(2) * (scaled - f32(whole)))


def _encode(values: np.ndarray, format_: Format) -> tuple[np.ndarray, np.ndarray]:
    """ggml's bytes, and which rows the format cannot hold."""
    rows, columns = values.shape
    if format_ in PLAIN:
        plain = HOST.empty(values.shape, PLAIN[format_])
        HOST.copy(plain, values)
        return plain.view(UINT8), ~np.isfinite(plain).all(axis=1)
    blocks, failed = columns // format_.block_weights, np.zeros(rows, bool)
    data = np.empty((rows, blocks * format_.block_bytes), UINT8)
    encode_q8_0.launch(rows, 2 * values.size, floats(values), blocks, data, failed)
    return data, failed


def quantize(values: Array, qtype: Any) -> QuantizedMatrix:
    """Make a matrix, on the device of `values`, from floats ``[out, in]``.

    `qtype` is "q8_0", "f32", "f16" or "bf16". Weights that are not finite, or that the type
    cannot hold, raise `ValueError`.
    """
    format_ = format_of(qtype)
    if format_ not in (Q8_0, *PLAIN):
        raise ValueError(
            f"qtype is {format_.name!r}, which has no quantizer; expected q8_0, f32, f16 or bf16"
        )
    with place_of("values", values) as place:
        array = place.view("values", values)
        dtype = check_dtype("values", array.dtype, FLOATS)
        check_ndim("values", array, 2)
        if array.shape[1] % format_.block_weights:
            raise ValueError(
                f"values has rows of {array.shape[1]}; expected a multiple of "
                f"{format_.block_weights}, the weights in a {format_.name} block"
            )
        data, failed = _encode(HOST.dense(place.download(array), computed_as(dtype)), format_)
        if failed.any():
            raise ValueError(
                f"values has a NaN, an infinity or a weight too large for {format_.name} "
                f"in row {failed.argmax()}; expected finite weights"
            )
        return QuantizedMatrix(place.result(place.upload(data)), format_.name)
