"""Requests that give nearly all of their work to one bag or one set, or very little to each bag."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable

import numpy as np

import numbakern as nk
from bench.cache.trials import WARM_UP, Prepared, reads, repeated, repeats
from bench.cache.workload import Request, Workload
from bench.harness import timers
from bench.harness.case import Calls, Trial, require
from bench.harness.setting import Setting

#: A request has this many indices for each row of `--table-rows`.
_INDICES_PER_ROW, _ONE_ROW_BAGS_PER_ROW = 0.3, 0.5
_TIMED_FROM_EMPTY = 10


def _even_request(work: Workload) -> Request:
    """Its indices are distinct."""
    pooling = work.setting.options.pooling
    count = max(round(work.rows * _INDICES_PER_ROW) // pooling, 1) * pooling
    indices = work.rng.permutation(work.rows)[np.arange(count) % work.rows]
    return Request(*map(work.setting.xp.asarray, (indices, np.arange(0, count + 1, pooling))))


def _resident(setting: Setting, table: nk.EmbeddingTable) -> nk.EmbeddingCache:
    return nk.EmbeddingCache(
        [table], device=setting.device, placement="device", on_bad_input="skip"
    )


def huge_bag(setting: Setting) -> Prepared:
    """The first bag takes all but one index of each of the others."""
    work = Workload(setting, 1, setting.options.table_rows)
    cache, even = _resident(setting, work.tables[0]), _even_request(work)
    count, bags = len(even.indices), len(even.offsets) - 1
    offsets = np.append(0, np.arange(count - bags + 1, count + 1))
    requests = Request(even.indices, setting.xp.asarray(offsets)), even
    out = setting.xp.empty((bags, work.dim), np.float32)
    ours, baseline = (functools.partial(cache.lookup, *some, out=out) for some in requests)

    def check() -> None:
        for call, request in zip((ours, baseline), requests, strict=True):
            work.check_pooled(call(), request)

    peers = {"even bags": [baseline] * repeats(setting)}
    return repeated(setting, ours, count * work.stride, check, {}, peers)


def one_set(setting: Setting) -> Prepared:
    """Every index misses, in a cache of one set and in one with room for the whole table."""
    work = Workload(setting, 1, setting.options.table_rows)
    request, options = _even_request(work), {"device": setting.device, "on_bad_input": "skip"}
    caches = [nk.EmbeddingCache(work.tables, load_factor=share, **options) for share in (0, 1)]
    ours, baseline = (functools.partial(cache.lookup, *request) for cache in caches)
    time_once = timers.events(0) if setting.is_gpu else timers.once_each(0)

    def check() -> None:
        for call in (ours, baseline):
            work.check_pooled(call(), request)

    def from_empty(contestants: dict[str, Calls]) -> dict[str, float]:
        rounds = []
        for _ in range(WARM_UP + _TIMED_FROM_EMPTY):
            for cache in caches:
                cache.reset()
            setting.wait()
            rounds.append(time_once({name: calls[:1] for name, calls in contestants.items()}))
        require(not any(cache.stats().hits for cache in caches), "an index did not miss")
        return {name: statistics.median(t[name] for t in rounds[WARM_UP:]) for name in contestants}

    nbytes = len(request.indices) * work.stride
    trial = Trial([ours], reads(setting, nbytes), check, {"spread misses": [baseline]})
    return Prepared(trial, nbytes, from_empty, {})


def one_row_bags(setting: Setting) -> Prepared:
    """The bytes are those of the FP16 rows and of the float32 result."""
    rng, rows, dim = np.random.default_rng(0), setting.options.table_rows, setting.options.dim
    values = rng.random((rows, dim), np.float32).astype(np.float16)
    cache = _resident(setting, nk.EmbeddingTable(values.view(np.uint8), "fp16", dim))
    indices = rng.integers(0, rows, round(rows * _ONE_ROW_BAGS_PER_ROW))
    request = map(setting.xp.asarray, (indices, np.arange(len(indices) + 1)))
    out = setting.xp.empty((len(indices), dim), np.float32)
    call = functools.partial(cache.lookup, *request, out=out)

    def check() -> None:
        require((setting.to_numpy(call()) == values[indices]).all(), "a row is wrong")

    return repeated(setting, call, out.size * (values.itemsize + out.itemsize), check, {}, {})


CASES: dict[str, Callable[[Setting], Prepared]] = {
    "one huge bag": huge_bag,
    "misses in one set": one_set,
    "one-row bags": one_row_bags,
}
