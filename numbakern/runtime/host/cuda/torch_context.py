"""Calls on torch's CUDA tensors."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np

from numbakern.runtime.host.arrays import is_torch
from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.cuda.context import CudaContext
from numbakern.runtime.host.cuda.driver import gpu_numbered
from numbakern.runtime.host.tracing import Trace, fixed

torch: Any = sys.modules["torch"]


@functools.cache
def _options(dtype: np.dtype, device: str) -> dict[str, Any]:
    return {"dtype": getattr(torch, dtype.name), "device": torch.device(device)}


class TorchContext(CudaContext):
    """torch gives each graph a private pool, so temporaries need nothing special."""

    def _current_stream(self) -> int:
        """As Triton and Inductor ask for it. `torch.cuda.current_stream` takes microseconds."""
        return self.read(torch._C._cuda_getCurrentRawStream, self.gpu.number)

    def _is_native(self, value: Array) -> bool:
        return is_torch(value)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        sizes = shape or [()]  # separate numbers are parsed faster than a tuple
        tensor = self.allocate(torch.empty, *sizes, **_options(dtype, self.device))
        return Buffer.new(tensor.data_ptr(), shape, dtype, tensor)


def context_on(number: int | None, trace: Trace | None) -> TorchContext:
    return TorchContext(
        gpu_numbered(torch.cuda.current_device() if number is None else number), trace
    )


def context_of(tensor: Any, trace: Trace | None) -> TorchContext:
    return context_on(fixed(tensor.get_device()), trace)
