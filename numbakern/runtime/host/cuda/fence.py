"""Ordering work between streams, and keeping memory alive until work has finished."""

from __future__ import annotations

import os
import weakref
from typing import Any

from cuda.bindings import driver as cu

from numbakern.runtime.host.cuda.driver import Gpu, checked


def _release(gpu: Gpu, event: Any, held: list[Any], process: int) -> None:
    if os.getpid() == process:  # CUDA does not survive a fork
        with gpu.current():
            if held:
                cu.cuEventSynchronize(event)
            held.clear()
            cu.cuEventDestroy(event)


class Fence:
    """Marks a point in one stream. Dropping it waits for the mark, and only then lets go of `held`.

    An allocator would otherwise hand that memory out again while another stream still uses it.
    Its methods need the GPU to be current, as it is inside a context.
    """

    def __init__(self, gpu: Gpu, *held: Any) -> None:
        self._event = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self._stream_id: int | None = None
        weakref.finalize(self, _release, gpu, self._event, list(held), os.getpid()).atexit = False

    def mark(self, stream: int, stream_id: int | None = None) -> None:
        self._stream_id = stream_id
        checked(cu.cuEventRecord(self._event, stream))

    def hold_back(self, stream: int, stream_id: int | None = None) -> None:
        """Make later work on `stream` wait for the mark. The host does not wait."""
        if stream_id is None or stream_id != self._stream_id:
            checked(cu.cuStreamWaitEvent(stream, self._event, 0))

    def is_passed(self) -> bool:
        return not cu.cuEventQuery(self._event)[0]

    def wait(self) -> None:
        checked(cu.cuEventSynchronize(self._event))


class Readers:
    """The streams that read `memory`, other than the one that allocated it."""

    def __init__(self, context: Any, memory: Any) -> None:
        self._gpu, self._home, self._memory = context.gpu, context.stream_id, memory
        self._fences: dict[int, Fence] = {}

    def note(self, context: Any) -> None:
        """Before the launches that read it. Its allocator already follows the first stream."""
        if not context.is_capturing and context.stream_id != self._home:
            context.at_end(lambda: context.call(self._mark, context.stream, context.stream_id))

    def _mark(self, stream: int, stream_id: int) -> None:
        fence = self._fences.get(stream_id)
        if fence is None:
            for other, old in list(self._fences.items()):
                if old.is_passed():
                    self._fences.pop(other, None)
            fence = Fence(self._gpu, self._memory)
        fence.mark(stream)
        self._fences[stream_id] = fence
