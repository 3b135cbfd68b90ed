"""The sharded cache's arguments, and its calls that concern one rank alone."""

from __future__ import annotations

import dataclasses
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numbakern.cache import CacheStats, EmbeddingCache, EmbeddingTable, pool
from numbakern.cache.requests import batch_of
from numbakern.cache.row_lists import read_remappings, read_rows_by_table
from numbakern.cache.storage.geometry import check_list
from numbakern.cache.table import is_writable
from numbakern.distributed.collectives import Group
from numbakern.distributed.exchange import Exchange, Request
from numbakern.distributed.messages import POOLED, UNPOOLED
from numbakern.distributed.route import Router
from numbakern.distributed.sharding import Block, Sharding, check_same, table_formats
from numbakern.runtime.dtypes import FLOAT32, FLOATS, INT64, INTEGERS
from numbakern.runtime.host import dynamo
from numbakern.runtime.host.arrays import is_torch
from numbakern.runtime.host.buffer import Array
from numbakern.runtime.host.checks import (
    check_choice,
    check_integer,
    check_ndim,
    check_shape,
    parse_dtype,
)
from numbakern.runtime.host.dispatch import context_on, to_host
from numbakern.runtime.host.output import Output

#: A smaller group has nothing to send, and calls its cache directly.
_FEWEST_TO_EXCHANGE = 2


@dataclasses.dataclass(frozen=True)
class ShardedCacheStats(CacheStats):
    """One rank's counts. `bad_inputs` are of its own requests, and the rest of its own rows."""

    #: To other ranks: headers, indices, weights and partial sums.
    bytes_sent: int


def _blocks_of(local_tables: Any) -> list[Block]:
    tables = check_list("local_tables", local_tables, "EmbeddingTable or None")
    for table in tables:
        if table is not None and not isinstance(table, EmbeddingTable):
            raise TypeError(
                f"local_tables holds a {type(table).__name__}; expected EmbeddingTable or None"
            )
    return [table and (table.rows, table.dim, table.row_type) for table in tables]


