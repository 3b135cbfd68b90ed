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
    yield "dequantize", nk.dequantize, {"w": w, "rows": np.int64([4, 0])}
    yield "quantize", then(nk.quantize, nk.dequantize), {"values": values, "qtype": "q4_k"}
    yield (
        "QuantizedMatrix",
        then(nk.QuantizedMatrix, nk.dequantize),
        {"data": data, "qtype": "q4_k"},
    )
