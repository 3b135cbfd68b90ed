"""Host memory that a GPU can read directly."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from numbakern.runtime.host.cuda.driver import Gpu, checked

_FOR_EVERY_GPU = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
_ATTRIBUTES = cu.CUpointer_attribute


def is_pinned(host_address: int) -> bool:
    return not cu.cuPointerGetAttribute(_ATTRIBUTES.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, host_address)[
        0
    ]


def device_address(gpu: Gpu, start: int, size: int) -> int:
    """Where kernels can read these bytes if every one of them is pinned, or else 0."""
    first, at = 0, start
    with gpu.current():
        while at < start + size:
            refused, address = cu.cuMemHostGetDevicePointer(at, 0)
            if refused or (first and int(address) - first != at - start):
                return 0
            first = first or int(address)
            ranges = (
                checked(cu.cuPointerGetAttribute(attribute, address))
                for attribute in (
                    _ATTRIBUTES.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                    _ATTRIBUTES.CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                )
            )
            at += max(sum(map(int, ranges)) - int(address), 1)
    return first


def _release_with(
    owner: Any, gpu: Gpu, release: Callable[[int], Any], start: int, held: Any
) -> None:
    """The last reference may go on any thread, even during a graph capture."""

    def finalize(process: int, held: Any) -> None:
        if os.getpid() == process:
            with gpu.current():
                release(start)

    weakref.finalize(owner, finalize, os.getpid(), held).atexit = False


class Registration:
    """Keeps one allocation pinned in place while it lives."""


_lock = threading.Lock()
_registrations: weakref.WeakValueDictionary[int, Registration] = weakref.WeakValueDictionary()


def registration_of(start: int) -> Registration | None:
    return _registrations.get(start)


def pin_in_place(gpu: Gpu, start: int, size: int, owner: Any) -> Registration | None:
    """Pin a whole allocation, or give None if the driver refuses.

    It must be whole, because the driver refuses any copy that runs over the end of a pinned range.
    """
    with _lock:
        if registration := registration_of(start):
            return registration
        if cu.cuMemHostRegister(start, size, _FOR_EVERY_GPU)[0]:
            return None
        registration = _registrations[start] = Registration()
        _release_with(registration, gpu, cu.cuMemHostUnregister, start, owner)
        return registration


def pinned_bytes(gpu: Gpu, size: int) -> np.ndarray:
    """New, uninitialized pinned memory."""
    start = int(checked(cu.cuMemHostAlloc(max(size, 1), _FOR_EVERY_GPU)))
    memory: Any = (ctypes.c_uint8 * max(size, 1)).from_address(start)
    _release_with(memory, gpu, cu.cuMemFreeHost, start, None)
    return np.frombuffer(memory, np.uint8, size)
