"""Calls that run on a GPU, whichever library's arrays they take."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from cuda.bindings import driver as cu

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.arrays import address_of, is_cupy, is_on_gpu, is_torch, wrong_device
from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.context import Context
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.host.cuda import copying, driver, foreign, launching, pinning, scratch
from numbakern.runtime.host.cuda.driver import Gpu, check_status, checked
from numbakern.runtime.host.cuda.fence import Fence, Readers
from numbakern.runtime.host.launch_list import LaunchList
from numbakern.runtime.host.tracing import Trace, fixed, pure

driver.gpu_count()  # without a working driver, fail now and with advice
_in_c_order = pure(functools.partial(np.require, requirements="C"))


@functools.lru_cache(maxsize=1024)
def _largest_cluster(gpu: Gpu, kernel: jit.CudaKernel, stream: int, stream_id: int) -> int:
    """`stream_id` tells apart streams that have had the same handle."""
    return gpu.largest_cluster(kernel, stream)


def _upload(target: int, source: np.ndarray, stream: int) -> None:
    if source.size:
        checked(cu.cuMemcpyHtoDAsync(target, address_of(source), source.nbytes, stream))
        if pinning.is_pinned(address_of(source)):  # only pageable memory is read before it returns
            _wait(stream)


def _download(source: int, shape: tuple[int, ...], dtype: np.dtype, stream: int) -> np.ndarray:
    target = np.empty(shape, dtype)
    if target.size:
        checked(cu.cuMemcpyDtoHAsync(address_of(target), source, target.nbytes, stream))
        _wait(stream)
    return target


def _wait(stream: int) -> None:
    checked(cu.cuStreamSynchronize(stream))


def _checked_call(function: Callable[..., Any], *arguments: Any) -> None:
    checked(function(*arguments))


class CudaContext(Context):
    """Work goes on the array library's current stream, and memory comes from its allocator."""

    is_gpu = True

    def __init__(self, gpu: Gpu, trace: Trace | None) -> None:
        super().__init__(trace)
        self.gpu, self.device = gpu, gpu.device
        self._endings: list[Callable[[], Any]] = []
        #: Other libraries' arrays, which must last until the endings.
        self._adopted: list[Array] = []

    @abstractmethod
    def _current_stream(self) -> int: ...

    @abstractmethod
    def _is_native(self, value: Array) -> bool: ...

    def __enter__(self) -> Self:
        self.stream, table = self._current_stream(), self.gpu.driver
        #: Unlike a handle, it is never used again. It is 0 during capture.
        self.stream_id = self.read(launching.identify.loaded().from_python, table, self.stream)
        if self.stream_id <= 0:
            self.forgo_plan()
            check_status(-self.stream_id)
            self.is_capturing = True
        self._leave = launching.leave.loaded().from_python
        self._entered = self.allocate(launching.enter.loaded().from_python, table)
        if self._trace:
            leave = self._trace.call_text(self._leave, (table, self._entered), {})
            self._trace.open_block("try:", cleanup=leave)
        return self

    def __exit__(self, error: object, *details: object) -> None:
        try:
            super().__exit__(error, *details)
            while self._endings:
                self._endings.pop()()
        finally:
            if not self._trace:
                self._leave(self.gpu.driver, self._entered)

    def at_end(self, action: Callable[[], Any]) -> None:
        """Do something once all of this call's launches are queued."""
        self._endings.append(action)

    def launch(
        self,
        kernel: jit.CudaKernel,
        blocks: int,
        *arguments: Any,
        threads: int = 0,
        cluster: int = 1,
        shared_bytes: int = 0,
        may_overlap: bool = True,
    ) -> None:
        """Queue `blocks` blocks, which may be none, in clusters of `cluster`."""
        overlaps = may_overlap and self.gpu.is_hopper
        sizes = blocks, threads or kernel.threads, shared_bytes, cluster, overlaps
        self._add_launch((self.gpu.function(kernel), *sizes), kernel.fields, arguments)

    def launch_items(
        self, kernel: jit.GridStrideKernel, items: int, nanoseconds: float, *arguments: Any
    ) -> None:
        self.launch(kernel.cuda, self.gpu.blocks_for(items, kernel.cuda.threads), 0, *arguments)

    def launch_chunks(
        self, kernel: jit.GridStrideKernel, chunks: int, nanoseconds: float, *arguments: Any
    ) -> None:
        self.launch_items(kernel, chunks * nl.WARP, 0, *arguments)

    def flush(self) -> None:
        if self._launches:
            run, launches = launching.run.loaded().from_python, self._packed_launches()
            self.allocate(check_status, self.allocate(run, self.gpu.driver, self.stream, launches))
            self._launches = LaunchList()

    def largest_cluster(self, kernel: jit.CudaKernel) -> int:
        if self.is_capturing:
            return self.gpu.largest_cluster(kernel, self.stream)
        return fixed(self.read(_largest_cluster, self.gpu, kernel, self.stream, self.stream_id))

    def view(self, name: str, value: Array) -> Buffer:
        if not is_on_gpu(name, value):
            raise wrong_device(name, "cpu", self.device)
        if not self._is_native(value):
            self.forgo_plan()
            value = self._adopt(value)
        if is_torch(value):
            number, buffer = value.get_device(), self._view_tensor(name, value)
        else:
            number, buffer = value.data.device_id, foreign.cupy_buffer(value)
        if number != self.gpu.number and buffer.size:
            raise wrong_device(name, f"cuda:{number}", self.device)
        return buffer

    def _adopt(self, value: Array) -> Array:
        """Its own library may write, read or free it as soon as the call returns."""
        array, theirs = foreign.imported(value, self.gpu, self.stream)
        if self.is_capturing or theirs == self.stream:
            return array
        self._adopted.append(array)
        if theirs is None:
            self.at_end(self.wait)
        else:
            self._order(theirs, self.stream)
            self.at_end(lambda: self._order(self.stream, theirs))
        return array

    def _order(self, earlier: int, later: int) -> None:
        fence = Fence(self.gpu)
        fence.mark(earlier)
        fence.hold_back(later)

    def is_writable(self, value: Array, buffer: Buffer) -> bool:
        if is_cupy(value) or is_torch(value):
            return True
        return not getattr(value, "__cuda_array_interface__", {"data": (0, False)})["data"][1]

    def _scratch_of(self, size: int) -> int:
        if self.is_capturing or size > scratch.STREAM_BYTES:
            return super()._scratch_of(size)
        if address := self.read(scratch.find, self.gpu.number, self.stream_id):
            return address
        if not self.read(scratch.has_room):
            return super()._scratch_of(size)
        self.postpone_plan()
        return scratch.add(self.gpu.number, self.stream_id)

    def copy(self, target: Buffer, source: Buffer) -> None:
        if target.dtype == source.dtype and target.strides is source.strides is None:
            arguments = target.address, source.address, source.nbytes, self.stream
            self.call(_checked_call, cu.cuMemcpyDtoDAsync, *arguments)
        else:
            copying.copy(self, target, source)

    def fill_bytes(self, buffer: Buffer, byte: int) -> None:
        if buffer.size:
            arguments = buffer.address, byte, buffer.nbytes, self.stream
            self.call(_checked_call, cu.cuMemsetD8Async, *arguments)

    def upload(self, array: np.ndarray) -> Buffer:
        target = self.empty(tuple(array.shape), fixed(array.dtype))
        self.call(_upload, target.address, _in_c_order(array), self.stream)
        return target

    def download(self, buffer: Buffer) -> np.ndarray:
        source = buffer if buffer.strides is None else self.converted(buffer, buffer.dtype)
        return self.call(_download, source.address, source.shape, source.dtype, self.stream)

    def wait(self) -> None:
        """Block until the stream has done all its work."""
        self.call(_wait, self.stream)

    def fence(self, *held: Any) -> Fence:
        return Fence(self.gpu, *held)

    def readers(self, memory: Any) -> Readers:
        return Readers(self, memory)

    def mark(self, fence: Fence) -> None:
        """This and `follow` do nothing during capture: a replay is for the caller to order."""
        self.flush()
        if not self.is_capturing:
            self.call(fence.mark, self.stream, self.stream_id)

    def follow(self, fence: Fence) -> None:
        if not self.is_capturing:
            self.call(fence.hold_back, self.stream, self.stream_id)

    def on_host(self) -> CpuContext:
        """For viewing an argument of this call that is in host memory."""
        return CpuContext(self._trace)

    def pinned_address(self, buffer: Buffer) -> int:
        """Where kernels can read a host buffer, or 0 if it is strided or pageable."""
        if buffer.strides is not None:
            return 0
        return self.read(pinning.device_address, self.gpu, buffer.address, buffer.nbytes)
