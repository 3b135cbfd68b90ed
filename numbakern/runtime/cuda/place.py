"""Calls that run on a GPU."""

from __future__ import annotations

import contextlib
import sys
from types import SimpleNamespace
from typing import Any, Self

import cupy
import numpy as np
from cuda.bindings import driver as cu

from numbakern.runtime.array_kinds import dtype_of_tensor, is_on_gpu, is_torch, wrong_device
from numbakern.runtime.cuda import driver, graph_memory, pinning
from numbakern.runtime.cuda.driver import Fence, Gpu, checked
from numbakern.runtime.dtypes import UINT8
from numbakern.runtime.place import Array, Native, Place, piece_starts

driver.gpu_count()  # without a working driver, fail now and with advice


class CudaPlace(Place):
    """Work goes on `stream`, and results are CuPy arrays. Only `download` waits for the GPU."""

    is_gpu = True

    def __init__(self, gpu: Gpu, stream: int) -> None:
        self.gpu, self.stream, self.device = gpu, stream, gpu.device
        #: Functions and their arguments. `ExitStack` would add microseconds to a call.
        self._leaving: list[tuple[Any, tuple[Any, ...]]] = []

    def __enter__(self) -> Self:
        if int(cu.cuCtxGetCurrent()[1]) != self.gpu.context_address:
            checked(cu.cuCtxPushCurrent(self.gpu.context))
            self._leaving.append((cu.cuCtxPopCurrent, ()))
        return self

    def __exit__(self, *error: object) -> None:
        while self._leaving:
            function, arguments = self._leaving.pop()
            function(*arguments)

    def view(self, name: str, value: Array) -> Native:
        if type(value) is not cupy.ndarray:
            if not is_on_gpu(name, value):
                raise wrong_device(name, "cpu", self.device)
            value = self._view_foreign(name, value)
        if value.data.device_id != self.gpu.number and value.size:
            raise wrong_device(name, f"cuda:{value.data.device_id}", self.device)
        return value

    def _view_foreign(self, name: str, value: Array) -> Native:
        if is_torch(value):
            if value.device.index != self.gpu.number:
                raise wrong_device(name, str(value.device), self.device)
            return _view_tensor(value.resolve_neg(), dtype_of_tensor(name, value))
        if hasattr(value, "__dlpack__"):
            with self._as_cupy_stream():
                return cupy.from_dlpack(value)
        interface = dict(value.__cuda_array_interface__)
        if producer := interface.pop("stream", None):  # CuPy would make the host wait for it
            fence = Fence()
            fence.mark(producer)
            fence.hold_back(self.stream)
        return cupy.asarray(SimpleNamespace(__cuda_array_interface__=interface, owner=value))

    def _as_cupy_stream(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Native:
        return cupy.ndarray(shape, dtype)

    def aligned_bytes(self, count: int) -> Native:
        return self.empty((count,), UINT8)

    def _dense_copy(self, array: Native, dtype: np.dtype) -> Native:
        copy = super()._dense_copy(array, dtype)
        self._keep_for_replays(copy)
        return copy

    def _keep_for_replays(self, array: Native) -> None:
        """CuPy's pool would hand a temporary to someone else while a graph still uses it."""
        if self.is_capturing():
            graph_memory.capture_of(self.stream, self.gpu.number).kept.append(array)

    def scratch(self, *sizes: int) -> list[Any]:
        starts = piece_starts(sizes)
        total = starts.pop()
        if self.is_capturing():
            capture = graph_memory.capture_of(self.stream, self.gpu.number)
            memory = capture.take(total or 1)
            self._leaving.append((capture.idle.append, (memory,)))
            address = memory.ptr
        else:
            pointer = checked(cu.cuMemAllocFromPoolAsync(total or 1, self.gpu.pool, self.stream))
            self._leaving.append((cu.cuMemFreeAsync, (pointer, self.stream)))
            address = int(pointer)
        return [address + start for start in starts]

    def address(self, array: Native) -> int:
        return array.data.ptr

    def copy(self, target: Native, source: Native) -> None:
        self._keep_for_replays(source)
        if target.dtype == source.dtype and target.flags.c_contiguous and source.flags.c_contiguous:
            checked(
                cu.cuMemcpyDtoDAsync(target.data.ptr, source.data.ptr, source.nbytes, self.stream)
            )
        else:
            with self._as_cupy_stream():
                cupy.copyto(target, source, casting="unsafe")

    def fill_bytes(self, array: Native, byte: int) -> None:
        if array.size:
            checked(cu.cuMemsetD8Async(array.data.ptr, byte, array.nbytes, self.stream))

    def upload(self, array: np.ndarray) -> Native:
        source, target = np.ascontiguousarray(array), self.empty(array.shape, array.dtype)
        if source.size:
            start = source.ctypes.data
            checked(cu.cuMemcpyHtoDAsync(target.data.ptr, start, source.nbytes, self.stream))
            if driver.is_pinned(start):  # only pageable memory is read before the call returns
                self.wait()
        return target

    def download(self, array: Native) -> np.ndarray:
        source, target = self.dense(array, array.dtype), np.empty(array.shape, array.dtype)
        if source.size:
            start = target.ctypes.data
            checked(cu.cuMemcpyDtoHAsync(start, source.data.ptr, source.nbytes, self.stream))
            self.wait()
        return target

    def wait(self) -> None:
        """Block until the stream has done all its work."""
        checked(cu.cuStreamSynchronize(self.stream))

    def is_dense(self, array: Native) -> bool:
        # `flags` would build an object, in ten times as long.
        return array._c_contiguous and array.data.ptr % array.itemsize == 0

    def is_ready(self, value: Array) -> bool:
        if type(value) is not cupy.ndarray or not value._c_contiguous:
            return False
        memory = value.data
        return memory.device_id == self.gpu.number and memory.ptr % value.itemsize == 0

    def is_writable(self, value: Array, array: Native) -> bool:
        if value is array or is_torch(value):
            return True
        return not getattr(value, "__cuda_array_interface__", {"data": (0, False)})["data"][1]

    def overlap(self, a: Native, b: Native) -> bool:
        return a.data.ptr < b.data.ptr + b.nbytes and b.data.ptr < a.data.ptr + a.nbytes

    def is_capturing(self) -> bool:
        return driver.is_capturing(self.stream)

    def pinned_address(self, array: np.ndarray) -> int:
        """Where kernels can read a host array, or 0 if it is strided or pageable."""
        return pinning.device_address(array) if array.flags.c_contiguous else 0

    def fence(self) -> Fence:
        return Fence()


class TorchCudaPlace(CudaPlace):
    """Work goes on torch's current stream, memory comes from torch, and results are tensors."""

    def __init__(self, gpu: Gpu) -> None:
        self._torch = sys.modules["torch"]
        self._torch_stream = self._torch.cuda.current_stream(gpu.number)
        self._tensors: dict[int, Any] = {}
        super().__init__(gpu, self._torch_stream.cuda_stream)

    def _as_cupy_stream(self) -> contextlib.AbstractContextManager[Any]:
        if self.stream == 0:
            return cupy.cuda.Stream.null
        return cupy.cuda.Stream.from_external(self._torch_stream)

    def _keep_for_replays(self, array: Native) -> None:
        """torch gives each graph a private pool."""

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Native:
        tensor = self._torch.empty(
            shape, dtype=getattr(self._torch, dtype.name), device=self.device
        )
        array = _view_tensor(tensor, dtype)
        self._tensors[id(array)] = tensor
        return array

    def result(self, array: Native) -> Array:
        return self._tensors[id(array)]


def _view_tensor(tensor: Any, dtype: np.dtype) -> Native:
    """By address, since DLPack refuses tensors that need gradients or sit on another GPU."""
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    size = tensor.untyped_storage().nbytes() - tensor.storage_offset() * dtype.itemsize
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), max(size, 0), tensor, tensor.device.index)
    return cupy.ndarray(tuple(tensor.shape), dtype, cupy.cuda.MemoryPointer(memory, 0), strides)


def place_on(number: int | None, for_torch: bool = False) -> CudaPlace:
    """A GPU, by default the current one, with CuPy's or torch's current stream there."""
    gpu = driver.gpu_numbered(cupy.cuda.runtime.getDevice() if number is None else number)
    if for_torch:
        return TorchCudaPlace(gpu)
    return CudaPlace(gpu, cupy.cuda.get_current_stream(gpu.number).ptr)


def place_of(value: Array) -> CudaPlace:
    if isinstance(value, cupy.ndarray):
        return place_on(value.data.device_id)
    if is_torch(value):
        return place_on(value.device.index, for_torch=True)
    if hasattr(value, "__dlpack_device__"):
        return place_on(value.__dlpack_device__()[1])
    pointer = value.__cuda_array_interface__["data"][0]
    return place_on(cupy.cuda.runtime.pointerGetAttributes(pointer).device if pointer else None)
