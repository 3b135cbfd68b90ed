"""Serving a memory-mapped file whose pages are not in memory. It needs Linux.

Only this file's pages are ever dropped, and only a child process is limited.
"""

from __future__ import annotations

import functools
import itertools
import mmap
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import numbakern as nk
from bench.cache.trials import WARM_UP, Prepared
from bench.cache.workload import Request, Workload
from bench.harness.case import Calls, Trial, require
from bench.harness.setting import Setting

#: The file has this many copies of a table of `--table-rows`.
_COPIES = 30
_REQUEST_ROWS, _BAG_ROWS, _ROUNDS, _COLD_REQUESTS = 1000, 10, 10, 50
_CACHE_BYTES, _ALLOWED_BYTES = 64 << 20, 512 << 20
#: The child drops the file's pages when it is this near what it is allowed.
_HEADROOM_BYTES = 32 << 20
_ZIPF_EXPONENT, _SCATTERING_PRIME = 1.05, 1_000_003
_ROWS_PER_REQUEST_SERVED = 1000


def _proc_number(file: str, name: str) -> int:
    lines = (line.split() for line in Path("/proc/self", file).read_text().splitlines())
    return next(int(words[1]) for words in lines if words[0] == f"{name}:")


class Mapped:
    """The file as a table."""

    def __init__(self, path: str, stride: int, dim: int) -> None:
        with open(path, "rb") as file:
            self._memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        self.path, data = path, np.frombuffer(self._memory, np.uint8).reshape(-1, stride)
        self.table = nk.EmbeddingTable(data, "int8", dim)

    def cache(self, device: str) -> nk.EmbeddingCache:
        return nk.EmbeddingCache([self.table], device=device, capacity_bytes=_CACHE_BYTES)

    def drop_pages(self) -> None:
        self._memory.madvise(mmap.MADV_DONTNEED)
        with open(self.path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class TableFile:
    """A temporary file, and requests for it."""

    def __init__(self, setting: Setting) -> None:
        self.setting, self.work = setting, Workload(setting, 1, setting.options.table_rows)
        self._folder = tempfile.TemporaryDirectory(dir=setting.options.file_folder)
        self.layout = os.path.join(self._folder.name, "table"), self.work.stride, self.work.dim
        with open(self.layout[0], "wb", buffering=0) as file:
            for _ in range(_COPIES):
                self.work.tables[0].data.tofile(file)
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.mapped = Mapped(*self.layout)

    def request(self) -> Request:
        indices = self.work.rng.integers(0, self.mapped.table.rows, _REQUEST_ROWS)
        offsets = np.arange(0, _REQUEST_ROWS + 1, _BAG_ROWS)
        return Request(*map(self.setting.xp.asarray, (indices, offsets)))

    def check(self, pooled: Any, request: Request) -> None:
        self.work.check_pooled(pooled, Request(request.indices % self.work.rows, request.offsets))

    def wall_us(self, call: Callable[..., Any], *arguments: Any) -> float:
        start = time.perf_counter()
        call(*arguments)
        self.setting.wait()
        return (time.perf_counter() - start) * 1e6

    def one_read_us(self) -> float:
        """The limit: as many cold pages as a request has rows, side by side."""
        self.mapped.drop_pages()
        with open(self.layout[0], "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            return self.wall_us(file.read, _REQUEST_ROWS * mmap.PAGESIZE)

    def prepared(self, measure: Callable[[dict[str, float]], dict[str, float]]) -> Prepared:
        """`measure` fills in the details, and gives the times."""
        details: dict[str, float] = {}

        def check() -> None:
            request = self.request()
            self.check(self.mapped.cache(self.setting.device).lookup(*request), request)

        def timer(_: dict[str, Calls]) -> dict[str, float]:
            limit = statistics.median(self.one_read_us() for _ in range(_ROUNDS))
            return {"limit": limit, **measure(details)}

        return Prepared(Trial([], [], check), _REQUEST_ROWS * self.work.stride, timer, details)


def cold_rows(file: TableFile, details: dict[str, float]) -> dict[str, float]:
    cache, times, sizes = file.mapped.cache(file.setting.device), [], []
    for _ in range(WARM_UP + _ROUNDS):
        file.mapped.drop_pages()
        request, before = file.request(), _proc_number("io", "read_bytes")
        times.append(file.wall_us(cache.lookup, *request))
        sizes.append(_proc_number("io", "read_bytes") - before)
    details["MB read"] = max(sizes[WARM_UP:]) / 1e6
    return {"ours": statistics.median(times[WARM_UP:])}


def hits_beside_misses(file: TableFile, details: dict[str, float]) -> dict[str, float]:
    """The 99th percentiles of one request's hits, with and without misses in another thread."""
    cache, hot = file.mapped.cache(file.setting.device), file.request()
    for _ in range(WARM_UP):
        cache.lookup(*hot)
    requests = [file.request() for _ in range(_COLD_REQUESTS)]
    busy: list[float] = []
    idle: list[float] = []
    with ThreadPoolExecutor(1) as other:
        for first in range(0, _COLD_REQUESTS, _ROUNDS):
            file.mapped.drop_pages()
            cold = other.submit(list, itertools.starmap(cache.lookup, requests[first:][:_ROUNDS]))
            busy.append(file.wall_us(cache.lookup, *hot))
            while not cold.done():
                busy.append(file.wall_us(cache.lookup, *hot))
            file.check(cold.result()[0], requests[first])
            idle += [file.wall_us(cache.lookup, *hot) for _ in range(len(busy) - len(idle))]
    details["longest us"] = max(busy)
    tails = (statistics.quantiles(times, n=100, method="inclusive")[-1] for times in (busy, idle))
    return dict(zip(("ours", "an idle cache"), tails, strict=True))


def _serve_in_little_memory(layout: tuple[str, int, int]) -> tuple[Any, ...]:
    """The system limits its heap. That does not count a file's pages, so it drops those itself."""
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (_ALLOWED_BYTES, _ALLOWED_BYTES))
    mapped, rng, times = Mapped(*layout), np.random.default_rng(0), []
    cache, rows = mapped.cache("cpu"), mapped.table.rows
    offsets, before = np.arange(0, _REQUEST_ROWS + 1, _BAG_ROWS), _proc_number("io", "read_bytes")
    for _ in range(WARM_UP + 1 + rows // _COPIES // _ROWS_PER_REQUEST_SERVED):
        if _proc_number("status", "VmRSS") * 1024 > _ALLOWED_BYTES - _HEADROOM_BYTES:
            mapped.drop_pages()
        indices = rng.zipf(_ZIPF_EXPONENT, _REQUEST_ROWS) % rows * _SCATTERING_PRIME % rows
        start = time.perf_counter()
        pooled = cache.lookup(indices, offsets)
        times.append((time.perf_counter() - start) * 1e6)
    details = {
        "file MB": mapped.table.data.nbytes / 1e6,
        "allowed MB": _ALLOWED_BYTES / 1e6,
        "peak MB": _proc_number("status", "VmHWM") * 1024 / 1e6,
        "MB read": (_proc_number("io", "read_bytes") - before) / 1e6,
        "miss rate": 1 - cache.stats().hit_rate,
    }
    return statistics.median(times[WARM_UP:]), details, pooled, Request(indices, offsets)


def larger_than_memory(file: TableFile, details: dict[str, float]) -> dict[str, float]:
    file.mapped.drop_pages()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        us, found, pooled, request = child.submit(_serve_in_little_memory, file.layout).result()
    file.check(pooled, request)
    require(found["peak MB"] <= found["allowed MB"], "the child took more memory than allowed")
    details.update(found)
    return {"ours": us}


CASES = {
    "cold rows": cold_rows,
    "hits beside cold rows": hits_beside_misses,
    "larger than memory": larger_than_memory,
}


def prepare(setting: Setting, batch: int) -> Iterator[tuple[str, Prepared]]:
    file = functools.cache(lambda: TableFile(setting))
    for name, measure in CASES.items():
        runs_here = measure is not larger_than_memory or not setting.is_gpu
        if runs_here and hasattr(os, "posix_fadvise") and setting.wants(name, batch):
            yield name, file().prepared(functools.partial(measure, file()))
