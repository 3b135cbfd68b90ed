"""The populate step on the CPU, with a launch for each phase."""

from typing import Any

from numbakern.cache.metadata import AHEAD, NONE, Slots
from numbakern.cache.misses import MISS_COUNT, Scratch, control_address, misses_in
from numbakern.cache.populate import deduplicate, redirect
from numbakern.cache.populate.policies import admit
from numbakern.cache.requests import LookupArgs
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, i64, u8

#: For each miss.
_DEDUPLICATE_NANOSECONDS, _ADMIT_NANOSECONDS, _FETCH_NANOSECONDS = 20, 40, 20
_deduplicate, _admit = jit.CpuKernel(deduplicate), jit.CpuKernel(admit)
_PIECE = 16
_Piece = nl.Vec(u8, _PIECE)


@nl.device_function
def _copy_row(target: Pointer[u8], source: Pointer[u8], size: i64) -> None:
    """The last piece overlaps the one before, since nothing need follow a table's last row."""
    if size < _PIECE:
        for at in range(size):
            target[at] = source[at]
        return
    for at in range(0, size - _PIECE, _PIECE):
        nl.store(target + at, nl.load(_Piece, source + at))
    nl.store(target + (size - _PIECE), nl.load(_Piece, source + (size - _PIECE)))


@jit.CpuKernel
def fetch_rows(task: i64, scratch: Scratch, slots: Slots, addresses: Pointer[i64]) -> None:
    """Copy the admitted rows into their slots, and point every miss's position at its row.

    addresses: [positions], or null. A task owns a range of misses, their slots and positions.
    """
    misses = misses_in(scratch)
    count = misses.control[MISS_COUNT]
    for number in nl.my_items(task, count):
        later = min(number + AHEAD, count - 1)
        if misses.slots[later] != NONE:
            nl.prefetch_bytes(nl.cast(misses.sources[later], u8), misses.sizes[later])
            nl.prefetch_bytes(slots.rows + misses.slots[later] * slots.size, misses.sizes[later])
        if misses.slots[number] != NONE:
            target = slots.rows + misses.slots[number] * slots.size
            _copy_row(target, nl.cast(misses.sources[number], u8), misses.sizes[number])
        redirect(misses, slots, number, addresses)


def launch_phases(
    context: CpuContext,
    scratch: Any,
    slots: Slots,
    addresses: Any,
    counts_repeats: bool,
    admission: tuple[Any, ...],
) -> None:
    """`admission` is a policy's kernel, its nanoseconds for each miss, and its arguments."""
    count_at = control_address(scratch, MISS_COUNT)
    context.launch_counted(
        _deduplicate, count_at, _DEDUPLICATE_NANOSECONDS, scratch, counts_repeats
    )
    context.launch_counted(admission[0], count_at, *admission[1:])
    context.launch_counted(fetch_rows, count_at, _FETCH_NANOSECONDS, scratch, slots, addresses)


def launch_populate(context: CpuContext, args: LookupArgs) -> None:
    state, request, _, scratch, _ = args
    if not state.sets:
        return
    admission = _admit, _ADMIT_NANOSECONDS, state, scratch
    launch_phases(
        context, scratch, state.slots, request.addresses, state.uses != nl.ABSENT, admission
    )
