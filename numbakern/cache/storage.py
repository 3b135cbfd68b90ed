"""The memory behind an `EmbeddingCache`, and the order in which calls may use it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from numbakern.cache import requests, row_types
from numbakern.cache.exposure import expose
from numbakern.cache.misses import WAYS, slots_for
from numbakern.cache.plan import Plan
from numbakern.cache.sets import COUNTERS, SET_BYTES, State
from numbakern.cache.table import EmbeddingTable
from numbakern.runtime.dispatch import place_named
from numbakern.runtime.dtypes import INT64
from numbakern.runtime.locks import fork_safe_lock
from numbakern.runtime.operands import ABSENT


def _release(device: str, fence: Any, memory: Any) -> None:
    """Queued kernels may still be using `memory`, which is freed or unpinned once this returns."""
    with place_named(device):
        fence.wait()


class _Turn:
    __slots__ = ("_fence", "_lock", "_place")

    def __init__(self, lock: Any, fence: Any, place: Any) -> None:
        self._lock, self._fence, self._place = lock, fence, place

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            if self._fence is not None:
                self._fence.hold_back(self._place.stream)
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *error: object) -> None:
        try:
            if self._fence is not None:
                self._fence.mark(self._place.stream)
        finally:
            self._lock.release()


class Storage:
    """A cache's `state`, and the `features` that lead kernels to its tables."""

    def __init__(self, place: Any, plan: Plan, tables: Sequence[EmbeddingTable]) -> None:
        self.device, self.plan, self.tables = place.device, plan, tables
        self._lock = fork_safe_lock()
        self._fence = place.fence() if place.is_gpu else None
        sizes = [row_types.row_bytes(table.row_type, table.dim) for table in tables]
        described = list(zip(tables, sizes, plan.first_keys, strict=True))
        self.exposures = [
            expose(place, table.data, size, key < 0) for table, size, key in described
        ]
        #: The first key and the unpadded rows of each table that only the host can read.
        self.staged = [
            (key, table.data[:, :size])
            for (table, size, key), exposure in zip(described, self.exposures, strict=True)
            if place.is_gpu and not exposure.stride
        ]
        self.features = place.upload(self._describe_features())
        self._metadata = {
            name: place.aligned_bytes(plan.sets * size)
            for name, size in SET_BYTES[plan.policy].items()
        }
        rows = place.aligned_bytes(plan.sets * WAYS * plan.slot_bytes)
        self.counters = place.empty((COUNTERS,), INT64)
        # Addresses are quicker to pass than arrays.
        self.state = State(
            slots_for(place.address(rows), plan.slot_bytes, plan.keys),
            plan.sets,
            place.address(self.counters),
            **dict.fromkeys(SET_BYTES["lfu"], ABSENT)
            | {name: place.address(array) for name, array in self._metadata.items()},
        )
        self._memory = rows, self._metadata, self.counters, self.features, self.exposures
        with self.turn(place):
            self.clear(place)
        if self._fence is not None:
            weakref.finalize(self, _release, place.device, self._fence, self._memory).atexit = False

    def _describe_features(self) -> np.ndarray:
        features, column = np.empty((len(self.plan.feature_tables), requests.FIELDS), INT64), 0
        for feature, number in zip(features, self.plan.feature_tables, strict=True):
            table, exposure = self.tables[number], self.exposures[number]
            feature[requests.FIRST_KEY] = self.plan.first_keys[number]
            feature[requests.ROWS], feature[requests.DIM] = table.rows, table.dim
            feature[requests.ADDRESS], feature[requests.STRIDE] = exposure.address, exposure.stride
            feature[requests.ROW_BYTES] = exposure.row_bytes
            feature[requests.BITS], feature[requests.COLUMN] = (
                row_types.BITS[table.row_type],
                column,
            )
            column += table.dim
        return features

    def turn(self, place: Any) -> _Turn:
        """For ``with``. Calls take turns, on the host and the GPU, whatever their streams."""
        return _Turn(self._lock, self._fence, place)

    def wait(self) -> None:
        """Block until the GPU has finished the turns before this one."""
        if self._fence is not None:
            self._fence.wait()

    def forget_rows(self, place: Any) -> None:
        for name, array in self._metadata.items():
            place.fill_bytes(array, 0xFF if name == "tags" else 0)

    def clear(self, place: Any) -> None:
        self.forget_rows(place)
        place.fill_bytes(self.counters, 0)
