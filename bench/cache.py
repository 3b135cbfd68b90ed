"""Tables of a million rows of 128 INT8 values, at batch 100 with 100 indices in a bag."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import numbakern as nk
from bench import limit, timers
from bench.harness import Calls, Case, Trial, require
from bench.setting import Setting
from tests.cache import reference

ROWS, DIM, ROW_BYTES, BATCH, BAG = 1_000_000, 128, 144, 100, 100
#: The shape of the recorded times. The CPU's peer needs a second copy, so it gets fewer.
GPU_TABLES, CPU_TABLES = 50, 10
WARM_UP, TIMED = 5, 100
_ZIPF_EXPONENT = 1.05
#: FBGEMM's steps before its pooled forward, which was recorded on one card only.
_BEFORE_POOLING = ("linearize", "lru all hits", "lookup")


class _Workload:
    def __init__(self, setting: Setting) -> None:
        self.setting, self.rng = setting, np.random.default_rng(0)
        count = GPU_TABLES if setting.is_gpu else CPU_TABLES
        first = self.rng.integers(0, 256, (ROWS, ROW_BYTES), np.uint8)
        first[:, :4] = np.float16([2 / 255, -1]).view(np.uint8)
        is_code = np.uint8(np.arange(ROW_BYTES) >= 4)
        self.tables = [
            nk.EmbeddingTable(first ^ is_code * np.uint8(n), "int8", DIM) for n in range(count)
        ]
        self.offsets = setting.xp.arange(0, count * BATCH * BAG + 1, BAG)
        self.out = setting.xp.empty((BATCH, count * DIM), np.float32)

    @functools.cached_property
    def cache(self) -> nk.EmbeddingCache:
        return nk.EmbeddingCache(self.tables, device=self.setting.device, on_bad_input="skip")

    def requests(self, count: int, is_zipf: bool = False) -> list[Any]:
        shape, xp = (count, len(self.tables) * BATCH * BAG), self.setting.xp
        if not is_zipf:
            return list(xp.asarray(self.rng.integers(0, ROWS, shape)))
        running = np.cumsum(np.arange(1, ROWS + 1) ** -_ZIPF_EXPONENT)
        ranks = xp.searchsorted(
            xp.asarray(running), xp.asarray(self.rng.random(shape) * running[-1])
        )
        return list(xp.asarray(self.rng.permutation(ROWS))[ranks])

    def check(self, pooled: Any, indices: Any, who: str = "numbakern") -> None:
        """The first and last sample of the batch, over every table."""
        bags = self.setting.to_numpy(indices).reshape(len(self.tables), BATCH, BAG)
        for sample in (0, BATCH - 1):
            pairs = zip(self.tables, bags[:, sample], strict=True)
            rows = [nk.EmbeddingTable(table.data[bag], "int8", DIM) for table, bag in pairs]
            expected = np.concatenate([reference.decode(some).sum(axis=0) for some in rows])
            found = self.setting.to_numpy(pooled[sample])
            require(np.allclose(found, expected, atol=1e-3), f"{who} pooled the wrong values")

    def lookups(self, cache: nk.EmbeddingCache, requests: list[Any]) -> Calls:
        return [
            functools.partial(cache.lookup, indices, self.offsets, out=self.out)
            for indices in requests
        ]

    def reads(self, count: int, nbytes: int) -> Calls:
        """Reads of `nbytes` in one run each, which random rows cannot match."""
        buffers = [self.setting.xp.ones(nbytes, np.uint8) for _ in range(8)]
        return [limit.reader(buffers[number % len(buffers)]) for number in range(count)]


def _all_hits(work: _Workload, nbytes: int) -> Trial:
    requests = work.requests(1) * (WARM_UP + TIMED if work.setting.is_gpu else 8)
    ours = work.lookups(work.cache, requests)

    def check() -> None:
        work.cache.reset()
        ours[0]()
        misses = work.cache.stats().misses
        work.check(ours[0](), requests[0])
        require(work.cache.stats().misses == misses, "a repeated request missed")

    return Trial(ours, work.reads(len(ours), nbytes), check)


def _populate(work: _Workload, is_zipf: bool) -> tuple[Trial, int]:
    """New requests from an empty cache, and the bytes that the median one fetches."""
    cupy, cache, requests = work.setting.xp, work.cache, work.requests(WARM_UP + TIMED, is_zipf)
    ours = [functools.partial(cache.prefetch, indices, work.offsets) for indices in requests]
    cache.reset()
    fetched = [(call(), cache.stats().rows_fetched)[1] for call in ours]
    nbytes = int(np.median(np.diff(fetched)[WARM_UP - 1 :])) * ROW_BYTES
    pinned, target = cupy.cuda.alloc_pinned_memory(nbytes), cupy.empty(nbytes, np.uint8)

    def check() -> None:
        work.check(cache.lookup(requests[-1], work.offsets), requests[-1])
        require(cache.stats().misses == 0, "a prefetched request missed")
        cache.reset()

    return Trial(
        ours, [lambda: target.data.copy_from_host_async(pinned.ptr, nbytes)] * 25, check
    ), nbytes


def _torch_pooler(work: _Workload, torch: Any) -> Callable[[np.ndarray], Any]:
    """torch's quantized embedding bag, which runs FBGEMM's CPU kernel, one table at a time."""
    packed = []
    for table in work.tables:
        header = table.data[:, :4].copy().view(np.float16).astype(np.float32).view(np.uint8)
        packed.append(torch.from_numpy(np.hstack([table.data[:, 4 : 4 + DIM], header])))
    starts = torch.arange(0, BATCH * BAG, BAG)
    pool = torch.ops.quantized.embedding_bag_byte_rowwise_offsets

    def run(indices: np.ndarray) -> Any:
        by_table = torch.from_numpy(indices).view(len(packed), -1)
        return torch.cat(
            [pool(rows, some, starts) for rows, some in zip(packed, by_table, strict=True)], 1
        )

    return run


def _resident(work: _Workload, nbytes: int) -> Trial:
    cache = nk.EmbeddingCache(work.tables, placement="device", on_bad_input="skip")
    requests = work.requests(16)
    ours, peers = work.lookups(cache, requests), {}
    if torch := work.setting.torch:
        pooler = _torch_pooler(work, torch)
        peers[f"torch {torch.__version__}"] = [
            functools.partial(pooler, indices) for indices in requests
        ]

    def check() -> None:
        for who, calls in {"numbakern": ours, **peers}.items():
            work.check(calls[0](), requests[0], who)

    return Trial(ours, work.reads(len(ours), nbytes), check, peers)


def cases(setting: Setting) -> Iterator[Case]:
    others = ("lru uniform", "lru zipf") if setting.is_gpu else ("pooled from resident tables",)
    names = [name for name in ("lookup, all hits", *others) if setting.wants(name, BATCH)]
    if not names:
        return
    work, timer = _Workload(setting), setting.timer(timers.events(WARM_UP))
    nbytes = len(work.tables) * BATCH * BAG * ROW_BYTES
    for name in names:
        if name == "lookup, all hits":
            yield Case(
                "cache", name, BATCH, nbytes, timer, [_all_hits(work, nbytes)], _BEFORE_POOLING
            )
        elif setting.is_gpu:
            trial, fetched = _populate(work, is_zipf="zipf" in name)
            yield Case("cache", name, BATCH, fetched, timer, [trial], [name])
        else:
            yield Case("cache", name, BATCH, nbytes, timer, [_resident(work, nbytes)])
