"""The execution context of one call: how it reads, makes and returns arrays, and launches kernels.

Launches are collected, and go to compiled code together. Everything with an effect passes through
`call` or `allocate`, so that the same code can be traced into a plan.
"""

from __future__ import annotations

import contextlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from numbakern.runtime import jit
from numbakern.runtime.dtypes import FLOAT32, INT64, INTEGERS, UINT8, UINT64
from numbakern.runtime.host import autograd
from numbakern.runtime.host.arrays import is_torch, tensor_buffer
from numbakern.runtime.host.buffer import ALIGNMENT, Array, Buffer
from numbakern.runtime.host.checks import check_dtype, check_size, is_list
from numbakern.runtime.host.launch_list import LaunchList
from numbakern.runtime.host.lists import array_from_list
from numbakern.runtime.host.tracing import TooEarlyError, Trace, UntraceableError

#: In an array of indices or settings.
MOST_ENTRIES = 2**31 - 1


class Context(ABC):
    """A device, a stream on it, and the kind of array that the caller gets back.

    Use it in a ``with`` block around the whole call. If that raises, pending launches are dropped.
    """

    #: "cpu", or "cuda:" and the GPU's number.
    device: str
    is_gpu: bool
    #: Whether launches are being recorded into a CUDA graph instead of run.
    is_capturing = False

    def __init__(self, trace: Trace | None) -> None:
        self._trace, self._launches = trace, LaunchList()
        self._scratch: Buffer | None = None
        #: The arguments that autograd follows.
        self._differentiated: list[Any] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *details: object) -> None:
        if error is None:
            self.flush()

    # Effects, and state outside the arguments.

    def read(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that has no effects, but whose answer may differ from call to call."""
        return self._trace.read(function, *arguments) if self._trace else function(*arguments)

    def allocate(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Call a function whose effect needs no order among the launches."""
        if self._trace:
            return self._trace.effect(self._trace.call_text(function, arguments, keywords))
        return function(*arguments, **keywords)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function after the launches so far. A plan cannot branch on what it gives."""
        self.flush()
        return self.allocate(function, *arguments)

    def holding(self, lock: Any) -> contextlib.AbstractContextManager[Any]:
        """For ``with``, inside which the caller flushes. A plan holds the lock to its end."""
        if not self._trace:
            return lock  # whose methods are C, and so leave Ctrl-C no gap
        self._trace.open_block(f"with {self._trace.text(lock)}:")
        return contextlib.nullcontext()

    def forgo_plan(self) -> None:
        """Calls of this kind always run as ordinary Python."""
        if self._trace:
            raise UntraceableError

    def postpone_plan(self) -> None:
        """This call runs as ordinary Python, and a later one of its kind may get a plan."""
        if self._trace:
            raise TooEarlyError

    # Launches.

    @abstractmethod
    def flush(self) -> None:
        """Run the pending launches on the CPU, or queue them on a GPU."""

    @abstractmethod
    def launch_items(
        self, kernel: jit.GridStrideKernel, items: int, nanoseconds: float, *arguments: Any
    ) -> None:
        """Launch for up to `items`, which take one CPU thread about `nanoseconds` each."""

    @abstractmethod
    def launch_chunks(
        self, kernel: jit.GridStrideKernel, chunks: int, nanoseconds: float, *arguments: Any
    ) -> None: ...

    # Arguments.

    @abstractmethod
    def view(self, name: str, value: Array) -> Buffer:
        """See the argument `value` without a copy. It must be on this device."""

    def _view_tensor(self, name: str, tensor: Any) -> Buffer:
        buffer, is_enabled = tensor_buffer(name, tensor), sys.modules["torch"].is_grad_enabled
        if buffer.dtype not in INTEGERS and tensor.requires_grad and self.read(is_enabled):
            self.forgo_plan()
            self._differentiated.append(tensor)
        return buffer

    @abstractmethod
    def is_writable(self, value: Array, buffer: Buffer) -> bool:
        """Whether the caller's `value`, which `view` sees as `buffer`, may be written."""

    def dense(self, buffer: Buffer, dtype: np.dtype, alignment: int = 0) -> Buffer:
        """The buffer if kernels can read it as `dtype`, or else a copy that they can."""
        if buffer.dtype == dtype and buffer.is_dense(alignment):
            return buffer
        return self.converted(buffer, dtype)

    def converted(self, buffer: Buffer, dtype: np.dtype) -> Buffer:
        copy = self.temporary(buffer.shape, dtype)
        self.copy(copy, buffer)
        return copy

    def small(
        self, name: str, value: Array, dtypes: Sequence[np.dtype], most: int = MOST_ENTRIES
    ) -> Buffer:
        """Read an argument that may also be a Python list. Where floats are wanted, any
        numbers come out as float32. One with over `most` entries is refused before any copy.
        """
        wants_floats = FLOAT32 in dtypes
        if is_list(value):
            if self.is_capturing:
                raise ValueError(f"{name} is a list during graph capture; expected a GPU array")
            dtype = FLOAT32 if wants_floats else UINT64 if UINT64 in dtypes else INT64
            return self.upload(array_from_list(name, value, dtype, most))
        buffer = self.view(name, value)
        dtype = check_dtype(name, buffer.dtype, (*dtypes, *INTEGERS) if wants_floats else dtypes)
        check_size(name, buffer, most)
        return self.dense(buffer, FLOAT32 if wants_floats else dtype)

    # Memory.

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        """Uninitialized elements, for a result or for an object to keep."""

    def temporary(self, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        """`empty`, for this call alone."""
        return self.empty(shape, dtype)

    def aligned_bytes(self, count: int) -> Buffer:
        """`empty`, at a multiple of `ALIGNMENT`."""
        return self.empty((count,), UINT8)

    def scratch(self, *sizes: int) -> list[Any]:
        """The addresses of uninitialized pieces with these sizes in bytes, until the next call."""
        starts = [0]
        for size in sizes[:-1]:
            starts.append(starts[-1] + (size + (ALIGNMENT - 1) & -ALIGNMENT))
        address = self._scratch_of(starts[-1] + sizes[-1])
        return [address + start for start in starts]

    def _scratch_of(self, size: int) -> int:
        if self._scratch is not None and self._scratch.size < size:
            self.flush()
            self._scratch = None
        if self._scratch is None:
            self._scratch = self.temporary((size,), UINT8)
        return self._scratch.address

    @abstractmethod
    def copy(self, target: Buffer, source: Buffer) -> None:
        """Copy between buffers of one shape, converting the elements."""

    @abstractmethod
    def fill_bytes(self, buffer: Buffer, byte: int) -> None: ...

    @abstractmethod
    def upload(self, array: np.ndarray) -> Buffer:
        """Bring a host array here. On the CPU, that is the array itself."""

    @abstractmethod
    def download(self, buffer: Buffer) -> np.ndarray:
        """Bring a buffer to the host, waiting for it. On the CPU, that is its own memory."""

    # Results.

    def result(self, buffer: Buffer) -> Array:
        """Hand a buffer from `empty` or `upload` to the caller."""
        array = self._as_result(buffer)
        if self._differentiated and is_torch(array) and array.is_floating_point():
            return autograd.attach(array, self._differentiated)
        return array

    def _as_result(self, buffer: Buffer) -> Array:
        return buffer.array

    def note_written(self, out: Array) -> None:
        if is_torch(out):
            self.allocate(sys.modules["torch"].autograd.graph.increment_version, out)
            if self._differentiated and out.is_floating_point():
                autograd.attach_in_place(out, self._differentiated)

    def _add_launch(self, header: Iterable[Any], fields: Sequence[Any], arguments: Any) -> None:
        self._launches.add(header, fields, arguments, lambda array: self.view("argument", array))

    def _packed_launches(self) -> Any:
        """The pending launches as bytes. The list must live until they have run."""
        return self.allocate(*self._launches.packer(is_traced=self._trace is not None))
