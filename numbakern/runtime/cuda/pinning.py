"""Host memory that a GPU can read directly."""

from __future__ import annotations

import threading
import weakref
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver as cu

from numbakern.runtime.cuda.driver import checked, outside_capture

_FOR_EVERY_GPU = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
#: Pinning takes whole pages, which a small array shares with unrelated data.
_SMALLEST_IN_PLACE = 1 << 20


class Pinned:
    """Keeps `array` pinned while it lives. Kernels read it at `device_address`."""

    def __init__(self, array: np.ndarray, within: Pinned | None = None) -> None:
        self.array, self._within = array, within
        self.device_address = int(checked(cu.cuMemHostGetDevicePointer(array.ctypes.data, 0)))


_lock = threading.Lock()
_in_place: weakref.WeakValueDictionary[tuple[int, int], Pinned] = weakref.WeakValueDictionary()


def device_address(array: np.ndarray) -> int:
    """Where kernels can read a dense array whose two ends are in pinned memory, or else 0."""
    if not array.size:
        return 0
    start = array.ctypes.data
    refused, address = cu.cuMemHostGetDevicePointer(start, 0)
    refused = refused or cu.cuMemHostGetDevicePointer(start + array.nbytes - 1, 0)[0]
    return 0 if refused else int(address)


def already_pinned(array: np.ndarray) -> Pinned | None:
    return Pinned(array) if device_address(array) else None


def pin_in_place(array: np.ndarray) -> Pinned | None:
    """Pin a dense array where it is, or give None if it is small or the driver refuses."""
    start, size = span = array.ctypes.data, array.nbytes
    with _lock:
        for (first, length), other in list(_in_place.items()):
            if first <= start and start + size <= first + length:
                return Pinned(array, within=other)
            if first < start + size and start < first + length:
                return None
        if pinned := already_pinned(array):
            return pinned
        if size < _SMALLEST_IN_PLACE or cu.cuMemHostRegister(*span, _FOR_EVERY_GPU)[0]:
            return None
        pinned = _in_place[span] = Pinned(array)
        weakref.finalize(pinned, _unpin, array, checked(cu.cuCtxGetCurrent())).atexit = False
        return pinned


def _unpin(array: np.ndarray, context: Any) -> None:
    """The last reference may go on any thread, even one that has never used CUDA."""
    checked(cu.cuCtxPushCurrent(context))
    try:
        with outside_capture():
            checked(cu.cuMemHostUnregister(array.ctypes.data))
    finally:
        cu.cuCtxPopCurrent()


def pinned_bytes(shape: tuple[int, ...]) -> Pinned:
    """New, uninitialized pinned memory. CuPy's pool would round its size up to a power of two."""
    size = int(np.prod(shape))
    memory = cupy.cuda.PinnedMemory(max(size, 1), _FOR_EVERY_GPU)
    buffer = cupy.cuda.PinnedMemoryPointer(memory, 0)
    return Pinned(np.frombuffer(buffer, np.uint8, size).reshape(shape))
