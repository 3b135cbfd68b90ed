"""Valid random weights, and products in float64 of what they decode to, mostly by `gguf`."""

from __future__ import annotations

from typing import Any

import gguf
import ml_dtypes
import numpy as np

#: Where each quantized block has halves: the first one's byte, and how many.
_HALVES = {
    "q8_0": (0, 1), "q5_1": (0, 2), "q5_0": (0, 1), "q4_1": (0, 2), "q4_0": (0, 1),
    "q6_k": (208, 1), "q5_k": (0, 2), "q4_k": (0, 2), "q3_k": (108, 1), "q2_k": (80, 2),
    "iq4_nl": (0, 1), "iq4_xs": (0, 1), "mxfp4": (0, 0), "nvfp4": (0, 0),
    "iq3_s": (0, 1), "iq3_xxs": (0, 1), "iq2_s": (0, 1), "iq2_xs": (0, 1), "iq2_xxs": (0, 1),
    "iq1_m": (0, 0), "iq1_s": (0, 1),
    "q2_0": (0, 1), "tq2_0": (64, 1), "tq1_0": (52, 1), "q1_0": (0, 1),
}  # fmt: skip
QUANTIZED = list(_HALVES)
QTYPES = ["f32", "f16", "bf16", "f8_e4m3", *QUANTIZED]
#: The id, weights and bytes of the types that the `gguf` package cannot decode.
_NEWEST = {"q1_0": (41, 128, 18), "q2_0": (42, 64, 18), "f8_e4m3": (43, 1, 1)}


def ggml_type(qtype: str) -> int:
    return _NEWEST[qtype][0] if qtype in _NEWEST else gguf.GGMLQuantizationType[qtype.upper()]


def _block_of(qtype: str) -> tuple[int, int]:
    return _NEWEST[qtype][1:] if qtype in _NEWEST else gguf.GGML_QUANT_SIZES[ggml_type(qtype)]


def block_weights(qtype: str) -> int:
    return _block_of(qtype)[0]


def row_bytes(qtype: str, columns: int) -> int:
    weights, size = _block_of(qtype)
    return columns // weights * size


def random_weights(qtype: str, rows: int, columns: int, rng: np.random.Generator) -> np.ndarray:
    """Random bytes with finite scales, which reach codes that a quantizer rarely emits."""
    if qtype not in _HALVES:
        values = rng.standard_normal((rows, columns), np.float32)
        if qtype == "f8_e4m3":
            return values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        return gguf.quantize(values, ggml_type(qtype)).view(np.uint8)
    data = rng.integers(0, 256, (rows, row_bytes(qtype, columns)), np.uint8)
    blocks = data.size // _block_of(qtype)[1]
    set_scales(data, qtype, rng.uniform(-2e-3, 2e-3, (blocks, max(_HALVES[qtype][1], 1))))
    return data


def set_scales(data: np.ndarray, qtype: str, scales: Any) -> None:
    """Overwrite every block's halves, or its power of two, with the nearest to `scales`.

    NVFP4 has neither, and any bytes make it finite.
    """
    blocks, (start, count) = data.reshape(-1, _block_of(qtype)[1]), _HALVES[qtype]
    halves = np.broadcast_to(scales, (len(blocks), count or 1)).astype(np.float16, order="C")
    if count:
        blocks[:, start : start + 2 * count] = halves.view(np.uint8)
    elif qtype == "mxfp4":
        blocks[:, :1] = np.frexp(scales)[1] + 127
    elif qtype == "iq1_m":  # in the top nibbles of its last four uint16
        nibbles = halves.view(np.uint16) >> np.uint16([0, 4, 8, 12]) & 0xF
        blocks[:, 49::2] = blocks[:, 49::2] & 0xF | nibbles << 4


def decode(data: np.ndarray, qtype: str) -> np.ndarray:
    data = np.ascontiguousarray(data)
    if qtype not in _NEWEST:
        return gguf.dequantize(data, ggml_type(qtype))
    if qtype == "f8_e4m3":
        return data.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    blocks = data.reshape(-1, _block_of(qtype)[1])
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    codes = 2 * bits if qtype == "q1_0" else bits[:, ::2] + 2 * bits[:, 1::2]
    return ((codes - 1) * blocks[:, :2].copy().view(np.float16)).reshape(*data.shape[:-1], -1)


def product(x: np.ndarray, data: np.ndarray, qtype: str) -> np.ndarray:
    return np.asarray(x, np.float64) @ decode(data, qtype).T.astype(np.float64)


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    return np.linalg.norm(np.asarray(found, np.float64) - expected) / np.linalg.norm(expected)
