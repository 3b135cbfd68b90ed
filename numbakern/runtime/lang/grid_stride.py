"""The loops of kernels that are written once, and run on both devices.

Such a kernel shares out *items*, each for one thread, or *chunks*, each for a subgroup: one task on
the CPU, and one warp on a GPU.
"""

from typing import Any

from numbakern.runtime.lang.core import (
    Pointer,
    atomic_add,
    device_function,
    i32,
    popcount,
    trailing_zeros,
    u32,
)
from numbakern.runtime.lang.cuda import collectives, ptx
from numbakern.runtime.lang.cuda.ptx import WARP, block_size, grid_size, grid_thread, thread_index

#: The items of one CPU task.
TASK_ITEMS = 1024

#: ``my_items(task, count)`` gives the numbers of this thread's items.
my_items = device_function(
    lambda task, count: range(task * TASK_ITEMS, min((task + 1) * TASK_ITEMS, count)),
    on_gpu=lambda task, count: range(grid_thread(), count, grid_size()),
)
#: `my_items`, where a GPU's block is handed its task by `take_task`.
task_items = device_function(
    lambda task, count: my_items(task, count),
    on_gpu=lambda task, count: range(task * block_size() + thread_index(), count, grid_size()),
)
#: ``my_chunks(task, count)`` gives the numbers of this subgroup's chunks.
my_chunks = device_function(
    lambda task, count: range(task, task + 1),
    on_gpu=lambda task, count: range(grid_thread() >> 5, count, grid_size() >> 5),
)

# A whole subgroup must call each of the functions below together.
subgroup_size = device_function(lambda: 1, on_gpu=lambda: WARP)
subgroup_lane = device_function(lambda: 0, on_gpu=lambda: collectives.lane_index())
#: After it, a subgroup's lanes see each other's writes.
sync_subgroup = device_function(lambda: None, on_gpu=lambda: ptx.sync_warp())


def _prefix_sum_in_warp(value: i32) -> tuple[i32, i32]:
    running = collectives.warp_prefix_count(value)
    return i32(running - value), collectives.shuffle(running, WARP - 1)


#: ``subgroup_prefix_sum(value)`` gives the sum over the lanes before this one, and over all.
subgroup_prefix_sum = device_function(
    lambda value: (i32(0), i32(value)), on_gpu=_prefix_sum_in_warp
)


def _increment_alone(counters: Pointer[i32], which: i32) -> i32:
    ticket = counters[which]
    counters[which] = ticket + 1
    return ticket


def _increment_in_warp(counters: Pointer[i32], which: i32) -> i32:
    peers, first = collectives.match_any(which), i32(0)
    before = popcount(u32(peers & (1 << collectives.lane_index()) - 1))
    if before == 0 and which >= 0:
        first = atomic_add(counters + which, popcount(peers))
    return i32(collectives.shuffle(first, trailing_zeros(peers)) + before)


#: ``subgroup_increment(counters, which)`` gives one of a subgroup's own counters and adds 1 to it,
#: for each lane in order. In a subgroup of several, a lane that wants none passes -1.
subgroup_increment = device_function(_increment_alone, on_gpu=_increment_in_warp)


@device_function
def subgroup_add(total: Pointer[Any], value: i32) -> None:
    """Add every lane's value to a total that all subgroups share."""
    together = subgroup_prefix_sum(i32(value))[1]
    if subgroup_lane() == 0 and together:
        atomic_add(total, together)
