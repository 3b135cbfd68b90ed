"""Linear layers over ggml's quantized weights."""

from numbakern.linear.api import dequantize, quantized_linear
from numbakern.linear.gguf_file import load_gguf
from numbakern.linear.matrix import QuantizedMatrix
from numbakern.linear.quantizer import quantize

__all__ = ["QuantizedMatrix", "dequantize", "load_gguf", "quantize", "quantized_linear"]
