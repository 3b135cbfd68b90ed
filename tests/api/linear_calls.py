"""One valid call of each function of quantized weights."""

import numpy as np

import numbakern as nk
from tests.api.arguments import then
from tests.linear.reference import random_weights


def calls(device):
    rng = np.random.default_rng(0)
    data, values = random_weights("q4_k", 5, 256, rng), rng.standard_normal((3, 256), np.float32)
    w = nk.QuantizedMatrix(data, "q4_k").to(device)
    yield "quantized_linear", nk.quantized_linear, {"x": values, "w": w, "bias": values[0, :5]}
    stacked = random_weights("q8_0", 3 * 32, 32, rng).reshape(3, 32, -1)
    stack, bias = nk.QuantizedExperts(stacked, "q8_0").to(device), values[:, 32:64]
    chosen = {"x": values[:, :32], "ids": np.int64([[2, 0], [-1, 2], [2, 2]])}
    yield "expert_linear", nk.expert_linear, chosen | {"stack": stack, "bias": bias}
    layer = dict.fromkeys(("gate", "up", "down"), stack) | {"weights": values[:, :2]}
    yield "moe", nk.moe, chosen | layer | dict.fromkeys(("gate_bias", "up_bias", "down_bias"), bias)
    yield (
        "QuantizedExperts",
        then(nk.QuantizedExperts, nk.dequantize),
        {"data": stacked, "qtype": "q8_0"},
    )
    yield "dequantize", nk.dequantize, {"w": w, "rows": np.int64([4, 0])}
    yield "quantize", then(nk.quantize, nk.dequantize), {"values": values, "qtype": "q4_k"}
    yield (
        "QuantizedMatrix",
        then(nk.QuantizedMatrix, nk.dequantize),
        {"data": data, "qtype": "q4_k"},
    )
