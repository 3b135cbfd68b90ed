"""Linear layers over ggml's quantized weights: y[M, N] = x[M, K] @ W[N, K].T + bias[N].

In the code, M is `tokens`, N is `rows` and K is `columns`. The steps, in reading order:

| Folder | Step |
|---|---|
| `formats` | Describe each of ggml's types once, for all kernels on both devices |
| `repack` | Interleave W's rows into tiles, on first use; dequantize from those |
| `activations` | Quantize x, in each call |
| `gemv`, `gemm` | Multiply one token, or several |
| `experts` | Route tokens to the matrices of a stack, through those same products |
| `quantizer` | Make ggml's blocks from floats |
"""

from numbakern.linear.api import dequantize, quantized_linear
from numbakern.linear.experts.api import expert_linear, moe
from numbakern.linear.matrix import QuantizedExperts, QuantizedMatrix
from numbakern.linear.quantizer.api import quantize

__all__ = [
    "QuantizedExperts",
    "QuantizedMatrix",
    "dequantize",
    "expert_linear",
    "moe",
    "quantize",
    "quantized_linear",
]
