"""Calls on CuPy's arrays, and on those of any GPU library but torch."""

from __future__ import annotations

import math

import cupy
import numpy as np

from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.cuda import graph_memory
from numbakern.runtime.host.cuda.context import CudaContext
from numbakern.runtime.host.cuda.driver import gpu_numbered
from numbakern.runtime.host.tracing import Trace, fixed


class CupyContext(CudaContext):
    def _current_stream(self) -> int:
        return self.read(cupy.cuda.get_current_stream, self.gpu.number).ptr

    def _is_native(self, value: Array) -> bool:
        return isinstance(value, cupy.ndarray)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        array = self.allocate(cupy.ndarray, shape, dtype)
        return Buffer.new(array.data.ptr, shape, dtype, array)

    def temporary(self, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        """CuPy's pool would hand it to someone else while a graph still uses it."""
        if not self.is_capturing:
            return self.empty(shape, dtype)
        capture = graph_memory.capture_of(self.stream, self.gpu.number)
        memory = capture.take(math.prod(shape) * dtype.itemsize or 1)
        self.at_end(lambda: capture.idle.append(memory))
        return Buffer.new(memory.ptr, shape, dtype, memory)


def context_on(number: int | None, trace: Trace | None) -> CupyContext:
    return CupyContext(
        gpu_numbered(cupy.cuda.runtime.getDevice() if number is None else number), trace
    )


def context_of(value: Array, trace: Trace | None) -> CupyContext:
    if isinstance(value, cupy.ndarray):
        return context_on(fixed(value.data.device_id), trace)
    if hasattr(value, "__dlpack_device__"):
        return context_on(fixed(value.__dlpack_device__()[1]), trace)
    pointer = fixed(value.__cuda_array_interface__["data"][0])
    number = cupy.cuda.runtime.pointerGetAttributes(pointer).device if pointer else None
    return context_on(number, trace)
