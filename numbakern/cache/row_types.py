"""Embedding rows: their sizes, and NumPy code to read them.

An integer row has unsigned codes, lowest bits first, which stand for ``code * scale + bias``. In
FBGEMM's types a half-precision scale and bias come before them. In "int8_f32", which is torch's, a
float32 scale and bias follow them. A float row is its values.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.host.checks import check_choice

#: Bits in a value.
BITS = {"fp32": 32, "fp16": 16, "fp8": 8, "int8": 8, "int4": 4, "int2": 2, "int8_f32": 8}
#: Kernels know a type by its place in `NAMES`.
NAMES = tuple(BITS)
FP32, FP16, FP8, INT8, INT4, INT2, INT8_F32 = range(len(NAMES))
HEADER_BYTES, TRAILER_BYTES = 4, 8
#: The bytes of an integer row's scale and bias.
SCALE_AND_BIAS_BYTES = dict.fromkeys(("int8", "int4", "int2"), HEADER_BYTES) | {
    "int8_f32": TRAILER_BYTES
}
#: Rows in the cache, and all rows that a GPU reads, are padded to a multiple of this.
ROW_ALIGNMENT = 16
LARGEST_ROW_ALIGNMENT = 4096
IEEE_DTYPES: dict[str, np.dtype] = {"fp32": np.dtype("<f4"), "fp16": np.dtype("<f2")}
#: An "fp8" value has four bits of exponent, biased by 7, and no NaN or infinity. Extended by its
#: sign, shifted and masked, it is a half that is `FP8_SCALE` times too small.
FP8_SHIFT, FP8_MASK, FP8_SCALE = 7, 0xBF80, 256


def check_row_type(row_type: Any) -> str:
    return check_choice(
        "row_type", row_type.lower() if isinstance(row_type, str) else row_type, BITS
    )


def row_bytes(row_type: str, dim: int, alignment: int = 1) -> int:
    size = nl.ceil_div(dim * BITS[row_type], 8) + SCALE_AND_BIAS_BYTES.get(row_type, 0)
    return nl.ceil_div(size, alignment) * alignment


def decode(data: np.ndarray, row_type: str, dim: int) -> np.ndarray:
    """The float32 values of rows that may be padded."""
    bits, data = BITS[row_type], data[:, : row_bytes(row_type, dim)]
    if row_type in IEEE_DTYPES:
        return data.copy().view(IEEE_DTYPES[row_type]).astype(np.float32)
    if row_type == "fp8":
        halves = data.view(np.int8).astype(np.uint16) << FP8_SHIFT & FP8_MASK
        return halves.view(np.float16) * np.float32(FP8_SCALE)
    with np.errstate(invalid="ignore", over="ignore"):
        if row_type == "int8_f32":  # torch rounds only once
            trailer = data[:, dim:].copy().view("<f4").astype(np.float64)
            return (data[:, :dim] * trailer[:, :1] + trailer[:, 1:]).astype(np.float32)
        header = data[:, :HEADER_BYTES].copy().view("<f2").astype(np.float32)
        codes = data[:, HEADER_BYTES:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1
        return codes.reshape(len(data), -1)[:, :dim] * header[:, :1] + header[:, 1:]
