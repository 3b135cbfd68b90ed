"""Kernels that are written once, and run on both devices.

Such a kernel shares out *items*, each for one thread, or *chunks*, each for a *crew*: one task on
the CPU, and one warp on a GPU.
"""

from collections.abc import Callable
from typing import Any

from numbakern.runtime.cpu import simd
from numbakern.runtime.cpu.kernel import CpuKernel
from numbakern.runtime.cuda import collectives, ptx
from numbakern.runtime.cuda.kernel import CudaKernel
from numbakern.runtime.cuda.ptx import WARP, block_size, grid_size, grid_thread, thread_number
from numbakern.runtime.language import (
    Pointer,
    atomic_add,
    count_ones,
    helper,
    i32,
    trailing_zeros,
    u32,
)

#: The items of one CPU task.
TASK_ITEMS = 1024
_THREADS = 128


class Sweep:
    """Decorates ``function(task, ...)``, which must begin with `wait_for_inputs`."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.cpu, self.cuda = CpuKernel(function), CudaKernel(function, _THREADS, 1)

    def over_items(self, place: Any, items: int, nanoseconds: float, *arguments: Any) -> None:
        """Launch for up to `items`, which take one CPU thread about `nanoseconds` each."""
        if place.is_gpu:
            self.cuda.launch(place, place.gpu.blocks_for(items, _THREADS), 0, *arguments)
        else:
            self.cpu.launch(-(-items // TASK_ITEMS), items * nanoseconds, *arguments)

    def over_chunks(self, place: Any, chunks: int, nanoseconds: float, *arguments: Any) -> None:
        if place.is_gpu:
            self.over_items(place, chunks * WARP, 0, *arguments)
        else:
            self.cpu.launch(chunks, chunks * nanoseconds, *arguments)


wait_for_inputs = helper(lambda: None, on_gpu=lambda: ptx.wait_for_inputs())
#: Ask for a cache line that a later item needs. A GPU has other threads to run instead.
prefetch = helper(lambda pointer: simd.prefetch(pointer), on_gpu=lambda pointer: None)
#: ``my_items(task, count)`` gives the numbers of this thread's items.
my_items = helper(
    lambda task, count: range(task * TASK_ITEMS, min((task + 1) * TASK_ITEMS, count)),
    on_gpu=lambda task, count: range(grid_thread(), count, grid_size()),
)
#: `my_items`, where a GPU's block is handed its task by `cuda.steps`.
task_items = helper(
    lambda task, count: my_items(task, count),
    on_gpu=lambda task, count: range(task * block_size() + thread_number(), count, grid_size()),
)
#: ``my_chunks(task, count)`` gives the numbers of this crew's chunks.
my_chunks = helper(
    lambda task, count: range(task, task + 1),
    on_gpu=lambda task, count: range(grid_thread() >> 5, count, grid_size() >> 5),
)

# A whole crew must call each of the functions below together.
crew_size = helper(lambda: 1, on_gpu=lambda: WARP)
crew_member = helper(lambda: 0, on_gpu=lambda: collectives.lane_number())
#: After it, a crew's members see each other's writes.
sync_crew = helper(lambda: None, on_gpu=lambda: ptx.sync_warp())


def _running_total_in_warp(value: i32) -> tuple[i32, i32]:
    running = collectives.warp_running_count(value)
    return i32(running - value), collectives.from_lane(running, WARP - 1)


#: ``running_total(value)`` gives the sum over the members before this one, and over all.
running_total = helper(lambda value: (i32(0), i32(value)), on_gpu=_running_total_in_warp)


def _take_ticket_alone(counters: Pointer[i32], which: i32) -> i32:
    ticket = counters[which]
    counters[which] = ticket + 1
    return ticket


def _take_tickets_in_warp(counters: Pointer[i32], which: i32) -> i32:
    peers, first = collectives.equal_lanes(which), i32(0)
    before = count_ones(u32(peers & (1 << collectives.lane_number()) - 1))
    if before == 0 and which >= 0:
        first = atomic_add(counters + which, count_ones(peers))
    return i32(collectives.from_lane(first, trailing_zeros(peers)) + before)


#: ``take_ticket(counters, which)`` gives one of a crew's own counters and adds 1 to it, for each
#: member in order. In a crew of several, a member that wants none passes -1.
take_ticket = helper(_take_ticket_alone, on_gpu=_take_tickets_in_warp)


@helper
def add_up(total: Pointer[Any], value: i32) -> None:
    """Add every member's value to a total that all crews share."""
    together = running_total(i32(value))[1]
    if crew_member() == 0 and together:
        atomic_add(total, together)
