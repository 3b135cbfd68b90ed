"""GPU arrays of another library than the one that a call follows, and the streams they are on."""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any

from numbakern.runtime import requirements
from numbakern.runtime.host.arrays import is_cupy, is_torch
from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.cuda.driver import Gpu
from numbakern.runtime.host.tracing import fixed


def cupy_buffer(array: Any) -> Buffer:
    # `flags` would build an object, in ten times as long.
    strides = None if array._c_contiguous else tuple(array.strides)
    return Buffer(array.data.ptr, tuple(array.shape), fixed(array.dtype), array, strides)


def imported(value: Array, gpu: Gpu, stream: int) -> tuple[Any, int | None]:
    """A tensor or a CuPy array for use on `stream`, and its library's stream, if that is known."""
    if is_torch(value):
        return value, sys.modules["torch"].cuda.current_stream(gpu.number).cuda_stream
    with requirements.explained():
        import cupy
    if is_cupy(value):
        return value, cupy.cuda.get_current_stream(gpu.number).ptr
    interface = dict(getattr(value, "__cuda_array_interface__", {}))
    theirs = interface.pop("stream", None)  # CuPy would make the host wait for it
    if not hasattr(value, "__dlpack__"):
        return cupy.asarray(
            SimpleNamespace(__cuda_array_interface__=interface, owner=value)
        ), theirs
    ours = SimpleNamespace(__cuda_stream__=lambda: (0, stream))
    with cupy.cuda.Stream.from_external(ours) if stream else cupy.cuda.Stream.null:
        return cupy.from_dlpack(value), theirs
