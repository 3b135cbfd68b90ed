"""Inference kernels in Python and Numba: sampling, an embedding cache and quantized linear layers.

The arrays choose the device. Importing this compiles nothing and loads nothing of CUDA.
"""

# First, so that it sees the sources as they are when the rest is imported.
from numbakern.runtime.jit import disk_cache as _  # noqa: F401  # isort: skip

from numbakern import cache, distributed, sampling
from numbakern.cache import EmbeddingCache, EmbeddingTable
from numbakern.cache.files import load_tables, save_tables
from numbakern.gguf import load_gguf, load_importance, save_gguf
from numbakern.linear import (
    QuantizedExperts,
    QuantizedMatrix,
    dequantize,
    expert_linear,
    moe,
    quantize,
    quantized_linear,
)
from numbakern.runtime.host.cpu.threads import get_num_threads, set_num_threads
from numbakern.runtime.requirements import CudaUnavailableError
from numbakern.sampling import sample

__version__ = "0.1.0"

__all__ = [
    "CudaUnavailableError",
    "EmbeddingCache",
    "EmbeddingTable",
    "QuantizedExperts",
    "QuantizedMatrix",
    "__version__",
    "cache",
    "dequantize",
    "distributed",
    "expert_linear",
    "get_num_threads",
    "load_gguf",
    "load_importance",
    "load_tables",
    "moe",
    "quantize",
    "quantized_linear",
    "sample",
    "sampling",
    "save_gguf",
    "save_tables",
    "set_num_threads",
]
