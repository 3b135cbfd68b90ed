"""Valid random weights, and products in float64 of what the `gguf` package decodes."""

import gguf
import numpy as np

#: Where each quantized block has halves: the first one's byte, and how many.
HALVES = {
    "q8_0": (0, 1), "q5_1": (0, 2), "q5_0": (0, 1), "q4_1": (0, 2), "q4_0": (0, 1),
    "q6_k": (208, 1), "q5_k": (0, 2), "q4_k": (0, 2), "q3_k": (108, 1), "q2_k": (80, 2),
    "iq4_nl": (0, 1), "iq4_xs": (0, 1), "mxfp4": (0, 0),
    "iq3_s": (0, 1), "iq3_xxs": (0, 1), "iq2_xxs": (0, 1),
}  # fmt: skip
QUANTIZED = list(HALVES)
QTYPES = ["f32", "f16", "bf16", *QUANTIZED]


def ggml_type(qtype):
    return gguf.GGMLQuantizationType[qtype.upper()]


def block_weights(qtype):
    return gguf.GGML_QUANT_SIZES[ggml_type(qtype)][0]


def row_bytes(qtype, columns):
    weights, size = gguf.GGML_QUANT_SIZES[ggml_type(qtype)]
    return columns // weights * size


def random_weights(qtype, rows, columns, rng):
    """Random bytes with finite scales, which reach codes that a quantizer rarely emits."""
    if qtype not in HALVES:
        values = rng.standard_normal((rows, columns), np.float32)
        return gguf.quantize(values, ggml_type(qtype)).view(np.uint8)
    weights, size = gguf.GGML_QUANT_SIZES[ggml_type(qtype)]
    data = rng.integers(0, 256, (rows, columns // weights * size), np.uint8)
    set_scales(data, qtype, rng.uniform(-2e-3, 2e-3, (data.size // size, max(HALVES[qtype][1], 1))))
    return data


def set_scales(data, qtype, scales):
    """Overwrite every block's halves, or its power of two, with the nearest to `scales`."""
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[ggml_type(qtype)][1])
    start, count = HALVES[qtype]
    if count:
        halves = np.broadcast_to(scales, (len(blocks), count)).astype(np.float16, order="C")
        blocks[:, start : start + 2 * count] = halves.view(np.uint8)
    else:
        blocks[:, :1] = np.frexp(scales)[1] + 127


def decode(data, qtype):
    return gguf.dequantize(np.ascontiguousarray(data), ggml_type(qtype))


def round_activations(x):
    """Each 32 values as int8 times a float32 scale."""
    groups = np.asarray(x, np.float32).reshape(-1, 32)
    amax = np.abs(groups).max(axis=1, keepdims=True)
    codes = np.rint(groups * (np.float32(127) / np.where(amax > 0, amax, 1)))
    return (codes.astype(np.float64) * (amax / np.float32(127))).reshape(x.shape)


def uses_halves(device, tokens):
    """Whether a product that is not precise rounds to halves, and not to int8."""
    return device.name == "cuda" and tokens > 32


def product(x, data, qtype):
    return np.asarray(x, np.float64) @ decode(data, qtype).T.astype(np.float64)


def relative_error(found, expected):
    return np.linalg.norm(np.asarray(found, np.float64) - expected) / np.linalg.norm(expected)
