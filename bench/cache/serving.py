"""The cases of `EmbeddingCache`."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

import numbakern as nk
from bench.cache.ops import steps_before_pooling
from bench.cache.trials import (
    TIMED,
    WARM_UP,
    Bags,
    Prepared,
    in_sequence,
    reads,
    repeated,
    repeating,
    repeats,
)
from bench.cache.workload import Request, Workload
from bench.harness import timers
from bench.harness.case import Calls, Trial, require
from bench.peers.cpu_pooling import pooling_peers

_SMALL_INDICES, _SMALL_REQUESTS = 5000, 1000
#: A trace is replayed in requests of this many bags, of this many indices.
TRACE_BATCH, _TRACE_POOLING = 50, 20


def _lookups(work: Workload, cache: nk.EmbeddingCache, requests: list[Request]) -> Calls:
    batch = (len(requests[0].offsets) - 1) // len(work.tables)
    out = work.setting.xp.empty((batch, len(work.tables) * work.dim), np.float32)
    return [functools.partial(cache.lookup, *request, out=out) for request in requests]


def all_hits(work: Workload, bags: Bags) -> Prepared:
    cache, (request,), details = work.cache("lru"), bags.requests(work, 1), {}
    (call,) = _lookups(work, cache, [request])

    def check() -> None:
        cache.prefetch(*request)
        work.check_pooled(call(), request)
        details["miss rate"] = 1 - cache.stats().hit_rate

    peers = steps_before_pooling(work, request)
    return repeated(work.setting, call, request.indices.size * work.stride, check, details, peers)


def _replay(work: Workload, cache: nk.EmbeddingCache, requests: list[Request]) -> Prepared:
    """From an empty cache. A first run finds the miss rate and the mean bytes fetched."""
    calls = _lookups(work, cache, requests)
    for call in calls:
        pooled = call()
    stats = cache.stats()

    def check() -> None:
        work.check_pooled(pooled, requests[-1])
        require(stats.rows_fetched > 0, "nothing was admitted")
        cache.reset()

    nbytes = stats.rows_fetched * work.stride // len(calls)
    return in_sequence(work.setting, calls, nbytes, check, 1 - stats.hit_rate, {})


def new_requests(work: Workload, bags: Bags, policy: str, is_zipf: bool) -> Prepared:
    return _replay(work, work.cache(policy), bags.requests(work, WARM_UP + TIMED, is_zipf))


def small_requests(work: Workload, bags: Bags) -> Prepared:
    """Zipf requests of about 5,000 indices, each waited for."""
    pooling = min(bags.pooling, 10)
    small = Bags(max(_SMALL_INDICES // (len(work.tables) * pooling), 1), pooling, bags.is_varied)
    requests = small.requests(work, WARM_UP + _SMALL_REQUESTS, is_zipf=True)
    prepared = _replay(work, work.cache("lru"), requests)
    return prepared._replace(timer=timers.latencies(WARM_UP, work.setting.wait, prepared.details))


def resident(work: Workload, bags: Bags) -> Prepared:
    setting = work.setting
    cache = nk.EmbeddingCache(
        work.tables, device=setting.device, placement="device", on_bad_input="skip"
    )
    requests = bags.requests(work, max(repeats(setting), 16))
    ours, peers = _lookups(work, cache, requests), pooling_peers(work, requests)

    def check() -> None:
        for who, calls in {"numbakern": ours, **peers}.items():
            work.check_pooled(calls[0](), requests[0], who)

    nbytes = requests[0].indices.size * work.stride
    return Prepared(
        Trial(ours, reads(setting, nbytes), check, peers), nbytes, repeating(setting), {}
    )


def trace(work: Workload, ids: np.ndarray, policy: str, load_factor: float) -> Prepared:
    xp, size = work.setting.xp, TRACE_BATCH * _TRACE_POOLING
    offsets = np.arange(0, size + 1, _TRACE_POOLING)
    requests = [
        Request(xp.asarray(some), xp.asarray(offsets.clip(0, len(some))))
        for some in np.split(ids, range(size, len(ids), size))
    ]
    if len(requests) <= WARM_UP:
        raise ValueError(f"--trace has {len(ids)} accesses; expected over {WARM_UP * size}")
    return _replay(work, work.cache(policy, load_factor), requests)


CASES: dict[str, Callable[[Workload, Bags], Prepared]] = {
    "serve all hits": all_hits,
    **{
        f"serve {policy} {name}": functools.partial(
            new_requests, policy=policy, is_zipf=name == "zipf"
        )
        for policy in ("lru", "lfu")
        for name in ("uniform", "zipf")
    },
    "serve small": small_requests,
}