class ShardedEmbeddingCache:
    """One rank's part of a cache whose tables are shared out among a `torch.distributed` group.

    Every rank makes one, and then calls `lookup` and `prefetch` as often as the others, each with
    its own request. An error in one rank's arguments is raised on all.

    Args:
        local_tables: For each table, this rank's block of its rows, or None. A whole table is its
            blocks in order of rank.
        group: By default, all ranks.
        **options: As `EmbeddingCache` takes them for the whole tables. `load_factor` and
            `capacity_bytes` size this rank's cache.
    """

    def __init__(
        self, local_tables: Sequence[EmbeddingTable | None], *, group: Any = None, **options: Any
    ) -> None:
        self._group = ranks = Group(group)
        blocks = ranks.gather(ranks.together(lambda: _blocks_of(local_tables)))
        feature_tables = ranks.together(lambda: self._check_options(blocks, options))
        agreed = ranks.gather((feature_tables, secrets.randbits(31)))
        check_same("feature_table_map", {rank: some for rank, (some, _) in enumerate(agreed)})
        self._sharding = Sharding(blocks, feature_tables, ranks.rank)
        ranks.together(lambda: self._build(local_tables, agreed[0][1], **options))

    def _check_options(self, blocks: list[list[Block]], options: dict[str, Any]) -> list[int]:
        """Give each feature's table. A rank that holds no rows checks as much as the others."""
        formats = table_formats(blocks)
        EmbeddingCache.estimate_nbytes([(0, *some) for some in formats], **options)
        on_bad_input = options.get("on_bad_input", "raise")
        self._raises = check_choice("on_bad_input", on_bad_input, ("raise", "skip")) == "raise"
        self._device = context_on(options.get("device", "cpu")).device
        if self._group.size >= _FEWEST_TO_EXCHANGE:
            self._group.check_device(self._device)
        given = options.get("feature_table_map")
        return list(range(len(formats))) if given is None else [int(some) for some in given]

    def _build(self, tables: Sequence[Any], cache_id: int, **options: Any) -> None:
        self._tables = tuple(tables)
        self._cache: EmbeddingCache | None = None
        self._exchange: Exchange | None = None
        if self._group.size < _FEWEST_TO_EXCHANGE:
            self._cache = EmbeddingCache(tables, **options)
            return
        sharding, own = self._sharding, self._sharding.own_tables
        remappings = read_remappings(options.pop("index_remapping", None), sharding.whole_tables)
        if not isinstance(placement := options.get("placement", "cache"), str):
            options["placement"] = [str(placement[number]) for number in own]
        features = np.take(sharding.feature_tables, sharding.own_features)
        # Requests are checked where they are made.
        options |= {"feature_table_map": np.searchsorted(own, features), "on_bad_input": "skip"}
        if own:
            self._cache = EmbeddingCache([tables[number] for number in own], **options)
        with context_on(self._device) as context:
            router = Router(context, sharding, remappings)
        self._exchange = Exchange(self._group, router, self._cache, cache_id, self._raises)

    @property
    def device(self) -> str:
        """Where this rank's cache is: "cpu", or "cuda:" and a GPU's number."""
        return self._device

    @property
    def nbytes(self) -> int:
        """The `nbytes` of this rank's cache."""
        return self._cache.nbytes if self._cache else 0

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
        """`EmbeddingCache.lookup` of the whole tables. Every rank must call this or `prefetch`.

        A rank with nothing to ask passes ``[], [0]``.
        """
        if self._exchange is None and self._cache:
            return self._cache.lookup(
                indices, offsets, mode=mode, weights=weights, dtype=dtype, out=out
            )

        def read_request(context: Any) -> Request:
            dims, final = self._sharding.dims, parse_dtype("dtype", dtype, FLOATS)
            code, means = pool.parse_mode(mode, len(dims))
            request = self._read_bags(context, indices, offsets)
            factors = None if weights is None else context.small("weights", weights, FLOATS)
            if factors is not None:
                check_shape("weights", factors, request.indices.shape)
            if code != pool.UNPOOLED:
                is_mean = [code == pool.MEAN or bool(means >> at & 1) for at in range(len(dims))]
                output = Output(context, out, (request.batch, int(dims.sum())), final, FLOAT32)
                return Request(*request[:3], POOLED, factors, is_mean, output)
            if len(widths := sorted(set(dims.tolist()))) > 1:
                raise ValueError(f"mode is 'none' with dims {widths}; expected one dim for all")
            output = Output(context, out, (request.indices.size, widths[0]), final, FLOAT32)
            return request._replace(kind=UNPOOLED, output=output)

        return self._run(indices, offsets, read_request)

    def prefetch(self, indices: Array, offsets: Array) -> None:
        """Have the owners fetch the rows of a later `lookup`. Every rank must call either."""
        if self._exchange is None and self._cache:
            self._cache.prefetch(indices, offsets)
        else:
            self._run(indices, offsets, lambda context: self._read_bags(context, indices, offsets))

    def _run(self, indices: Array, offsets: Array, read_request: Callable[[Any], Request]) -> Array:
        # torch.compile must not look inside, where it would take addresses for constants.
        if dynamo.is_loaded() and dynamo.is_tracing():
            return dynamo.between_graphs(self._run)(indices, offsets, read_request)
        assert self._exchange is not None
        with context_on(self._device, is_torch(indices) or is_torch(offsets)) as context:
            return self._exchange.run(context, lambda: read_request(context))

    def _read_bags(self, context: Any, indices: Array, offsets: Array) -> Request:
        buffers = []
        for name, value in (("indices", indices), ("offsets", offsets)):
            buffers.append(context.small(name, value, INTEGERS))
            check_ndim(name, buffers[-1], 1)
        batch = batch_of(buffers[1].size, len(self._sharding.dims))
        return Request(buffers[0], buffers[1], batch)

    def local_rows(self, table_number: int) -> range:
        """The rows of a table that this rank holds."""
        bounds, rank = self._sharding.bounds, self._group.rank
        number = check_integer("table_number", table_number, 0, len(bounds) - 1)
        return range(bounds[number, rank], bounds[number, rank + 1])

    def _in_own_block(self, table_number: int, rows: Array) -> np.ndarray:
        held, rows = self.local_rows(table_number), to_host("rows", rows, INTEGERS).astype(INT64)
        check_ndim("rows", rows, 1)
        if (is_bad := (rows < held.start) | (rows >= held.stop)).any():
            raise IndexError(
                f"rows[{is_bad.argmax()}] is {rows[is_bad.argmax()]}; expected a row of table "
                f"{table_number} that rank {self._group.rank} holds, in {held}"
            )
        return rows - held.start

    def update(self, table_number: int, rows: Array, values: Array) -> None:
        """`EmbeddingCache.update` of some of `local_rows`. Other ranks take no part."""
        rows = self._in_own_block(table_number, rows)
        if self._cache and table_number in (own := self._sharding.own_tables):
            if not is_writable(self._tables[table_number]):
                raise ValueError(f"table {table_number} is read-only; expected writable data")
            self._cache.update(own.index(table_number), rows, values)

    def invalidate(self, table_number: int, rows: Array) -> None:
        """`EmbeddingCache.invalidate` of some of `local_rows`. Other ranks take no part."""
        rows = self._in_own_block(table_number, rows)
        if self._cache and table_number in (own := self._sharding.own_tables):
            self._cache.invalidate(own.index(table_number), rows)

    def hot_rows(self) -> list[np.ndarray]:
        """`EmbeddingCache.hot_rows` of this rank's cache. Other ranks take no part."""
        lists = [np.empty(0, INT64) for _ in self._sharding.bounds]
        if self._cache:
            for number, rows in zip(self._sharding.own_tables, self._cache.hot_rows(), strict=True):
                lists[number] = rows + self.local_rows(number).start
        return lists

    def warm(self, rows: Sequence[Array | None]) -> None:
        """`EmbeddingCache.warm` with those rows that this rank holds. Other ranks take no part."""
        lists, own_lists = list(read_rows_by_table("rows", rows, self._sharding.whole_tables)), []
        for number in self._sharding.own_tables:
            held, some = self.local_rows(number), lists[number]
            some = np.empty(0, INT64) if some is None else some - held.start
            own_lists.append(some[(some >= 0) & (some < len(held))])
        if self._cache:
            self._cache.warm(own_lists)

    def stats(self) -> ShardedCacheStats:
        """This rank's counts so far. Other ranks take no part."""
        stats = self._cache.stats() if self._cache else CacheStats(0, 0, 0, 0)
        if self._exchange:
            stats = dataclasses.replace(stats, bad_inputs=self._exchange.bad_inputs)
        return ShardedCacheStats(**vars(stats), bytes_sent=self._group.bytes_sent)

    def reset(self) -> None:
        """Empty this rank's cache and zero its statistics. Other ranks take no part."""
        self._group.bytes_sent = 0
        if self._exchange:
            self._exchange.bad_inputs = 0
        if self._cache:
            self._cache.reset()
