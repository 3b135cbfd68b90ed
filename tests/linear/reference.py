"""Valid random weights, and products in float64 of what the `gguf` package decodes."""

import gguf
import numpy as np

#: Where each quantized block has halves: the first one's byte, and how many.
_HALVES = {
    "q8_0": (0, 1), "q5_1": (0, 2), "q5_0": (0, 1), "q4_1": (0, 2), "q4_0": (0, 1),
    "q6_k": (208, 1), "q5_k": (0, 2), "q4_k": (0, 2), "q3_k": (108, 1), "q2_k": (80, 2),
}  # fmt: skip
QUANTIZED = list(_HALVES)
QTYPES = ["f32", "f16", "bf16", *QUANTIZED]


def ggml_type(qtype):
    return gguf.GGMLQuantizationType[qtype.upper()]


def block_weights(qtype):
    return gguf.GGML_QUANT_SIZES[ggml_type(qtype)][0]


def random_weights(qtype, rows, columns, rng):
    """Random bytes with finite scales, which reach codes that a quantizer rarely emits."""
    if qtype not in _HALVES:
        values = rng.standard_normal((rows, columns), np.float32)
        return gguf.quantize(values, ggml_type(qtype)).view(np.uint8)
    weights, size = gguf.GGML_QUANT_SIZES[ggml_type(qtype)]
    blocks = rng.integers(0, 256, (rows, columns // weights, size), np.uint8)
    start, count = _HALVES[qtype]
    halves = rng.uniform(-2e-3, 2e-3, (*blocks.shape[:2], count)).astype(np.float16)
    blocks[..., start : start + 2 * count] = halves.view(np.uint8)
    return blocks.reshape(rows, columns // weights * size)


def decode(data, qtype):
    return gguf.dequantize(np.ascontiguousarray(data), ggml_type(qtype))


def round_activations(x):
    """Each 32 values as int8 times a float32 scale."""
    groups = np.asarray(x, np.float32).reshape(-1, 32)
    peak = np.abs(groups).max(axis=1, keepdims=True)
    codes = np.rint(groups * (np.float32(127) / np.where(peak > 0, peak, 1)))
    return (codes.astype(np.float64) * (peak / np.float32(127))).reshape(x.shape)


def product(x, data, qtype):
    return np.asarray(x, np.float64) @ decode(data, qtype).T.astype(np.float64)


def relative_error(found, expected):
    return np.linalg.norm(np.asarray(found, np.float64) - expected) / np.linalg.norm(expected)
