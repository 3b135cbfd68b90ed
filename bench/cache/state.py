"""The arrays that FBGEMM's cache ops work on, and the libraries that have those ops."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import numbakern as nk
from bench.cache.workload import Request, Workload
from bench.harness.setting import Setting
from bench.peers import fbgemm

WAYS = 32
_INT8_CODE = 2


class Library(NamedTuple):
    name: str
    #: Has the five ops, by FBGEMM's names.
    ops: Any
    #: Turns one of our arrays into one that the ops take, over the same memory.
    array: Callable[[Any], Any]


OURS = Library("numbakern", nk.cache, lambda array: array)


@functools.cache
def peer_libraries(setting: Setting) -> list[Library]:
    """FBGEMM, if it can run. It has no CPU form of these ops."""
    if not setting.is_gpu or not setting.torch:
        return []

    def tensor(array: Any) -> Any:
        is_on_host = isinstance(array, np.ndarray)
        return setting.to_torch(fbgemm.mapped_to_gpu(array) if is_on_host else array)

    found = fbgemm.find_cache_ops(setting.torch, setting.options.fbgemm)
    return [Library(*found, tensor)] if found else []


def hash_size_cumsum(work: Workload) -> Any:
    """Each table's first key, or -1 if it is not cached, and then the number of keys."""
    cumsum = np.arange(len(work.tables) + 1) * work.rows
    cumsum[work.cached_tables :], cumsum[-1] = -1, work.key_count
    return work.setting.xp.asarray(cumsum)


class State:
    """An empty cache of INT8 rows, for one library. Calls take and give that library's arrays."""

    def __init__(self, work: Workload, library: Library) -> None:
        xp, tables, self.library = work.setting.xp, len(work.tables), library
        self._total, self._stamps = work.key_count, itertools.count(1)
        sets = max(math.ceil(int(self._total * work.setting.options.load_factor) / WAYS), 1)
        self.tags = xp.full((sets, WAYS), -1, np.int64)
        self.cached = xp.zeros((sets * WAYS, work.stride), np.uint8)
        self._uses = {
            "lru": xp.zeros((sets, WAYS), np.int64),
            "lfu": xp.zeros(self._total + 1, np.int64),
        }
        array = library.array
        self._cumsum = array(hash_size_cumsum(work))
        self._tables = (
            array(work.weights),
            self._cumsum,
            self._total,
            array(xp.arange(work.cached_tables, dtype=np.int32).repeat(work.rows)),
            array(xp.arange(tables, dtype=np.int64) * (work.weights.size // tables)),
            array(xp.full(tables, _INT8_CODE, np.uint8)),
            array(xp.arange(tables + 1, dtype=np.int32) * work.dim),
        )
        self._tags, self._cached = array(self.tags), array(self.cached)
        self._lru, self._lfu = array(self._uses["lru"]), array(self._uses["lfu"])

    def empty(self) -> None:
        self.tags.fill(-1)
        for uses in self._uses.values():
            uses.fill(0)

    def linearize(self, request: Request) -> Any:
        return self.library.ops.linearize_cache_indices(self._cumsum, *request)

    def look_up(self, keys: Any) -> Any:
        return self.library.ops.lxu_cache_lookup(keys, self._tags, self._total)

    def populate(self, policy: str, keys: Any) -> None:
        ops, shared = self.library.ops, (*self._tables, keys, self._tags, self._cached)
        if policy == "lfu":
            ops.lfu_cache_populate_byte(*shared, self._lfu)
        else:
            ops.lru_cache_populate_byte(*shared, next(self._stamps), self._lru)
