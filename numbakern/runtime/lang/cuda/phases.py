"""Several phases in one launch, each of which sees what all blocks wrote in the phases before.

A phase has one *task* for each block of the launch, and blocks take tasks in order. So a block
waits only for blocks that are running. A barrier would need a cooperative launch, which cannot
overlap the kernel before it in a graph.
"""

from numbakern.runtime.lang.core import (
    Pointer,
    address_of,
    atomic_add,
    device_function,
    i32,
    i64,
    u32,
)
from numbakern.runtime.lang.cuda.ptx import (
    block_count,
    instruction,
    shared_array,
    sync_block,
    thread_index,
)

#: Places in `progress`, which starts as two zeros.
_TAKEN, _DONE = range(2)
#: ``publish_if(address, condition)`` adds one to a word. Whoever sees that with
#: ``observe(address)`` also sees what this thread wrote or saw before.
publish_if = instruction(
    "{.reg .pred p; setp.ne.u32 p, $1, 0; @p red.release.gpu.add.u32 [$0], 1;}",
    None,
    i64,
    i32,
    ordered=True,
)
observe = instruction("ld.acquire.gpu.u32 $0, [$1];", u32, i64, ordered=True)
_ticket = shared_array(u32, 1)


@device_function
def take_task(progress: Pointer[i32], phases: i64) -> tuple[i32, i64]:
    """The block's next phase and task, once it may begin. At the end, that is `phases` or more."""
    tasks = u32(block_count())
    if thread_index() == 0:
        ticket = _ticket()[0] = u32(atomic_add(progress + _TAKEN, 1))
        earlier = u32(ticket - ticket % tasks if ticket < phases * tasks else u32(0))
        while observe(address_of(progress + _DONE)) < earlier:
            pass
    sync_block()
    return i32(_ticket()[0] // tasks), i64(_ticket()[0] % tasks)


@device_function
def finish_task(progress: Pointer[i32]) -> None:
    sync_block()
    publish_if(address_of(progress + _DONE), thread_index() == 0)
