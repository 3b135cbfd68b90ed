"""The memory behind an `EmbeddingCache`, and the order in which calls may use it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from numbakern.cache import metadata, pages, requests, row_types
from numbakern.cache.metadata import NONE_BYTE, SET_BYTES, WAYS, State
from numbakern.cache.misses import slots_for
from numbakern.cache.storage.geometry import Geometry
from numbakern.cache.storage.placement import place_tables
from numbakern.cache.table import EmbeddingTable, storage_of
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import INT64
from numbakern.runtime.host.arrays import address_of
from numbakern.runtime.host.locks import fork_safe_lock


def _addresses_of(storages: Sequence[Any]) -> list[int]:
    return [storage.data_ptr() for storage in storages]


class Storage:
    """A cache's `state`, and the `features` that lead kernels to its tables."""

    def __init__(
        self,
        context: Any,
        geometry: Geometry,
        tables: Sequence[EmbeddingTable],
        remappings: Sequence[np.ndarray | None],
    ) -> None:
        self.device, self.geometry, self.tables = context.device, geometry, tables
        self.lock = fork_safe_lock()
        #: What keeps alive the memory that queued kernels use. The placements come first.
        self._memory: list[Any] = []
        self._fence = context.fence(self._memory) if context.is_gpu else None
        self.remappings = [None if rows is None else context.upload(rows) for rows in remappings]
        self._placed_at = self._place_tables(context)
        self._described = context.upload(self._describe_features())
        self.features = self._described.rows(len(tables), len(geometry.feature_tables))
        #: One for each table, whose indices are its stored rows.
        self.table_features = self._described.rows(0, len(tables))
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
        self._memory += self._rows, self._metadata, self.counters, self._described, self.remappings
        with self.serialized(context):
            self.clear(context)

    def _place_tables(self, context: Any) -> list[int]:
        """Give the addresses of the torch storages that tables lie in."""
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
        #: For each table, whether it is cached and memory-mapped.
        self.is_mapped = [
            key >= 0 and pages.is_mapped(data) for key, data in zip(keys, arrays, strict=True)
        ]
        self.reads_disk = any(self.is_mapped)
        for data in itertools.compress(arrays, self.is_mapped):
            pages.expect_random_reads(data)
        return addresses

    def _describe_features(self) -> np.ndarray:
        """`table_features`, and then `features`."""
        tables = np.zeros((len(self.tables), requests.FIELDS), INT64)
        for number, (fields, table) in enumerate(zip(tables, self.tables, strict=True)):
            placement = self.placements[number]
            fields[requests.FIRST_KEY] = self.geometry.first_keys[number]
            fields[requests.ROWS], fields[requests.DIM] = table.rows, table.dim
            fields[requests.ADDRESS], fields[requests.STRIDE] = placement.address, placement.stride
            fields[requests.ROW_BYTES] = placement.row_bytes
            fields[requests.ROW_TYPE] = row_types.NAMES.index(table.row_type)
            if self.is_mapped[number]:
                fields[requests.MAPPED_ADDRESS] = address_of(table.data)
                fields[requests.MAPPED_STRIDE] = table.data.strides[0]
                fields[requests.MAPPED_BYTES] = row_types.row_bytes(table.row_type, table.dim)
        features = tables[self.geometry.feature_tables]
        features[1:, requests.COLUMN] = features[:-1, requests.DIM].cumsum()
        for fields, number in zip(features, self.geometry.feature_tables, strict=True):
            if (remapping := self.remappings[number]) is not None:
                fields[requests.ROWS] = remapping.size
                fields[requests.REMAPPING] = remapping.address
                fields[requests.IS_REMAPPING_WIDE] = remapping.dtype == INT64
        return np.vstack([tables, features])

    def has_moved(self, context: Any) -> bool:
        """Whether torch has moved a table since it was placed."""
        storages = self._storages
        return bool(storages and context.read(_addresses_of, storages) != self._placed_at)

    def follow(self, context: Any) -> None:
        """Order this call's work on the GPU after that of the calls before."""
        if self._fence is not None:
            context.follow(self._fence)

    @contextlib.contextmanager
    def serialized(self, context: Any) -> Iterator[None]:
        """With `lock` held. It also orders calls on the GPU, whatever their streams."""
        self.follow(context)
        if self.has_moved(context):
            context.postpone_plan()
            self._place_moved_tables(context)
        yield
        context.flush()
        if self._fence is not None:
            context.mark(self._fence)

    def _place_moved_tables(self, context: Any) -> None:
        self.wait()
        self._placed_at = []  # so that, after a failure, the next call tries again
        addresses = self._place_tables(context)
        context.copy(self._described, context.upload(self._describe_features()))
        self._placed_at = addresses

    def wait(self) -> None:
        """Block until the GPU has finished the calls before this one."""
        if self._fence is not None:
            self._fence.wait()

    def download_metadata(self, context: Any) -> dict[str, np.ndarray]:
        """Copies of the bytes of the tags, the stamps and any uses."""
        names = [name for name in ("tags", "stamps", "uses") if name in self._metadata]
        return {name: context.download(self._metadata[name]).copy() for name in names}

    def clear(self, context: Any) -> None:
        for name, array in self._metadata.items():
            context.fill_bytes(array, NONE_BYTE if name == "tags" else 0)
        context.fill_bytes(self.counters, 0)
