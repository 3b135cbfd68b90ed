"""Calls that run on the CPU."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import BFLOAT16, UINT8
from numbakern.runtime.host.arrays import (
    address_of,
    as_numpy,
    is_on_gpu,
    is_torch,
    numpy_at,
    numpy_buffer,
)
from numbakern.runtime.host.buffer import ALIGNMENT, Array, Buffer
from numbakern.runtime.host.context import Context
from numbakern.runtime.host.cpu import threads
from numbakern.runtime.host.launch_list import LaunchList
from numbakern.runtime.host.tracing import Trace, fixed, pure

_whole = pure(int)


def aligned_array(count: int) -> np.ndarray:
    """Uninitialized bytes at a multiple of `ALIGNMENT`."""
    padded = np.empty(count + ALIGNMENT, UINT8)
    start = -address_of(padded) % ALIGNMENT
    return padded[start : start + count]


def _layout(buffer: Buffer) -> tuple[Any, ...]:
    return buffer.address, buffer.shape, buffer.dtype, buffer.strides, buffer.array


def _copy(target: tuple[Any, ...], source: tuple[Any, ...]) -> None:
    with np.errstate(over="ignore", invalid="ignore"):  # values never raise, as on a GPU
        np.copyto(numpy_at(*target), numpy_at(*source), casting="unsafe")


def _bfloat16_tensor(array: np.ndarray) -> Any:
    torch = sys.modules["torch"]
    return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)


class CpuContext(Context):
    """Results are NumPy arrays, or tensors `for_torch`."""

    device, is_gpu = "cpu", False

    def __init__(self, trace: Trace | None = None, for_torch: bool = False) -> None:
        super().__init__(trace)
        self._for_torch = for_torch

    @property
    def threads(self) -> int:
        return fixed(self.read(threads.get_num_threads))

    def launch(
        self, kernel: jit.CpuKernel, tasks: int, nanoseconds: float, *arguments: Any
    ) -> None:
        """Run `tasks` tasks, which would take one thread about `nanoseconds` in all."""
        self._launch(kernel, tasks, nanoseconds, 0, arguments)

    def launch_counted(
        self, kernel: jit.CpuKernel, count: int, nanoseconds: int, *arguments: Any
    ) -> None:
        """`launch_items`, for as many as an earlier launch left in the int32 at address `count`."""
        self._launch(kernel, 0, nanoseconds, count, arguments)

    def launch_items(
        self, kernel: jit.GridStrideKernel, items: int, nanoseconds: float, *arguments: Any
    ) -> None:
        self.launch(kernel.cpu, nl.ceil_div(items, nl.TASK_ITEMS), items * nanoseconds, *arguments)

    def launch_chunks(
        self, kernel: jit.GridStrideKernel, chunks: int, nanoseconds: float, *arguments: Any
    ) -> None:
        self.launch(kernel.cpu, chunks, chunks * nanoseconds, *arguments)

    def _launch(
        self, kernel: jit.CpuKernel, tasks: int, nanoseconds: float, count: int, arguments: Any
    ) -> None:
        entry, address = kernel.addresses()
        whole = nanoseconds if isinstance(nanoseconds, int) else _whole(nanoseconds)
        self._add_launch((entry, tasks, whole, count, address), kernel.fields[1:], arguments)

    def flush(self) -> None:
        if self._launches:
            self.allocate(threads.runner(), threads.POOL, self._packed_launches())
            self._launches = LaunchList()

    def view(self, name: str, value: Array) -> Buffer:
        if is_torch(value) and not is_on_gpu(name, value):
            return self._view_tensor(name, value)
        if not isinstance(value, np.ndarray):
            self.forgo_plan()
        return numpy_buffer(as_numpy(name, value))

    def is_writable(self, value: Array, buffer: Buffer) -> bool:
        return is_torch(value) or bool(buffer.array.flags.writeable)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        array = self.allocate(np.empty, shape, dtype)
        return Buffer.new(self.allocate(address_of, array), shape, dtype, array)

    def aligned_bytes(self, count: int) -> Buffer:
        return numpy_buffer(aligned_array(count))

    def copy(self, target: Buffer, source: Buffer) -> None:
        if target.dtype == source.dtype and target.strides is source.strides is None:
            self.call(ctypes.memmove, target.address, source.address, source.nbytes)
        else:
            self.call(_copy, _layout(target), _layout(source))

    def fill_bytes(self, buffer: Buffer, byte: int) -> None:
        self.call(ctypes.memset, buffer.address, byte, buffer.nbytes)

    def upload(self, array: np.ndarray) -> Buffer:
        return numpy_buffer(array)

    def download(self, buffer: Buffer) -> np.ndarray:
        self.flush()
        if isinstance(buffer.array, np.ndarray) and buffer.array.shape == buffer.shape:
            return buffer.array
        return self.call(numpy_at, *_layout(buffer))

    def _as_result(self, buffer: Buffer) -> Array:
        """This is quicker than `torch.empty`."""
        if not self._for_torch:
            return buffer.array
        is_bfloat16, torch = buffer.dtype == BFLOAT16, sys.modules["torch"]
        return self.allocate(_bfloat16_tensor if is_bfloat16 else torch.from_numpy, buffer.array)
