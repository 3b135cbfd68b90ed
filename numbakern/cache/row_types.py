"""FBGEMM's embedding rows: their sizes, and NumPy code to write and read them.

An integer row is a half-precision scale and bias, then unsigned codes, lowest bits first. It stands
for ``code * scale + bias``. A float row is its values.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from numbakern.runtime.checks import check_choice

#: Bits in a value. This number also tells the kernels a row's type.
BITS = {"fp32": 32, "fp16": 16, "int8": 8, "int4": 4, "int2": 2}
HEADER_BYTES = 4
#: Rows in the cache, and all rows that a GPU reads, are padded to a multiple of this.
ROW_ALIGNMENT = 16
_FLOATS: dict[int, np.dtype] = {32: np.dtype("<f4"), 16: np.dtype("<f2")}
#: The type of the scale and bias that follow the codes in a row that torch has prepacked.
TORCH_TRAILERS = {"int8": _FLOATS[32], "int4": _FLOATS[16], "int2": _FLOATS[16]}


def check_row_type(row_type: Any) -> str:
    return check_choice(
        "row_type", row_type.lower() if isinstance(row_type, str) else row_type, BITS
    )


def row_bytes(row_type: str, dim: int, alignment: int = 1) -> int:
    bits = BITS[row_type]
    size = -(-dim * bits // 8) + (0 if bits in _FLOATS else HEADER_BYTES)
    return -(-size // alignment) * alignment


def encode(values: np.ndarray, row_type: str) -> tuple[np.ndarray, np.ndarray]:
    """Unpadded rows for float32 `values`, and which rows the type cannot hold."""
    bits = BITS[row_type]
    with np.errstate(all="ignore"):
        if bits in _FLOATS:
            stored = values.astype(_FLOATS[bits], order="C")
            return stored.view(np.uint8), (np.isfinite(values) & ~np.isfinite(stored)).any(axis=1)
        scale, bias, codes = _round_to_codes(values, bits)
        return _with_header(np.hstack([scale, bias]), _pack(codes, bits))


def from_torch(packed: np.ndarray, trailer: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """`encode`, for prepacked rows."""
    codes, scale_and_bias = np.hsplit(packed, [packed.shape[1] - 2 * trailer.itemsize])
    with np.errstate(all="ignore"):
        return _with_header(scale_and_bias.copy().view(trailer), codes)


def _with_header(scale_and_bias: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    header = scale_and_bias.astype("<f2", order="C")
    return np.hstack([header.view(np.uint8), codes]), ~np.isfinite(header).all(axis=1)


def _round_to_codes(values: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """FBGEMM's arithmetic, step for step, so that the bytes are the same."""
    top = np.float32(2**bits - 1)
    low, high = values.min(axis=1, keepdims=True), values.max(axis=1, keepdims=True)
    if bits == 8:
        scale, inverse = (high - low) / top, top / (high - low + np.float32(1e-8))
    else:
        low = low.astype(np.float16).astype(np.float32)
        scale = ((high - low) / top).astype(np.float16).astype(np.float32)
        scale[scale == 0] = 1
        inverse = 1 / scale
    return scale, low, np.rint((values - low) * inverse).clip(0, top).astype(np.uint8)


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
