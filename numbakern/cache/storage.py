"""The memory behind an `EmbeddingCache`, and the order in which calls may use it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from numbakern.cache import requests, row_types
from numbakern.cache.exposure import expose
from numbakern.cache.misses import WAYS, slots_for
from numbakern.cache.plan import Plan
from numbakern.cache.sets import COUNTERS, SET_BYTES, State
from numbakern.cache.table import EmbeddingTable, storage_of
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import INT64
from numbakern.runtime.host.locks import fork_safe_lock


def _addresses_of(storages: Sequence[Any]) -> list[int]:
    return [storage.data_ptr() for storage in storages]


class Storage:
    """A cache's `state`, and the `features` that lead kernels to its tables."""

    def __init__(self, context: Any, plan: Plan, tables: Sequence[EmbeddingTable]) -> None:
        self.device, self.plan, self.tables = context.device, plan, tables
        self.lock = fork_safe_lock()
        #: What keeps alive the memory that queued kernels use.
        self._memory: list[Any] = []
        self._fence = context.fence(self._memory) if context.is_gpu else None
        self._expose(context)
        self.features = context.upload(self._describe_features())
        self._metadata = {
            name: context.aligned_bytes(plan.sets * size)
            for name, size in SET_BYTES[plan.policy].items()
        }
        rows = context.aligned_bytes(plan.sets * WAYS * plan.slot_bytes)
        self.counters = context.empty((COUNTERS,), INT64)
        self.state = State(
            slots_for(rows.address, plan.slot_bytes, plan.keys),
            plan.sets,
            self.counters.address,
            **dict.fromkeys(SET_BYTES["lfu"], nl.ABSENT)
            | {name: buffer.address for name, buffer in self._metadata.items()},
        )
        self._memory += rows, self._metadata, self.counters, self.features
        with self.turn(context):
            self.clear(context)

    def _expose(self, context: Any) -> None:
        #: The torch storages that tables lie in, and where each was.
        self._storages = list(
            {id(s): s for t in self.tables if (s := storage_of(t)) is not None}.values()
        )
        addresses = _addresses_of(self._storages)
        sizes = [row_types.row_bytes(table.row_type, table.dim) for table in self.tables]
        arrays, keys = [table.data for table in self.tables], self.plan.first_keys
        self.exposures = expose(context, arrays, sizes, [key < 0 for key in keys])
        #: The first key and the unpadded rows of each table that only the host can read.
        self.staged = [
            (key, data[:, :size])
            for key, data, size, exposure in zip(keys, arrays, sizes, self.exposures, strict=True)
            if context.is_gpu and not exposure.stride
        ]
        self._memory[:1] = [self.exposures]
        self._exposed_at = addresses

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

    @contextlib.contextmanager
    def turn(self, context: Any) -> Iterator[None]:
        """With `lock` held. Calls take turns on the GPU too, whatever their streams."""
        if self._fence is not None:
            context.follow(self._fence)
        if self._storages and context.read(_addresses_of, self._storages) != self._exposed_at:
            context.postpone_plan()
            self._follow_tables(context)
        yield
        context.flush()
        if self._fence is not None:
            context.mark(self._fence)

    def _follow_tables(self, context: Any) -> None:
        self.wait()
        try:
            self._expose(context)
            context.copy(self.features, context.upload(self._describe_features()))
        except BaseException:
            self._exposed_at = []  # so that the next turn tries again
            raise

    def wait(self) -> None:
        """Block until the GPU has finished the turns before this one."""
        if self._fence is not None:
            self._fence.wait()

    def forget_rows(self, context: Any) -> None:
        for name, array in self._metadata.items():
            context.fill_bytes(array, 0xFF if name == "tags" else 0)

    def clear(self, context: Any) -> None:
        self.forget_rows(context)
        context.fill_bytes(self.counters, 0)
