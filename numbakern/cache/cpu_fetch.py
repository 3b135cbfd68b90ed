"""Copying admitted rows into their slots, on the CPU."""

from numbakern.cache.misses import AHEAD, LISTED, NONE, Scratch, Slots, misses_in, redirect
from numbakern.runtime.cpu.kernel import CpuKernel
from numbakern.runtime.cpu.simd import Vec, load, prefetch_bytes, store
from numbakern.runtime.language import Pointer, cast, helper, i64, u8
from numbakern.runtime.sweep import my_items

_PIECE = 16
_Piece = Vec(u8, _PIECE)


@helper
def _copy_row(target: Pointer[u8], source: Pointer[u8], size: i64) -> None:
    """The last piece overlaps the one before, since nothing need follow a table's last row."""
    if size < _PIECE:
        for at in range(size):
            target[at] = source[at]
        return
    for at in range(0, size - _PIECE, _PIECE):
        store(target + at, load(_Piece, source + at))
    store(target + (size - _PIECE), load(_Piece, source + (size - _PIECE)))


@CpuKernel
def fetch_rows(task: i64, scratch: Scratch, slots: Slots, addresses: Pointer[i64]) -> None:
    """addresses: [positions], or null. A task owns a range of misses, their slots and positions."""
    misses = misses_in(scratch)
    count = misses.tallies[LISTED]
    for number in my_items(task, count):
        later = min(number + AHEAD, count - 1)
        if misses.slots[later] != NONE:
            prefetch_bytes(cast(misses.sources[later], u8), misses.sizes[later])
            prefetch_bytes(slots.rows + misses.slots[later] * slots.size, misses.sizes[later])
        if misses.slots[number] != NONE:
            target = slots.rows + misses.slots[number] * slots.size
            _copy_row(target, cast(misses.sources[number], u8), misses.sizes[number])
        redirect(misses, slots, number, addresses)
