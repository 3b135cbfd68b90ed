"""Valid random weights, and products in float64 of what the `gguf` package decodes."""

import gguf
import numpy as np

QTYPES = ["f32", "f16", "bf16", "q8_0", "q4_k"]
QUANTIZED = ["q8_0", "q4_k"]
#: How many halves open a block.
_HALVES = {"q8_0": 1, "q4_k": 2}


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
    halves = rng.uniform(-2e-3, 2e-3, (*blocks.shape[:2], _HALVES[qtype])).astype(np.float16)
    blocks[..., : 2 * _HALVES[qtype]] = halves.view(np.uint8)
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
