"""Pooled lookups through a cache on the device: probe, populate, and then pool."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numbakern.cache import metadata, pipeline, row_lists
from numbakern.cache.backends import BACKENDS
from numbakern.cache.pool import (
    BY_FEATURE,
    UNPOOLED,
    Pooling,
    launch_store_means,
    means_bytes,
    parse_mode,
)
from numbakern.cache.requests import batch_of
from numbakern.cache.storage.geometry import check_list, make_geometry
from numbakern.cache.storage.updates import new_storage, write_through
from numbakern.cache.table import EmbeddingTable, is_writable
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOAT64, FLOATS, INTEGERS, computed_as
from numbakern.runtime.host.arrays import is_torch
from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.checks import (
    check_choice,
    check_integer,
    check_ndim,
    check_shape,
    parse_dtype,
)
from numbakern.runtime.host.context import Context
from numbakern.runtime.host.dispatch import context_on, to_host
from numbakern.runtime.host.output import Output
from numbakern.runtime.host.plans import new_plans, planned_for
from numbakern.runtime.host.tracing import trace_of

_STATS = metadata.HITS, metadata.MISSES, metadata.ROWS_FETCHED, metadata.BAD_INPUTS


@dataclass(frozen=True)
class CacheStats:
    """Counts since the cache was made or reset.

    An occurrence of an index in `lookup` is a hit if its row was in the cache as that call began.
    """

    hits: int
    misses: int
    rows_fetched: int
    bad_inputs: int

    @property
    def hit_rate(self) -> float:
        """The share of hits and misses that were hits, or 0 without any."""
        return self.hits / (self.hits + self.misses or 1)


class EmbeddingCache:
    """Serves `tables`, which stay in host memory, through a cache of rows on `device`.

    Args:
        policy: "lru" replaces the rows that were used longest ago, and "lfu" those used least
            often of late.
        load_factor: The share of the cached tables' rows that the cache holds.
        capacity_bytes: Overrides `load_factor`, and bounds rows and metadata together.
        placement: "cache", or "device" for a table that lives whole there; or one for each table.
        feature_table_map: The table that each feature reads. By default, feature i reads table i.
        on_bad_input: "raise" raises `IndexError` for an index and `ValueError` for offsets, and on
            a GPU waits for the check. "skip" never waits: it skips or clamps them, and counts them.
        index_remapping: For each table, None or an array that gives each index its row, or -1 if
            that was pruned. Only `lookup` and `prefetch` use it: other methods name stored rows.

    Example:
        >>> table = EmbeddingTable.from_float(np.float32([[1], [10], [100]]), "fp32")
        >>> EmbeddingCache([table]).lookup([0, 2, 1], [0, 2, 3]).tolist()
        [[101.0], [10.0]]
    """

    def __init__(
        self,
        tables: Sequence[EmbeddingTable],
        *,
        device: Any = "cpu",
        policy: str = "lru",
        load_factor: float = 0.2,
        capacity_bytes: int | None = None,
        placement: str | Sequence[str] = "cache",
        feature_table_map: Sequence[int] | None = None,
        on_bad_input: str = "raise",
        index_remapping: Sequence[Array | None] | None = None,
    ) -> None:
        self._tables = tuple(check_list("tables", tables, "EmbeddingTable"))
        for table in self._tables:
            if not isinstance(table, EmbeddingTable):
                raise TypeError(f"tables holds a {type(table).__name__}; expected EmbeddingTable")
        shapes = [(table.rows, table.dim, table.row_type) for table in self._tables]
        self._geometry = make_geometry(
            shapes, policy, load_factor, capacity_bytes, placement, feature_table_map
        )
        self._raises = check_choice("on_bad_input", on_bad_input, ("raise", "skip")) == "raise"
        dims = [self._tables[number].dim for number in self._geometry.feature_tables]
        self._dims, self._columns, self._features = sorted(set(dims)), sum(dims), len(dims)
        self._row_types = {table.row_type for table in self._tables}
        remappings = row_lists.read_remappings(index_remapping, self._tables)
        with context_on(device) as context:
            self._device = context.device
            self._storage = new_storage(context, self._geometry, self._tables, remappings)
        self._options: dict[str, Any] = {
            "device": self._device,
            "policy": policy,
            "load_factor": load_factor,
            "capacity_bytes": capacity_bytes,
            "placement": ["device" if key < 0 else "cache" for key in self._geometry.first_keys],
            "feature_table_map": self._geometry.feature_tables,
            "on_bad_input": on_bad_input,
            "index_remapping": remappings,
        }
        self._plans = new_plans()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle has the same tables and options, and starts empty."""
        return functools.partial(EmbeddingCache, **self._options), (self._tables,)

    @staticmethod
    def estimate_nbytes(
        shapes: Sequence[tuple[int, int, str]],
        *,
        device: Any = "cpu",
        policy: str = "lru",
        load_factor: float = 0.2,
        capacity_bytes: int | None = None,
        placement: str | Sequence[str] = "cache",
        feature_table_map: Sequence[int] | None = None,
        on_bad_input: str = "raise",
        index_remapping: Sequence[Array | None] | None = None,
    ) -> int:
        """The `nbytes` of a cache of tables with these ``(rows, dim, row_type)``, on any device."""
        return make_geometry(
            shapes, policy, load_factor, capacity_bytes, placement, feature_table_map
        ).nbytes

    @property
    def nbytes(self) -> int:
        """The size of the cache's rows and their metadata, without "device" tables or maps."""
        return self._geometry.nbytes

    @property
    def device(self) -> str:
        """Where the cache is: "cpu", or "cuda:" and a GPU's number."""
        return self._device

    @planned_for("self")
    def lookup(
        self,
        indices: Array,
        offsets: Array,
        *,
        mode: str | Sequence[str] = "sum",
        weights: Array | None = None,
        dtype: Any = "float32",
        out: Array | None = None,
    ) -> Array:
        """Pool each bag's rows, fetching those that the cache lacks.

        Bags are feature-major: with a batch of B, bag ``f * B + b`` is
        ``indices[offsets[f * B + b]:offsets[f * B + b + 1]]``. Index -1 adds nothing. `weights`
        multiply the rows. "sum" and "mean" give ``[B, total dim]``, as does a list with one of them
        for each feature; "none" gives ``[len(indices), dim]`` and ignores `weights`.
        """
        (code, means), dtype = parse_mode(mode, self._features), parse_dtype("dtype", dtype, FLOATS)
        if code == UNPOOLED and len(self._dims) > 1:
            raise ValueError(f"mode is 'none' with dims {self._dims}; expected one dim for all")
        with self._context(indices, offsets) as context:
            indices, offsets, batch = self._read_bags(context, indices, offsets)
            if weights is not None:
                weights = context.small("weights", weights, FLOATS)
                check_shape("weights", weights, indices.shape)
            shape = (indices.size, self._dims[0]) if code == UNPOOLED else (batch, self._columns)
            bags = indices.size if code == UNPOOLED else offsets.size - 1
            output = Output(
                context, out, shape, dtype, computed_as(dtype), (indices, offsets, weights)
            )
            storage, backend, widest = self._storage, BACKENDS[context], self._dims[-1]
            skipped = means_bytes(self._features)
            size = skipped + backend.pool_bytes(indices.size, bags, widest, code)
            args, spare = pipeline.begin(
                context, storage, storage.features, indices, offsets, batch, size
            )
            with context.holding(storage.lock), storage.serialized(context):
                if self._raises:
                    pipeline.refuse_bad_input(context, storage, args, indices, offsets)
                counted = args._replace(updates_stats=1)
                _staged = pipeline.probe_and_populate(context, storage, counted, self._raises)
                if bags:
                    factors = nl.ABSENT if weights is None or code == UNPOOLED else weights
                    pooling = Pooling(factors, nl.floats(output.target), shape[1], code, spare)
                    if code == BY_FEATURE:
                        launch_store_means(context, spare, means, self._features)
                    backend.launch_pool(
                        context, args, pooling, bags, widest, self._row_types, spare + skipped
                    )
            return output.deliver()

    @planned_for("self")
    def prefetch(self, indices: Array, offsets: Array) -> None:
        """Fetch the rows of a later `lookup`. In the statistics, only `rows_fetched` counts."""
        with self._context(indices, offsets) as context:
            indices, offsets, batch = self._read_bags(context, indices, offsets)
            storage = self._storage
            args, _ = pipeline.begin(context, storage, storage.features, indices, offsets, batch)
            with context.holding(storage.lock), storage.serialized(context):
                if self._raises:
                    pipeline.refuse_bad_input(context, storage, args, indices, offsets)
                _staged = pipeline.probe_and_populate(context, storage, args, self._raises)

    def update(self, table_number: int, rows: Array, values: Array) -> None:
        """Set these rows of a table to the floats `values`, ``[len(rows), dim]``.

        It writes `table.data`, and every copy in any cache of that table. Of a row that is named
        twice, the last values stay. On a GPU, this waits for earlier calls.
        """
        number = check_integer("table_number", table_number, 0, len(self._tables) - 1)
        table = self._tables[number]
        if not is_writable(table):
            raise ValueError(f"table {number} is read-only; expected writable data")
        with self._context(rows, values) as context:
            _refuse_capture(context, "update is called", "it before or after")
        rows = row_lists.read_rows("rows", rows, number, table)
        values = to_host("values", values, FLOATS)
        check_shape("values", values, (len(rows), table.dim))
        values = values.astype(FLOAT64) if values.dtype.kind == "i" else values
        data = EmbeddingTable.from_float(values, table.row_type, row_alignment=1).data
        distinct, last = np.unique(rows[::-1], return_index=True)
        write_through(table, distinct, data[::-1][last])

    def invalidate(self, table_number: int, rows: Array) -> None:
        """Take note that these rows of `table.data` were changed, as by another process.

        Every cache of that table serves the new rows from now on. On a GPU, this waits for earlier
        calls.
        """
        number = check_integer("table_number", table_number, 0, len(self._tables) - 1)
        with self._context(rows, None) as context:
            _refuse_capture(context, "invalidate is called", "it before or after")
        table = self._tables[number]
        write_through(table, np.unique(row_lists.read_rows("rows", rows, number, table)), None)

    def hot_rows(self) -> list[np.ndarray]:
        """For each table, the rows that the cache holds, as int64 in host memory.

        The most recent come first, or under "lfu" the most used. On a GPU, this waits for earlier
        calls.
        """
        storage = self._storage
        with context_on(self._device) as context, storage.lock, storage.serialized(context):
            _refuse_capture(context, "hot_rows is called", "it before or after")
            arrays = storage.download_metadata(context)
            now = context.download(storage.counters).item(metadata.CLOCK)
        return row_lists.cached_rows(self._geometry, self._tables, arrays, now)

    def warm(self, rows: Sequence[Array | None]) -> None:
        """Fetch rows such as `hot_rows` gives: an array, or None, for each table.

        If not all fit, those early in the arrays are preferred. In the statistics, only
        `rows_fetched` counts.
        """
        storage = self._storage
        with context_on(self._device) as context:
            _refuse_capture(context, "warm is called", "it before or after")
        lists = list(row_lists.read_rows_by_table("rows", rows, self._tables))
        for request in row_lists.warming_requests(self._geometry, self._tables, lists):
            with context_on(self._device) as context:
                indices, offsets = map(context.upload, request)
                args, _ = pipeline.begin(
                    context, storage, storage.table_features, indices, offsets, 1
                )
                with storage.lock, storage.serialized(context):
                    _staged = pipeline.probe_and_populate(context, storage, args, is_checked=False)

    def stats(self) -> CacheStats:
        """The counts so far. On a GPU, this waits for earlier calls."""
        with (
            context_on(self._device) as context,
            self._storage.lock,
            self._storage.serialized(context),
        ):
            counters = context.download(self._storage.counters).tolist()
        return CacheStats(*(counters[at] for at in _STATS))

    def reset(self) -> None:
        """Empty the cache and zero its statistics."""
        with (
            context_on(self._device) as context,
            self._storage.lock,
            self._storage.serialized(context),
        ):
            self._storage.clear(context)

    def _context(self, indices: Array, offsets: Array) -> Context:
        for_torch = is_torch(indices) or is_torch(offsets)
        return context_on(self._device, for_torch, trace_of(indices, offsets))

    def _read_bags(
        self, context: Context, indices: Array, offsets: Array
    ) -> tuple[Buffer, Buffer, int]:
        indices = context.small("indices", indices, INTEGERS)
        offsets = context.small("offsets", offsets, INTEGERS)
        check_ndim("indices", indices, 1)
        check_ndim("offsets", offsets, 1)
        batch = batch_of(offsets.size, self._features)
        if self._raises:
            _refuse_capture(context, "on_bad_input is 'raise'", "'skip', which never waits")
        if self._storage.staged:
            _refuse_capture(context, "a table is memory-mapped", "tables that the GPU can read")
        return indices, offsets, batch


def _refuse_capture(context: Context, what: str, expected: str) -> None:
    if context.is_capturing:
        raise ValueError(f"{what} during graph capture; expected {expected}")
