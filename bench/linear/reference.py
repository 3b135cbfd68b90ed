"""Valid random weights, and products in float64 of what the `gguf` package decodes."""

from __future__ import annotations

import gguf
import numpy as np

#: Where each quantized block has halves: the first one's byte, and how many.
_HALVES = {
    "q8_0": (0, 1), "q5_1": (0, 2), "q5_0": (0, 1), "q4_1": (0, 2), "q4_0": (0, 1),
    "q6_k": (208, 1), "q5_k": (0, 2), "q4_k": (0, 2), "q3_k": (108, 1), "q2_k": (80, 2),
    "iq4_nl": (0, 1), "iq4_xs": (0, 1), "mxfp4": (0, 0),
    "iq3_s": (0, 1), "iq3_xxs": (0, 1), "iq2_xxs": (0, 1),
}  # fmt: skip
QUANTIZED = list(_HALVES)
QTYPES = ["f32", "f16", "bf16", *QUANTIZED]


def ggml_type(qtype: str) -> gguf.GGMLQuantizationType:
    return gguf.GGMLQuantizationType[qtype.upper()]


def block_weights(qtype: str) -> int:
    return gguf.GGML_QUANT_SIZES[ggml_type(qtype)][0]


def row_bytes(qtype: str, columns: int) -> int:
    weights, size = gguf.GGML_QUANT_SIZES[ggml_type(qtype)]
    return columns // weights * size


def random_weights(qtype: str, rows: int, columns: int, rng: np.random.Generator) -> np.ndarray:
    """Random bytes, but for each block's small, finite scales."""
    if qtype not in _HALVES:
        values = rng.standard_normal((rows, columns), np.float32)
        return gguf.quantize(values, ggml_type(qtype)).view(np.uint8)
    data = rng.integers(0, 256, (rows, row_bytes(qtype, columns)), np.uint8)
    blocks = data.reshape(rows * columns // block_weights(qtype), -1)
    start, count = _HALVES[qtype]
    scales = rng.uniform(-2e-3, 2e-3, (len(blocks), max(count, 1)))
    if count:
        blocks[:, start : start + 2 * count] = scales.astype(np.float16).view(np.uint8)
    else:
        blocks[:, :1] = np.frexp(scales)[1] + 127  # MXFP4's scale is a biased power of two
    return data


def decode(data: np.ndarray, qtype: str) -> np.ndarray:
    return gguf.dequantize(np.ascontiguousarray(data), ggml_type(qtype))


def product(x: np.ndarray, data: np.ndarray, qtype: str) -> np.ndarray:
    return np.asarray(x, np.float64) @ decode(data, qtype).T.astype(np.float64)


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    return np.linalg.norm(np.asarray(found, np.float64) - expected) / np.linalg.norm(expected)
