"""Sets with very many misses, whose chains would keep one thread of a GPU busy for long.

Only a set's best `WAYS` misses matter. Each miss of a *crowded* set falls by hash into one of
`WAYS` cells, which keeps the best. No miss that is worse than all of those is among the best
`WAYS`, so the chain is built again from the others, of which there are about 130.
"""

from numbakern.cache.metadata import NONE, WAYS
from numbakern.cache.misses import CROWDED_SETS, Misses
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64

#: The misses behind a crowded set's head. Their part of `fetch_order` has room for the cells.
CROWDED = 256
_KEY_BITS, _HIGHEST_PRIORITY, _LAST = 48, 2**15 - 1, 2**63 - 1


@nl.device_function
def is_crowded(misses: Misses, head: i64) -> bool:
    """Until slots are assigned. On the CPU, no set is."""
    return misses.ranks[head] >= CROWDED


@nl.device_function
def cells_of(misses: Misses, head: i64) -> Pointer[i64]:
    return nl.cast(misses.fetch_order, i64) + i64(misses.crowds[head]) * WAYS


@nl.device_function
def link(misses: Misses, head: i32, number: i64) -> None:
    misses.links[number] = nl.atomic_exchange(misses.links + head, number)


def _count_and_link(misses: Misses, head: i32, number: i64) -> None:
    ahead = i32(CROWDED) if is_crowded(misses, head) else nl.atomic_add(misses.ranks + head, 1)
    if ahead < CROWDED:
        link(misses, head, number)
    if ahead == CROWDED - 1:
        misses.crowds[head] = nl.atomic_add(misses.control + CROWDED_SETS, 1)
        for cell in nl.span(0, WAYS, 1):
            cells_of(misses, head)[cell] = _LAST


#: ``join_chain(misses, head, number)`` puts a representative behind its set's head.
join_chain = nl.device_function(
    lambda misses, head, number: link(misses, head, number), on_gpu=_count_and_link
)


@nl.device_function
def sort_key(priority: i64, key: i64) -> i64:
    """One word that never falls along a sorted chain. Values that do not fit it make ties."""
    if priority >= _HIGHEST_PRIORITY:
        return 0
    if priority < 0:
        return _LAST
    return _HIGHEST_PRIORITY - priority << _KEY_BITS | min(key, (1 << _KEY_BITS) - 1)


@nl.device_function
def offer(misses: Misses, head: i32, number: i64, cell: i64, own: i64) -> None:
    """The first phase, for a miss whose `sort_key` is `own`. It also empties the chain."""
    best = cells_of(misses, head) + cell
    if own < best[0]:  # it only falls, so a stale value costs an atomic at worst
        nl.atomic_unsigned_min(best, own)
    if number == head:
        misses.links[head] = NONE


@nl.device_function
def rejoin(misses: Misses, head: i32, number: i64, own: i64) -> None:
    """The second phase."""
    cells, worst = cells_of(misses, head), 0
    for cell in nl.unroll(WAYS):
        worst = max(worst, cells[cell])
    if own <= worst and number != head:
        link(misses, head, number)
