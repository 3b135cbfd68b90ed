"""The benchmarks' weights and float64 products, and how the kernels round activations."""

import numpy as np

from bench.linear.reference import (
    QTYPES,
    QUANTIZED,
    block_weights,
    decode,
    ggml_type,
    product,
    random_weights,
    relative_error,
    row_bytes,
    set_scales,
)

__all__ = [
    "QTYPES",
    "QUANTIZED",
    "block_weights",
    "decode",
    "ggml_type",
    "product",
    "random_weights",
    "relative_error",
    "round_activations",
    "row_bytes",
    "set_scales",
    "uses_halves",
]


def round_activations(x):
    """Each 32 values as int8 times a float32 scale."""
    groups = np.asarray(x, np.float32).reshape(-1, 32)
    amax = np.abs(groups).max(axis=1, keepdims=True)
    codes = np.rint(groups * (np.float32(127) / np.where(amax > 0, amax, 1)))
    return (codes.astype(np.float64) * (amax / np.float32(127))).reshape(x.shape)


def uses_halves(device, tokens):
    """Whether a product that is not precise rounds to halves, and not to int8."""
    return device.name == "cuda" and tokens > 1
