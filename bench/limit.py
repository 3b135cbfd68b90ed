"""The memory limit: kernels that read an array and do nothing else."""

from collections.abc import Callable
from typing import Any

from numbakern.runtime.cpu.kernel import CpuKernel
from numbakern.runtime.cpu.simd import LINE, Vec, load, prefetch, splat, total
from numbakern.runtime.cuda.kernel import cuda_kernel
from numbakern.runtime.cuda.ptx import block_number, load_4_words, thread_number, wait_for_inputs
from numbakern.runtime.dispatch import place_of
from numbakern.runtime.language import Pointer, i64, u8, u32
from numbakern.runtime.unrolling import unroll

_TASK_BYTES, _STREAMS, _AHEAD = 256 << 10, 4, 512
_THREADS, _LOADS = 256, 4
_BLOCK_BYTES = 16 * _THREADS * _LOADS
_Line = Vec(u32, LINE // 4)


@CpuKernel
def read_on_cpu(task: i64, data: Pointer[u8], size: i64, sink: Pointer[u32]) -> None:
    """A task reads `_TASK_BYTES` as several streams, which keeps more lines in flight than one."""
    start, seen = data + task * _TASK_BYTES, splat(_Line, 0)
    span = min(size - task * _TASK_BYTES, _TASK_BYTES) // _STREAMS & -LINE
    for at in range(0, span, LINE):
        for stream in unroll(_STREAMS):
            prefetch(start + (stream * span + at + _AHEAD))
            seen = seen ^ load(_Line, start + (stream * span + at))
    if total(seen) == 0x12345678:  # rare, but it keeps the loads from being dropped
        sink[0] = 1


@cuda_kernel(_THREADS)
def read_on_gpu(data: Pointer[u8], size: i64, sink: Pointer[u32]) -> None:
    """A block reads `_BLOCK_BYTES`."""
    wait_for_inputs()
    start, seen = block_number() * _BLOCK_BYTES + 16 * thread_number(), u32(0)
    for step in unroll(_LOADS):
        a, b, c, d = load_4_words(data + min(start + 16 * _THREADS * step, size - 16))
        seen = u32(seen ^ a ^ b ^ c ^ d)
    if seen == 0x12345678:
        sink[0] = 1


def reader(array: Any) -> Callable[[], None]:
    """A call that reads a dense `array`, whose size is a multiple of 16 bytes."""
    size, sink = array.nbytes, array.reshape(-1)[:16].copy()

    def read() -> None:
        with place_of("array", array) as place:
            if place.is_gpu:
                read_on_gpu.launch(place, -(-size // _BLOCK_BYTES), array, size, sink)
            else:
                read_on_cpu.launch(-(-size // _TASK_BYTES), size / 16, array, size, sink)

    return read
