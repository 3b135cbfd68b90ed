"""The cases of FBGEMM's ops. Each library gets the same requests, and a cache of its own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import numbakern as nk
from bench.cache.state import OURS, WAYS, Library, State, hash_size_cumsum, peer_libraries
from bench.cache.trials import TIMED, WARM_UP, Bags, Prepared, in_sequence, repeated, repeats
from bench.cache.workload import Request, Workload
from bench.harness import timers
from bench.harness.case import Calls, require

_CHECKED_KEYS = 200
_TAG_BYTES = WAYS * 8


def _keys(work: Workload, bags: Bags, count: int, is_zipf: bool = False) -> list[Any]:
    cumsum, requests = hash_size_cumsum(work), bags.requests(work, count, is_zipf)
    return [nk.cache.linearize_cache_indices(cumsum, *request) for request in requests]


def _check_slots(work: Workload, state: State, keys: Any) -> None:
    """Keys that are found have their tags and their rows, and the others are in no way."""
    to_numpy, step, who = work.setting.to_numpy, max(len(keys) // _CHECKED_KEYS, 1), state.library
    slots = to_numpy(state.look_up(who.array(keys)))[::step]
    keys, tags = to_numpy(keys)[::step], to_numpy(state.tags).ravel()
    require((np.isin(keys, tags) == (slots >= 0)).all(), f"{who.name} disagrees with its tags")
    require((slots >= 0).any(), f"{who.name} admitted nothing")
    for key, slot in zip(keys[slots >= 0], slots[slots >= 0], strict=True):
        row = work.tables[key // work.rows].data[key % work.rows]
        is_right = tags[slot] == key and (to_numpy(state.cached[int(slot)]) == row).all()
        require(is_right, f"{who.name} put the wrong row in a slot")


def _miss_rate(work: Workload, state: State, keys: Any) -> float:
    slots, is_cached = state.look_up(keys), keys != work.key_count
    return int(((slots < 0) & is_cached).sum()) / max(int(is_cached.sum()), 1)


def _race(
    work: Workload,
    calls: dict[str, Callable[[], Any]],
    nbytes: int,
    check: Callable[[], None],
    details: dict[str, float],
) -> Prepared:
    """`calls` has a call for each library's name."""
    peers = {who: [call] * repeats(work.setting) for who, call in calls.items() if who != OURS.name}
    return repeated(work.setting, calls[OURS.name], nbytes, check, details, peers)


def _linearize_calls(
    work: Workload, bags: Bags, libraries: list[Library], **options: Any
) -> Prepared:
    to_numpy, cumsum = work.setting.to_numpy, hash_size_cumsum(work)
    (request,) = bags.requests(work, 1)
    calls = {
        library.name: functools.partial(
            library.ops.linearize_cache_indices, *map(library.array, (cumsum, *request)), **options
        )
        for library in libraries
    }

    def check() -> None:
        indices, offsets = map(to_numpy, request)
        firsts = to_numpy(cumsum)[:-1].repeat(np.diff(offsets[:: bags.batch]))
        expected = np.where(firsts < 0, work.key_count, firsts + indices)
        for who, call in calls.items():
            require((to_numpy(call()) == expected).all(), f"{who} linearized wrongly")

    return _race(work, calls, 2 * request.indices.nbytes, check, {})


def linearize(work: Workload, bags: Bags, on_tensors: bool = False) -> Prepared:
    """An ordinary call, which allocates its result."""
    ours = OURS._replace(array=work.setting.to_torch) if on_tensors else OURS
    return _linearize_calls(work, bags, [ours, *peer_libraries(work.setting)])


def linearize_in_graph(work: Workload, bags: Bags) -> Prepared:
    out = work.setting.xp.empty(len(work.tables) * bags.batch * bags.pooling, np.int64)
    return _linearize_calls(work, bags, [OURS], out=out)._replace(timer=timers.graph(50, 11))


def unique(work: Workload, bags: Bags) -> Prepared:
    to_numpy, (keys,) = work.setting.to_numpy, _keys(work, bags, 1)
    calls = {
        library.name: functools.partial(
            library.ops.get_unique_indices, library.array(keys), work.key_count, False
        )
        for library in (OURS, *peer_libraries(work.setting))
    }

    def check() -> None:
        for who, call in calls.items():
            found, length, _ = call()
            is_right = np.array_equal(to_numpy(found)[: length.item()], np.unique(to_numpy(keys)))
            require(is_right, f"{who} gave the wrong unique keys")

    return _race(work, calls, keys.nbytes, check, {})


def _states(work: Workload) -> list[State]:
    """Ours comes first."""
    return [State(work, library) for library in (OURS, *peer_libraries(work.setting))]


def all_hits(work: Workload, bags: Bags, policy: str, only_looks_up: bool = False) -> Prepared:
    """The last of a run of uniform requests, repeated. The run fills the cache."""
    states, requests = _states(work), _keys(work, bags, WARM_UP + TIMED)
    calls, details = {}, {}
    for state in states:
        for keys in map(state.library.array, requests):
            state.populate(policy, keys)
        step = state.look_up if only_looks_up else functools.partial(state.populate, policy)
        calls[state.library.name] = functools.partial(step, keys)

    def check() -> None:
        for state in states:
            for _ in range(WARM_UP):  # LFU admits a row only once it is used enough
                calls[state.library.name]()
            _check_slots(work, state, requests[-1])
        details["miss rate"] = _miss_rate(work, states[0], requests[-1])

    return _race(work, calls, requests[-1].size * _TAG_BYTES, check, details)


def populate(work: Workload, bags: Bags, policy: str, is_zipf: bool) -> Prepared:
    """From an empty cache. A first run finds what the median request misses and fetches."""
    states, requests = _states(work), _keys(work, bags, WARM_UP + TIMED, is_zipf)
    peers = {
        state.library.name: [
            functools.partial(state.populate, policy, state.library.array(keys))
            for keys in requests
        ]
        for state in states
    }
    ours, rates, fetched = peers.pop(OURS.name), [], []
    for keys, call in zip(requests, ours, strict=True):
        before = states[0].tags.copy()
        rates.append(_miss_rate(work, states[0], keys))
        call()
        fetched.append(int((states[0].tags != before).sum()))
    for calls in peers.values():
        calls[-1]()  # for the check

    def check() -> None:
        for state in states:
            _check_slots(work, state, requests[-1])
            state.empty()

    nbytes, miss_rate = int(np.median(fetched[WARM_UP:])) * work.stride, np.median(rates[WARM_UP:])
    return in_sequence(work.setting, ours, nbytes, check, float(miss_rate), peers)


def steps_before_pooling(work: Workload, request: Request) -> dict[str, Calls]:
    """Each peer's linearize, LRU populate and lookup of `request` as one call, checked."""

    def steps(state: State, request: Request) -> Any:
        keys = state.linearize(request)
        state.populate("lru", keys)
        return state.look_up(keys)

    peers = {}
    for library in peer_libraries(work.setting):
        state = State(work, library)
        call = functools.partial(steps, state, Request(*map(library.array, request)))
        call()
        keys = nk.cache.linearize_cache_indices(hash_size_cumsum(work), *request)
        _check_slots(work, state, keys)
        peers[library.name] = [call] * repeats(work.setting)
    return peers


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
