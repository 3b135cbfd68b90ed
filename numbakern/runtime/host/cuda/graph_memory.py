"""Memory that a captured CUDA graph uses, which must last as long as the graph does.

A graph may be replayed on any stream, beside ordinary calls and other graphs, so each capture gets
scratch of its own. Once the graph is destroyed, that scratch serves later captures.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections import defaultdict
from typing import Any

import cupy
from cuda.bindings import driver as cu

from numbakern.runtime.host.cuda.driver import checked

# The driver announces a graph's end by calling a C function on a thread of its own, where running
# Python could deadlock. C's `time` takes one pointer and stores a nonzero value there.
_libc = ctypes.CDLL("msvcrt" if os.name == "nt" else None)
_SET_FLAG = ctypes.cast(_libc.time, ctypes.c_void_p).value


class Capture:
    """What one stream of one capture holds on to."""

    def __init__(self, graph: Any, gpu_number: int) -> None:
        self.gpu_number = gpu_number
        #: Scratch that no call is using. The stream's order makes it safe for the next call.
        self.idle: list[Any] = []
        self._ended = ctypes.c_int64(0)
        flags = cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        token = checked(cu.cuUserObjectCreate(ctypes.addressof(self._ended), _SET_FLAG, 1, flags))
        move = cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
        checked(cu.cuGraphRetainUserObject(graph, token, 1, move))
        # The driver may set the flag after the interpreter has let go of this object.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._ended))

    @property
    def has_ended(self) -> bool:
        return bool(self._ended.value)

    def take(self, size: int) -> Any:
        """Device memory of at least `size` bytes. Append it to `idle` after the call."""
        with _lock:
            for spare in (self.idle, _left_over[self.gpu_number]):
                fitting = [memory for memory in spare if memory.size >= size]
                if fitting:
                    memory = min(fitting, key=lambda memory: memory.size)
                    spare.remove(memory)
                    return memory
        return cupy.cuda.Memory(1 << (size - 1).bit_length())


_lock = threading.Lock()
_captures: dict[tuple[int, int], Capture] = {}
_left_over: defaultdict[int, list[Any]] = defaultdict(list)


def capture_of(stream: int, gpu_number: int) -> Capture:
    """The record of the capture that is under way on `stream`."""
    answer = cu.cuStreamGetCaptureInfo(stream)
    checked(answer)
    key = int(answer[2]), stream
    with _lock:
        if key not in _captures:
            for ended in [key for key, capture in _captures.items() if capture.has_ended]:
                capture = _captures.pop(ended)
                _left_over[capture.gpu_number] += capture.idle
            _captures[key] = Capture(answer[3], gpu_number)
        return _captures[key]
