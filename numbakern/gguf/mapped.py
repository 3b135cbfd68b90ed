"""Reading tensors from a mapped file."""

from __future__ import annotations

import contextlib
import math
import mmap
import weakref

import numpy as np

from numbakern.gguf.header import Tensor
from numbakern.linear import QuantizedMatrix, dequantize
from numbakern.linear.formats.ggml import DTYPES
from numbakern.runtime.dtypes import FLOAT32, UINT8


def _drop_pages(data: mmap.mmap, start: int, size: int) -> None:
    with contextlib.suppress(OSError):  # locked memory refuses
        data.madvise(mmap.MADV_DONTNEED, start & -mmap.PAGESIZE, size + start % mmap.PAGESIZE)


def lend(data: mmap.mmap, start: int, size: int) -> np.ndarray:
    """Bytes that leave this process's memory once their reader has let go of them."""
    lent = np.frombuffer(data, UINT8, size, start)
    if size and hasattr(mmap, "MADV_DONTNEED"):
        weakref.finalize(lent, _drop_pages, data, start, size).atexit = False
    return lent


def read_array(tensor: Tensor, data: mmap.mmap) -> np.ndarray:
    """A copy, which later changes to the file do not reach. Quantized values become float32."""
    if not all(tensor.shape):
        return np.empty(tensor.shape, DTYPES.get(tensor.ggml_id, FLOAT32))
    stored = lend(data, tensor.start, tensor.nbytes)
    if tensor.ggml_id in DTYPES:
        return stored.copy().view(DTYPES[tensor.ggml_id]).reshape(tensor.shape)
    rows = stored.reshape(math.prod(tensor.shape[:-1]), -1)
    return dequantize(QuantizedMatrix(rows, tensor.ggml_id)).reshape(tensor.shape)
