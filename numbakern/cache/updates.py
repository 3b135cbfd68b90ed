"""Writing new rows through to a table, and to every copy that any cache has of them."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from numbakern.cache.misses import WAYS
from numbakern.cache.plan import Plan
from numbakern.cache.sets import State, home_of, row_in_slot
from numbakern.cache.storage import Storage
from numbakern.cache.table import EmbeddingTable
from numbakern.runtime.dispatch import place_named
from numbakern.runtime.language import Pointer, address_of, cast, i64, u8
from numbakern.runtime.locks import fork_safe_lock
from numbakern.runtime.sweep import Sweep, my_items, wait_for_inputs
from numbakern.runtime.unrolling import span

#: Held while a table is written or copied. Only its holder takes several caches' turns.
_lock = fork_safe_lock()
_storages: weakref.WeakSet[Storage] = weakref.WeakSet()


@Sweep
def replace_copies(
    task: i64,
    state: State,
    first_key: i64,
    resident: i64,
    stride: i64,
    rows: Pointer[i64],
    data: Pointer[u8],
    count: i64,
    size: i64,
) -> None:
    """rows: [count], distinct. data: [count, size]. An item is a row.

    A table with no `first_key` lives whole at the address `resident`.
    """
    wait_for_inputs()
    for number in my_items(task, count):
        target = resident + rows[number] * stride
        if first_key >= 0:
            home, tag = home_of(first_key + rows[number], state.sets)
            target = 0
            for slot in span(home * WAYS, (home + 1) * WAYS, 1):
                if state.tags[slot] == tag:
                    target = address_of(row_in_slot(state, slot))
        for at in span(0, size if target else 0, 1):
            cast(target, u8)[at] = data[number * size + at]


def updated_storage(place: Any, plan: Plan, tables: Sequence[EmbeddingTable]) -> Storage:
    """A new `Storage`, which every later `write_through` reaches."""
    with _lock:
        storage = Storage(place, plan, tables)
        _storages.add(storage)
    return storage


def write_through(table: EmbeddingTable, rows: np.ndarray, data: np.ndarray) -> None:
    """`rows` are distinct and in range, and `data` has their unpadded bytes."""
    with _lock, contextlib.ExitStack() as turns:
        copies = []
        for storage in list(_storages):
            if numbers := [n for n, some in enumerate(storage.tables) if some is table]:
                place = turns.enter_context(place_named(storage.device))
                turns.enter_context(storage.turn(place))
                storage.wait()  # queued kernels may be reading the table itself
                uploaded = place.upload(rows), place.upload(data)
                _replace(place, storage, numbers[0], *uploaded, count=0)  # compiles, if it must
                copies += [(place, storage, number, uploaded) for number in numbers]
        try:
            table.data[rows, : data.shape[1]] = data
            for place, storage, number, uploaded in copies:
                if (host_copy := storage.exposures[number].host_copy) is not None:
                    host_copy[rows, : data.shape[1]] = data
                with place_named(storage.device):
                    _replace(place, storage, number, *uploaded, count=len(rows))
        except BaseException:
            for place, storage, _, _ in copies:
                storage.forget_rows(place)
            raise


def _replace(place: Any, storage: Storage, number: int, rows: Any, data: Any, count: int) -> None:
    exposure = storage.exposures[number]
    where = storage.plan.first_keys[number], exposure.address, exposure.stride
    replace_copies.over_items(
        place, len(rows), 100, storage.state, *where, rows, data, count, data.shape[1]
    )
