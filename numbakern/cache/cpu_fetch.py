"""Copying admitted rows into their slots, on the CPU."""

from numbakern.cache.misses import AHEAD, LISTED, NONE, Scratch, Slots, misses_in, redirect
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i64, u8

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
    """addresses: [positions], or null. A task owns a range of misses, their slots and positions."""
    misses = misses_in(scratch)
    count = misses.tallies[LISTED]
    for number in nl.my_items(task, count):
        later = min(number + AHEAD, count - 1)
        if misses.slots[later] != NONE:
            nl.prefetch_bytes(nl.cast(misses.sources[later], u8), misses.sizes[later])
            nl.prefetch_bytes(slots.rows + misses.slots[later] * slots.size, misses.sizes[later])
        if misses.slots[number] != NONE:
            target = slots.rows + misses.slots[number] * slots.size
            _copy_row(target, nl.cast(misses.sources[number], u8), misses.sizes[number])
        redirect(misses, slots, number, addresses)
