"""The memory limit: kernels that read an array and do nothing else."""

import functools
from collections.abc import Callable
from typing import Any

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.dispatch import context_of
from numbakern.runtime.host.plans import planned
from numbakern.runtime.lang import Pointer, i64, u8, u32

_TASK_BYTES, _STREAMS, _AHEAD = 256 << 10, 4, 512
_BYTES_PER_NANOSECOND = 16
_THREADS, _LOADS = 256, 4
_BLOCK_BYTES = 16 * _THREADS * _LOADS
_Line = nl.Vec(u32, nl.CACHE_LINE // 4)


@jit.CpuKernel
def read_on_cpu(task: i64, data: Pointer[u8], size: i64, sink: Pointer[u32]) -> None:
    """A task reads `_TASK_BYTES` as several streams, which keeps more lines in flight than one."""
    start, seen = data + task * _TASK_BYTES, nl.splat(_Line, 0)
    span = min(size - task * _TASK_BYTES, _TASK_BYTES) // _STREAMS & -nl.CACHE_LINE
    for at in range(0, span, nl.CACHE_LINE):
        for stream in nl.unroll(_STREAMS):
            nl.prefetch(start + (stream * span + at + _AHEAD))
            seen = seen ^ nl.load(_Line, start + (stream * span + at))
    if nl.reduce_add(seen) == 0x12345678:  # rare, but it keeps the loads from being dropped
        sink[0] = 1


@jit.cuda_kernel(_THREADS)
def read_on_gpu(data: Pointer[u8], size: i64, sink: Pointer[u32]) -> None:
    """A block reads `_BLOCK_BYTES`."""
    nl.wait_for_inputs()
    start, seen = nl.block_index() * _BLOCK_BYTES + 16 * nl.thread_index(), u32(0)
    for step in nl.unroll(_LOADS):
        a, b, c, d = nl.load_4_words(data + min(start + 16 * _THREADS * step, size - 16))
        seen = u32(seen ^ a ^ b ^ c ^ d)
    if seen == 0x12345678:
        sink[0] = 1


@planned
def _read(array: Any, sink: Any) -> None:
    with context_of("array", array) as context:
        data = context.view("array", array)
        size, arguments = data.nbytes, (data, data.nbytes, context.view("sink", sink))
        if context.is_gpu:
            context.launch(read_on_gpu, nl.ceil_div(size, _BLOCK_BYTES), *arguments)
        else:
            tasks = nl.ceil_div(size, _TASK_BYTES)
            context.launch(read_on_cpu, tasks, size // _BYTES_PER_NANOSECOND, *arguments)


def reader(array: Any) -> Callable[[], None]:
    """A call that reads a dense `array`, whose size is a multiple of 16 bytes."""
    return functools.partial(_read, array, array.reshape(-1)[:16].copy())
