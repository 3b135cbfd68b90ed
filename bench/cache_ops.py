"""The cases of FBGEMM's ops."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import numbakern as nk
from bench import timers
from bench.cache_trials import TIMED, WARM_UP, Bags, Prepared, in_sequence, repeated
from bench.cache_workload import Workload
from bench.harness import require
from tests.cache.fbgemm_model import State

_CHECKED_KEYS = 200
_TAG_BYTES = 32 * 8


def _keys(work: Workload, state: State, bags: Bags, count: int, is_zipf: bool = False) -> list[Any]:
    requests = bags.requests(work, count, is_zipf)
    return [nk.cache.linearize_cache_indices(state.cumsum, *request) for request in requests]


def _empty(state: State) -> None:
    for array, value in ((state.tags, -1), (state.lru, 0), (state.lfu, 0)):
        array.fill(value)


def _check_slots(work: Workload, state: State, keys: Any, slots: Any) -> None:
    """Keys that were found have their tags and their rows, and the others are in no way."""
    to_numpy, step = work.setting.to_numpy, max(len(keys) // _CHECKED_KEYS, 1)
    keys, slots, tags = (
        to_numpy(keys)[::step],
        to_numpy(slots)[::step],
        to_numpy(state.tags).ravel(),
    )
    require((np.isin(keys, tags) == (slots >= 0)).all(), "the lookup disagrees with the tags")
    require((slots >= 0).any(), "nothing was admitted")
    for key, slot in zip(keys[slots >= 0], slots[slots >= 0], strict=True):
        row = work.tables[key // work.rows].data[key % work.rows]
        is_right = tags[slot] == key and (to_numpy(state.cached[int(slot)]) == row).all()
        require(is_right, "a slot holds the wrong row")


def linearize(work: Workload, bags: Bags, in_graph: bool = False) -> Prepared:
    setting, state, (request,) = work.setting, work.fbgemm_state(), bags.requests(work, 1)
    out = setting.xp.empty(request.indices.shape, np.int64) if in_graph else None
    call = functools.partial(nk.cache.linearize_cache_indices, state.cumsum, *request, out=out)

    def check() -> None:
        indices, offsets, cumsum = map(setting.to_numpy, (*request, state.cumsum))
        firsts = cumsum[:-1].repeat(np.diff(offsets[:: bags.batch]))
        expected = np.where(firsts < 0, state.total, firsts + indices)
        require((setting.to_numpy(call()) == expected).all(), "linearize gave the wrong keys")

    prepared = repeated(setting, call, 2 * request.indices.nbytes, check, {})
    return prepared._replace(timer=timers.graph(50, 11)) if in_graph else prepared


def unique(work: Workload, bags: Bags) -> Prepared:
    setting, state = work.setting, work.fbgemm_state()
    (keys,) = _keys(work, state, bags, 1)
    call = functools.partial(nk.cache.get_unique_indices, keys, state.total, False)

    def check() -> None:
        found, length, _ = call()
        is_right = np.array_equal(
            setting.to_numpy(found)[: length.item()], np.unique(setting.to_numpy(keys))
        )
        require(is_right, "get_unique_indices gave the wrong keys")

    return repeated(setting, call, keys.nbytes, check, {})


def all_hits(work: Workload, bags: Bags, policy: str, only_looks_up: bool = False) -> Prepared:
    """The last of a run of uniform requests, repeated. The run fills the cache."""
    setting, state, stamps = work.setting, work.fbgemm_state(), iter(range(1, 2**62))
    for keys in _keys(work, state, bags, WARM_UP + TIMED):
        state.populate(policy, keys, next(stamps))
    look_up = functools.partial(nk.cache.lxu_cache_lookup, keys, state.tags, state.total)
    call = look_up if only_looks_up else lambda: state.populate(policy, keys, next(stamps))
    details: dict[str, float] = {}

    def check() -> None:
        for _ in range(WARM_UP):  # LFU admits a row only once it is used enough
            call()
        _check_slots(work, state, keys, look_up())
        details["miss rate"] = _miss_rate(state, keys)

    return repeated(setting, call, keys.size * _TAG_BYTES, check, details)


def _miss_rate(state: State, keys: Any) -> float:
    slots, is_cached = nk.cache.lxu_cache_lookup(keys, state.tags, state.total), keys != state.total
    return int(((slots < 0) & is_cached).sum()) / max(int(is_cached.sum()), 1)


def populate(work: Workload, bags: Bags, policy: str, is_zipf: bool) -> Prepared:
    """From an empty cache. A first run finds what the median request misses and fetches."""
    setting, state = work.setting, work.fbgemm_state()
    requests = _keys(work, state, bags, WARM_UP + TIMED, is_zipf)
    calls = [
        functools.partial(state.populate, policy, keys, n) for n, keys in enumerate(requests, 1)
    ]
    rates, fetched = [], []
    for keys, call in zip(requests, calls, strict=True):
        before = state.tags.copy()
        rates.append(_miss_rate(state, keys))
        call()
        fetched.append(int((state.tags != before).sum()))

    def check() -> None:
        _check_slots(work, state, keys, nk.cache.lxu_cache_lookup(keys, state.tags, state.total))
        _empty(state)

    nbytes = int(np.median(fetched[WARM_UP:])) * work.stride
    return in_sequence(setting, calls, nbytes, check, float(np.median(rates[WARM_UP:])))


#: By their names in peer-times.csv.
CASES: dict[str, Callable[[Workload, Bags], Prepared]] = {
    "linearize": linearize,
    "get_unique_indices": unique,
    "lookup": functools.partial(all_hits, policy="lru", only_looks_up=True),
    **{
        f"{policy} all hits": functools.partial(all_hits, policy=policy)
        for policy in ("lru", "lfu")
    },
    **{
        f"{policy} {name}": functools.partial(populate, policy=policy, is_zipf=name == "zipf")
        for policy in ("lru", "lfu")
        for name in ("uniform", "zipf")
    },
}
