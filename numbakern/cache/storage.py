"""The memory behind an `EmbeddingCache`, and the order in which calls may use it."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from numbakern.cache import requests, row_types
from numbakern.cache.plan import Plan
from numbakern.cache.sets import COUNTERS, WAYS, State
from numbakern.cache.table import EmbeddingTable
from numbakern.runtime.dispatch import Backends, place_named
from numbakern.runtime.dtypes import INT64

BACKENDS = Backends("numbakern.cache")


def _release(device: str, fence: Any, memory: Any) -> None:
    """Queued kernels may still be using `memory`, which is freed or unpinned once this returns."""
    with place_named(device):
        fence.wait()


class Storage:
    """A cache's `state`, and the `features` that lead kernels to its tables."""

    def __init__(self, place: Any, plan: Plan, tables: Sequence[EmbeddingTable]) -> None:
        self._lock = threading.Lock()
        self._fence = place.fence() if place.is_gpu else None
        self._exposed: list[Any] = []
        described = [
            self._expose(place, *pair) for pair in zip(tables, plan.first_keys, strict=True)
        ]
        features = np.array([described[number] for number in plan.feature_tables], INT64)
        dims = features[:, requests.DIM]
        features[:, requests.COLUMN] = dims.cumsum() - dims
        self.features, self.dims = place.upload(features), dims.tolist()
        slots = plan.sets * WAYS
        tags, stamps, rows = (place.aligned_bytes(slots * size) for size in (4, 4, plan.slot_bytes))
        counters = place.empty((COUNTERS,), INT64)
        self.state = State(tags, stamps, rows, counters, plan.keys, plan.sets, plan.slot_bytes)
        with self.turn(place):
            self.clear(place)
        if self._fence is not None:
            memory = self.state, self.features, self._exposed
            weakref.finalize(self, _release, place.device, self._fence, memory).atexit = False

    def _expose(self, place: Any, table: EmbeddingTable, first_key: int) -> list[int]:
        size = row_types.row_bytes(table.row_type, table.dim)
        holder, address, stride = BACKENDS[place].expose(place, table.data, size, first_key < 0)
        self._exposed.append(holder)
        return [
            first_key,
            table.rows,
            address,
            stride,
            size,
            table.dim,
            row_types.BITS[table.row_type],
            0,
        ]

    @contextlib.contextmanager
    def turn(self, place: Any) -> Iterator[None]:
        """Calls take turns, on the host and on the GPU, whatever their threads and streams."""
        with self._lock:
            if self._fence is None:
                yield
                return
            self._fence.hold_back(place.stream)
            try:
                yield
            finally:
                self._fence.mark(place.stream)

    def clear(self, place: Any) -> None:
        place.fill_bytes(self.state.tags, 0xFF)
        place.fill_bytes(self.state.stamps, 0)
        place.fill_bytes(self.state.counters, 0)

    @contextlib.contextmanager
    def changing(self, place: Any) -> Iterator[None]:
        """An admission that is cut short leaves tags whose rows never came, so forget all rows."""
        try:
            yield
        except BaseException:
            place.fill_bytes(self.state.tags, 0xFF)
            raise
