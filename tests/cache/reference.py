"""Pooling without a cache, and a cache without rows."""

import numpy as np

ROW_TYPES = ["fp32", "fp16", "int8", "int4", "int2", "fp8", "int8_f32"]


def decode(table):
    """A table's values in float64, read bit by bit from its bytes."""
    data = np.ascontiguousarray(table.data)
    if table.row_type in ("fp32", "fp16"):
        dtype = np.dtype(table.row_type.replace("fp", "float"))
        return data[:, : table.dim * dtype.itemsize].copy().view(dtype).astype(float)
    if table.row_type == "fp8":
        codes = data[:, : table.dim].astype(int)
        exponents, fractions = codes >> 3 & 15, (codes & 7) / 8
        magnitudes = (fractions + (exponents > 0)) * 2.0 ** (np.maximum(exponents, 1) - 7)
        return np.where(codes >> 7, -magnitudes, magnitudes)
    if table.row_type == "int8_f32":
        scale, bias = data[:, table.dim : table.dim + 8].copy().view(np.float32).astype(float).T
        return data[:, : table.dim] * scale[:, None] + bias[:, None]
    width = int(table.row_type[3:])
    scale, bias = data[:, :4].copy().view(np.float16).astype(float).T
    bits = np.unpackbits(data[:, 4:], axis=1, count=table.dim * width, bitorder="little")
    codes = bits.reshape(table.rows, table.dim, width) @ 2 ** np.arange(width)
    return codes * scale[:, None] + bias[:, None]


def pool(values_by_feature, indices, offsets, mode="sum", weights=None):
    batch, results = (len(offsets) - 1) // len(values_by_feature), []
    for feature, values in enumerate(values_by_feature):
        bags, own = [], mode if isinstance(mode, str) else mode[feature]
        for bag in range(feature * batch, (feature + 1) * batch):
            span = slice(offsets[bag], offsets[bag + 1])
            rows = values[indices[span]] * (indices[span] != -1)[:, None]
            if mode != "none":
                rows = rows if weights is None else rows * weights[span, None]
                rows = rows.sum(axis=0, keepdims=True) / (max(len(rows), 1) if own == "mean" else 1)
            bags.append(rows)
        results.append(np.concatenate(bags))
    return np.concatenate(results, axis=0 if mode == "none" else 1)


class OneSetLru:
    """A set of 32 ways, whose misses replace its oldest ways in ascending order of key."""

    def __init__(self):
        self.keys, self.stamps = [None] * 32, [0] * 32
        self.now = self.hits = self.misses = self.rows_fetched = 0

    def request(self, keys, counts=True):
        self.now += 1
        found = [key for key in keys if key in self.keys]
        if counts:
            self.hits, self.misses = self.hits + len(found), self.misses + len(keys) - len(found)
        for key in found:
            self.stamps[self.keys.index(key)] = self.now
        self.admit(keys, sorted(set(keys) - set(found)))

    def unused_ways(self):
        ways = (way for way in range(32) if self.stamps[way] < self.now)
        return sorted(ways, key=self.stamps.__getitem__)

    def fill(self, way, key):
        self.keys[way], self.stamps[way] = key, self.now
        self.rows_fetched += 1

    def admit(self, keys, missing):
        for way, key in zip(self.unused_ways(), missing, strict=False):
            self.fill(way, key)


class OneSetLfu(OneSetLru):
    """Counts stop at 255, and halve after 128 misses. Keys outside the set share 128 counts."""

    def __init__(self):
        super().__init__()
        self.uses, self.history, self.recent_misses = [0] * 32, [0] * 128, 0

    @staticmethod
    def cell(key):
        key = (key ^ key >> 16) * 0x85EBCA6B % 2**32
        key = (key ^ key >> 13) * 0xC2B2AE35 % 2**32
        return (key ^ key >> 16) % 128

    def remember(self, key, uses):
        if key is not None:
            self.history[self.cell(key)] = max(self.history[self.cell(key)], uses)

    def admit(self, keys, missing):
        self.uses = [
            min(n + keys.count(key), 255) for n, key in zip(self.uses, self.keys, strict=True)
        ]
        priorities = {
            key: min(keys.count(key) + self.history[self.cell(key)], 255) for key in missing
        }
        best = sorted(missing, key=lambda key: -priorities[key])[:32]
        for way in sorted(self.unused_ways(), key=self.uses.__getitem__):
            if best and self.uses[way] <= priorities[best[0]]:
                self.remember(self.keys[way], self.uses[way])
                self.uses[way] = priorities[best[0]]
                self.fill(way, best.pop(0))
        for key in best:
            self.remember(key, priorities[key])
        self.recent_misses += len(missing)
        if self.recent_misses >= 128:
            self.uses, self.history = ([n // 2 for n in some] for some in (self.uses, self.history))
            self.recent_misses = 0


ONE_SET = {"lru": OneSetLru, "lfu": OneSetLfu}
