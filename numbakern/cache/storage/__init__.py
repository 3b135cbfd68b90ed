"""The memory behind an `EmbeddingCache`, and the order in which calls may use it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from numbakern.cache import metadata, requests, row_types
from numbakern.cache.metadata import NONE_BYTE, SET_BYTES, WAYS, State
from numbakern.cache.misses import slots_for
from numbakern.cache.storage.geometry import Geometry
from numbakern.cache.storage.placement import place_tables
from numbakern.cache.table import EmbeddingTable, storage_of
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import INT64
from numbakern.runtime.host.locks import fork_safe_lock


def _addresses_of(storages: Sequence[Any]) -> list[int]:
    return [storage.data_ptr() for storage in storages]


class Storage:
    """A cache's `state`, and the `features` that lead kernels to its tables."""

    def __init__(self, context: Any, geometry: Geometry, tables: Sequence[EmbeddingTable]) -> None:
        self.device, self.geometry, self.tables = context.device, geometry, tables
        self.lock = fork_safe_lock()
        #: What keeps alive the memory that queued kernels use. The placements come first.
        self._memory: list[Any] = []
        self._fence = context.fence(self._memory) if context.is_gpu else None
        self._place_tables(context)
        self.features = context.upload(self._describe_features())
        self._metadata = {
            name: context.aligned_bytes(geometry.sets * size)
            for name, size in SET_BYTES[geometry.policy].items()
        }
        self._rows = context.aligned_bytes(geometry.sets * WAYS * geometry.slot_bytes)
        self.counters = context.empty((metadata.COUNTERS,), INT64)
        self.state = State(
            slots_for(self._rows.address, geometry.slot_bytes, geometry.keys),
            geometry.sets,
            self.counters.address,
            **dict.fromkeys(SET_BYTES["lfu"], nl.ABSENT)
            | {name: buffer.address for name, buffer in self._metadata.items()},
        )
        self._memory += self._rows, self._metadata, self.counters, self.features
        with self.serialized(context):
            self.clear(context)

    def _place_tables(self, context: Any) -> None:
        #: The torch storages that tables lie in, and where each was.
        self._storages = list(
            {id(s): s for t in self.tables if (s := storage_of(t)) is not None}.values()
        )
        addresses = _addresses_of(self._storages)
        sizes = [row_types.row_bytes(table.row_type, table.dim) for table in self.tables]
        arrays, keys = [table.data for table in self.tables], self.geometry.first_keys
        self.placements = place_tables(context, arrays, sizes, [key < 0 for key in keys])
        #: The first key and the unpadded rows of each table that only the host can read.
        self.staged = [
            (key, data[:, :size])
            for key, data, size, placement in zip(keys, arrays, sizes, self.placements, strict=True)
            if context.is_gpu and not placement.stride
        ]
        self._memory[:1] = [self.placements]
        self._placed_at = addresses

    def _describe_features(self) -> np.ndarray:
        features, column = np.empty((len(self.geometry.feature_tables), requests.FIELDS), INT64), 0
        for feature, number in zip(features, self.geometry.feature_tables, strict=True):
            table, placement = self.tables[number], self.placements[number]
            feature[requests.FIRST_KEY] = self.geometry.first_keys[number]
            feature[requests.ROWS], feature[requests.DIM] = table.rows, table.dim
            feature[requests.ADDRESS], feature[requests.STRIDE] = (
                placement.address,
                placement.stride,
            )
            feature[requests.ROW_BYTES] = placement.row_bytes
            feature[requests.ROW_TYPE] = row_types.NAMES.index(table.row_type)
            feature[requests.COLUMN] = column
            column += table.dim
        return features

    @contextlib.contextmanager
    def serialized(self, context: Any) -> Iterator[None]:
        """With `lock` held. It also orders calls on the GPU, whatever their streams."""
        if self._fence is not None:
            context.follow(self._fence)
        if self._storages and context.read(_addresses_of, self._storages) != self._placed_at:
            context.postpone_plan()
            self._place_moved_tables(context)
        yield
        context.flush()
        if self._fence is not None:
            context.mark(self._fence)

    def _place_moved_tables(self, context: Any) -> None:
        self.wait()
        try:
            self._place_tables(context)
            context.copy(self.features, context.upload(self._describe_features()))
        except BaseException:
            self._placed_at = []  # so that the next call tries again
            raise

    def wait(self) -> None:
        """Block until the GPU has finished the calls before this one."""
        if self._fence is not None:
            self._fence.wait()

    def clear(self, context: Any) -> None:
        for name, array in self._metadata.items():
            context.fill_bytes(array, NONE_BYTE if name == "tags" else 0)
        context.fill_bytes(self.counters, 0)
