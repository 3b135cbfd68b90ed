"""FBGEMM's state arrays, and its cache ops in plain Python."""

from collections import Counter
from dataclasses import dataclass, fields, replace

import numpy as np

import numbakern as nk

TYPE_BITS = {0: 32, 1: 16, 2: 8, 3: 4, 4: 2, 6: 8}


def set_of(key, sets):
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        key = (key ^ key >> 33) * factor % 2**64
    return (key ^ key >> 33) % sets


def ranked(costs):
    ways = list(range(32))
    for mask in (1, 3, 1, 7, 2, 1, 15, 4, 2, 1, 31, 8, 4, 2, 1):
        for low in range(32):
            high = low ^ mask
            if low < high and costs[ways[low]] > costs[ways[high]]:
                ways[low], ways[high] = ways[high], ways[low]
    return ways


def stride_of(dim, type_code, alignment):
    size = -(-dim * TYPE_BITS[type_code] // 8) + 4 * (2 <= type_code <= 4)
    return -(-size // alignment) * alignment


@dataclass
class State:
    weights: np.ndarray
    cumsum: np.ndarray
    total: int
    table_map: np.ndarray
    weights_offsets: np.ndarray
    weights_tys: np.ndarray
    D_offsets: np.ndarray
    tags: np.ndarray
    cached: np.ndarray
    lru: np.ndarray
    lfu: np.ndarray
    stats: np.ndarray
    alignment: int

    @classmethod
    def of(cls, shapes, sets, alignment=16, weights=None):
        """Empty state over cached tables of random bytes, with these ``(rows, dim, type code)``."""
        rows, dims, codes = np.array(shapes).T
        strides = [stride_of(dim, code, alignment) for _, dim, code in shapes]
        starts = np.append(0, np.cumsum(-(-rows * strides // 128) * 128))
        if weights is None:
            weights = np.random.default_rng(0).integers(0, 256, starts[-1], np.uint8)
        return cls(
            weights,
            np.append(0, rows.cumsum()),
            int(rows.sum()),
            np.arange(len(rows), dtype=np.int32).repeat(rows),
            starts[:-1],
            codes.astype(np.uint8),
            np.append(0, dims.cumsum()).astype(np.int32),
            np.full((sets, 32), -1),
            np.zeros((sets * 32, -(-max(strides) // 16) * 16), np.uint8),
            np.zeros((sets, 32), np.int64),
            np.zeros(rows.sum() + 1, np.int64),
            np.zeros(6, np.int32),
            alignment,
        )

    def converted(self, convert):
        names = [field.name for field in fields(self) if field.type is np.ndarray]
        return replace(self, **{name: convert(getattr(self, name)) for name in names})

    def populate(self, policy, keys, time_stamp, gathers=False):
        """By numbakern."""
        shared = (
            *(self.weights, self.cumsum, self.total, self.table_map, self.weights_offsets),
            *(self.weights_tys, self.D_offsets, keys, self.tags, self.cached),
        )
        if policy == "lfu":
            return nk.cache.lfu_cache_populate_byte(*shared, self.lfu, self.alignment)
        return nk.cache.lru_cache_populate_byte(
            *shared, time_stamp, self.lru, self.alignment, gathers, self.stats
        )

    def row(self, key):
        feature = self.table_map[key]
        dim = self.D_offsets[feature + 1] - self.D_offsets[feature]
        stride = stride_of(int(dim), self.weights_tys[feature], self.alignment)
        start = self.weights_offsets[feature] + (key - self.cumsum[feature]) * stride
        return self.weights[start : start + stride]

    def locate(self, keys):
        slots = {key: slot for slot, key in enumerate(self.tags.ravel().tolist()) if key >= 0}
        return [slots.get(key, -1) for key in keys]

    def model(self, policy, keys, time_stamp):
        """What `populate` must do, with statistics."""
        counts = Counter(key if 0 <= key < self.total else self.total for key in keys)
        slots = dict(zip(counts, self.locate(counts), strict=True))
        missing = [key for key, slot in slots.items() if slot < 0 and key != self.total]
        if policy == "lfu":
            self.lfu[list(counts)] += np.array(list(counts.values()), np.int64)
        else:
            self.lru.flat[[slot for slot in slots.values() if slot >= 0]] = time_stamp
        by_set = {}
        for key in sorted(missing, key=lambda key: (-self.lfu[key] * (policy == "lfu"), key)):
            by_set.setdefault(set_of(key, len(self.tags)), []).append(key)
        for number, wanted in by_set.items():
            tags = self.tags[number]
            costs = np.where(tags < 0, -1, self.lfu[tags]) if policy == "lfu" else self.lru[number]
            for way, key in zip(ranked(costs.tolist()), wanted, strict=False):
                if costs[way] > self.lfu[key] if policy == "lfu" else costs[way] == time_stamp:
                    break
                tags[way], row = key, self.row(key)
                self.cached[number * 32 + way, : len(row)] = row
                if policy == "lru":
                    self.lru[number, way] = time_stamp
        if policy == "lru" and keys:
            left_out = self.locate(missing).count(-1)
            self.stats[:5] += np.int32([1, len(keys), len(counts), len(missing), left_out])
