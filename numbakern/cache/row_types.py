"""FBGEMM's embedding rows: their sizes, and NumPy code to write and read them.

An integer row is a half-precision scale and bias, then unsigned codes, lowest bits first. It stands
for ``code * scale + bias``. A float row is its values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.host.checks import check_choice

#: Bits in a value. This number also tells the kernels a row's type.
BITS = {"fp32": 32, "fp16": 16, "int8": 8, "int4": 4, "int2": 2}
HEADER_BYTES = 4
#: Rows in the cache, and all rows that a GPU reads, are padded to a multiple of this.
ROW_ALIGNMENT = 16
LARGEST_ROW_ALIGNMENT = 4096
_FLOATS: dict[int, np.dtype] = {32: np.dtype("<f4"), 16: np.dtype("<f2")}
#: The type of the scale and bias that follow the codes in a row that torch has prepacked.
TORCH_TRAILERS = {"int8": _FLOATS[32], "int4": _FLOATS[16], "int2": _FLOATS[16]}
_HALF_DIGITS, _SMALLEST_HALF = 11, 2.0**-24


def check_row_type(row_type: Any) -> str:
    return check_choice(
        "row_type", row_type.lower() if isinstance(row_type, str) else row_type, BITS
    )


def row_bytes(row_type: str, dim: int, alignment: int = 1) -> int:
    bits = BITS[row_type]
    size = nl.ceil_div(dim * bits, 8) + (0 if bits in _FLOATS else HEADER_BYTES)
    return nl.ceil_div(size, alignment) * alignment


def encode(values: np.ndarray, row_type: str) -> tuple[np.ndarray, np.ndarray]:
    """Unpadded rows for floats of any dtype, and which rows the type cannot hold."""
    bits = BITS[row_type]
    with np.errstate(all="ignore"):
        if bits in _FLOATS:
            stored = values.astype(_FLOATS[bits], order="C")
            return stored.view(np.uint8), (np.isfinite(values) & ~np.isfinite(stored)).any(axis=1)
        # In float32, subtracting the bias could round a value across the middle of a step.
        steps, top = values.astype(np.float64, order="C"), 2**bits - 1
        low, high = steps.min(axis=1, keepdims=True), steps.max(axis=1, keepdims=True)
        scale, bias = _scale_and_bias(low, high, top)
        steps -= bias
        steps /= np.where(scale == 0, 1, scale)
        codes = np.rint(steps, out=steps).clip(0, top, out=steps).astype(np.uint8)
        if bits < 8:  # as FBGEMM writes a row that its bias holds alone
            scale[scale == 0] = 1
        return _with_header(np.hstack([scale, bias]), _pack(codes, bits))


def from_torch(packed: np.ndarray, row_type: str) -> tuple[np.ndarray, np.ndarray]:
    """`encode`, for prepacked rows."""
    trailer = TORCH_TRAILERS[row_type]
    codes, tail = np.hsplit(packed, [packed.shape[1] - 2 * trailer.itemsize])
    scale_and_bias = tail.copy().view(trailer)
    if trailer == _FLOATS[16]:
        return _with_header(scale_and_bias, codes)
    # These codes suit a float32 scale and bias, from which the nearest halves may be steps away.
    scale, bias = np.hsplit(scale_and_bias.astype(np.float64), 2)
    with np.errstate(all="ignore"):
        return encode((codes * scale + bias).astype(np.float32), row_type)


def _with_header(scale_and_bias: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    header = scale_and_bias.astype("<f2", order="C")
    return np.hstack([header.view(np.uint8), codes]), ~np.isfinite(header).all(axis=1)


def _scale_and_bias(low: np.ndarray, high: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    """Halves with which codes 0 to `top` come within half a step of all from `low` to `high`.

    They are the nearest halves where those reach both ends, and are otherwise rounded outward.
    """
    # On multiples of this, ``code * scale + bias`` is exact in float32, so decoding adds no error.
    grain = np.maximum(np.spacing(np.float32(2 * np.maximum(-low, high))), _SMALLEST_HALF)

    def to_half(value: np.ndarray, rounding: Callable[..., np.ndarray]) -> np.ndarray:
        unit = np.maximum(np.ldexp(1.0, np.frexp(value)[1] - _HALF_DIGITS), grain)
        return rounding(value / unit) * unit

    bias = to_half(low, np.rint)
    scale = to_half((high - bias) / top, np.rint)
    reaches = (bias - scale / 2 <= low) & (high <= bias + (top + 0.5) * scale)
    bias = np.where(reaches, bias, to_half(low, np.floor))
    return np.where(reaches, scale, to_half((high - bias) / top, np.ceil)), bias


def _pack(codes: np.ndarray, bits: int) -> np.ndarray:
    per_byte = 8 // bits
    packed = codes[:, ::per_byte].copy()
    for position in range(1, per_byte):
        some = codes[:, position::per_byte]
        packed[:, : some.shape[1]] |= some << bits * position
    return packed


def decode(data: np.ndarray, row_type: str, dim: int) -> np.ndarray:
    """The float32 values of rows that may be padded."""
    bits, size = BITS[row_type], row_bytes(row_type, dim)
    if bits in _FLOATS:
        return data[:, :size].copy().view(_FLOATS[bits]).astype(np.float32)
    header = data[:, :HEADER_BYTES].copy().view("<f2").astype(np.float32)
    packed = data[:, HEADER_BYTES:size, None]
    codes = packed >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1
    with np.errstate(invalid="ignore"):
        return codes.reshape(len(data), -1)[:, :dim] * header[:, :1] + header[:, 1:]
