"""Changes to a table's rows, which reach every copy that any cache has of them."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numbakern.cache import pages, row_types
from numbakern.cache.metadata import MOST_TAGS, WAYS, State, is_lfu, row_in_slot, set_and_tag
from numbakern.cache.storage import Storage
from numbakern.cache.storage.geometry import Geometry
from numbakern.cache.table import EmbeddingTable, reread_rows, write_rows
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.dispatch import context_on
from numbakern.runtime.host.locks import fork_safe_lock
from numbakern.runtime.lang import Pointer, i64, u8

_NANOSECONDS_PER_ROW = 100
#: Held while a table is written or copied. Only its holder takes several caches' locks.
_lock = fork_safe_lock()
_storages: weakref.WeakSet[Storage] = weakref.WeakSet()


@jit.GridStrideKernel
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
    """Overwrite a cache's copies of some rows of one table, or with a `size` of 0, evict them.

    rows: [count], distinct. data: [count, size]. An item is a row. A table with no `first_key`
    lives whole at the address `resident`.
    """
    nl.wait_for_inputs()
    for number in nl.my_items(task, count):
        target = resident + rows[number] * stride
        if first_key >= 0:
            set_index, tag = set_and_tag(first_key + rows[number], state.sets)
            target = 0
            for slot in nl.span(set_index * WAYS, (set_index + 1) * WAYS, 1):
                if state.tags[slot] == tag and size:
                    target = nl.address_of(row_in_slot(state, slot))
                elif state.tags[slot] == tag:
                    state.tags[slot], state.stamps[slot] = MOST_TAGS, 0
                    if is_lfu(state):
                        state.uses[slot] = 0
        for at in nl.span(0, size if target else 0, 1):
            nl.cast(target, u8)[at] = data[number * size + at]


def new_storage(
    context: Any, geometry: Geometry, tables: Sequence[EmbeddingTable], remappings: Sequence[Any]
) -> Storage:
    """A new `Storage`, which every later `write_through` reaches."""
    with _lock:
        storage = Storage(context, geometry, tables, remappings)
        _storages.add(storage)
    return storage


def write_through(table: EmbeddingTable, rows: np.ndarray, data: np.ndarray | None) -> None:
    """`rows` are distinct and in range, and `data` has their unpadded bytes.

    Without `data`, the table has them already: caches evict them, and whole copies take them.
    """
    with _lock:
        storages = [s for s in list(_storages) if any(some is table for some in s.tables)]
        uses = [(storage, number) for storage in storages for number in _numbers(storage, table)]
        if data is not None and any(storage.is_mapped[number] for storage, number in uses):
            pages.read_rows(table.data[:, : data.shape[1]], rows)  # while lookups can go on
        _holding(
            [storage.lock for storage in storages], lambda: _write(table, storages, rows, data)
        )


def _numbers(storage: Storage, table: EmbeddingTable) -> list[int]:
    return [number for number, some in enumerate(storage.tables) if some is table]


def _has_whole_copy(storage: Storage, number: int) -> bool:
    is_uploaded = storage.device != "cpu" and storage.geometry.first_keys[number] < 0
    return is_uploaded or storage.placements[number].host_copy is not None


def _holding(locks: Sequence[Any], work: Callable[[], None]) -> None:
    """An `ExitStack` would keep a lock that Ctrl-C came just after."""
    if not locks:
        return work()
    with locks[0]:
        _holding(locks[1:], work)


def _write(
    table: EmbeddingTable, storages: list[Storage], rows: np.ndarray, new: np.ndarray | None
) -> None:
    size, uploads = row_types.row_bytes(table.row_type, table.dim), []
    if new is None:
        reread_rows(table, rows)
    for storage in storages:  # all that may fail comes before the first change
        with context_on(storage.device) as context, storage.serialized(context):
            storage.wait()  # queued kernels may be reading the table itself
            data, numbers = new, _numbers(storage, table)
            if data is None:
                is_copied = any(_has_whole_copy(storage, number) for number in numbers)
                data = table.data[rows, :size] if is_copied else np.empty((len(rows), 0), np.uint8)
            data = np.ascontiguousarray(data)
            uploads.append((data, context.upload(rows), context.upload(data)))
            _replace(context, storage, numbers[0], *uploads[-1][1:], count=0, size=0)

    def write_everywhere() -> None:
        if new is not None:
            write_rows(table, rows, new)
        for storage, (data, rows_there, data_there) in zip(storages, uploads, strict=True):
            with context_on(storage.device) as context, storage.serialized(context):
                for number in _numbers(storage, table):
                    if (host_copy := storage.placements[number].host_copy) is not None:
                        host_copy[rows, :size] = data
                    evicts = new is None and storage.geometry.first_keys[number] >= 0
                    copied = 0 if evicts else data.shape[1]
                    _replace(context, storage, number, rows_there, data_there, len(rows), copied)

    try:
        write_everywhere()
    except KeyboardInterrupt:
        write_everywhere()  # so that no copy is left behind the others
        raise


def _replace(
    context: Any, storage: Storage, number: int, rows: Any, data: Any, count: int, size: int
) -> None:
    placement = storage.placements[number]
    where = storage.geometry.first_keys[number], placement.address, placement.stride
    arguments = storage.state, *where, rows, data, count, size
    context.launch_items(replace_copies, rows.size, _NANOSECONDS_PER_ROW, *arguments)
