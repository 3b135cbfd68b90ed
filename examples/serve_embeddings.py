"""Serve pooled lookups from tables larger than the cache, and report hit rate and throughput.

Under torchrun, each rank holds a block of every table's rows, and makes requests of its own.
"""

from __future__ import annotations

import argparse
import importlib
import itertools
import os
import sys
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import numbakern as nk

#: Indices, and the offsets of their bags.
Request = tuple[np.ndarray, np.ndarray]
_DISTINCT_ROWS = 50_021
_ESTIMATED_RANKS = 8, 64


class Run(NamedTuple):
    """One rank's results."""

    seconds: list[float]
    served: int
    stats: Any


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is below 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add(
        "--trace",
        type=Path,
        metavar="FILE",
        help="replay a .npy of item ids, or a .npz that has them as 'rows'",
    )
    add("--device", default="cpu", choices=("cpu", "cuda"), help="where the cache is")
    add("--policy", default="lru", choices=("lru", "lfu"), help="which rows the cache keeps")
    add("--load-factor", type=float, default=0.05, help="the share of rows that the cache holds")
    add(
        "--row-type",
        default="int8",
        choices=("fp32", "fp16", "fp8", "int8", "int8_f32", "int4", "int2"),
        help="how rows are stored",
    )
    add("--dim", type=positive, default=128, help="values in a row")
    add("--batch", type=positive, default=50, help="bags for each table in a request")
    add("--bag", type=positive, default=20, help="indices in a bag")
    add("--tables", type=positive, default=4, help="without a trace")
    add("--rows", type=positive, default=500_000, help="in each table, without a trace")
    add("--requests", type=positive, default=1000, help="without a trace")
    return parser.parse_args()


def read_trace(path: Path) -> np.ndarray:
    """The accesses, with items renumbered from 0 so that any ids make a table of sensible size."""
    try:
        ids = np.load(path)
        if not isinstance(ids, np.ndarray):
            ids = ids[ids.files[0] if len(ids.files) == 1 else "rows"]
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise ValueError(
            f"{path} is not a .npy file, or a .npz file with an array 'rows'"
        ) from None
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or not ids.size:
        raise ValueError(
            f"{path} holds {ids.dtype} of shape {ids.shape}; expected a list of integers"
        )
    return np.unique(ids, return_inverse=True)[1]


def replayed(trace: np.ndarray, batch: int, bag: int, rank: int, ranks: int) -> Iterator[Request]:
    """Ranks take requests in turn. All make as many, so a rank's last may be empty."""
    size = batch * bag
    for start in range(0, len(trace), size * ranks):
        indices = trace[start + rank * size :][:size]
        yield indices, np.append(np.arange(0, len(indices), bag), len(indices))


def skewed(options: argparse.Namespace, rank: int) -> Iterator[Request]:
    """Popularity follows Zipf's law, and the popular rows are scattered over the table."""
    running = np.cumsum(np.arange(1, options.rows + 1) ** -1.05)
    rows, rng = np.random.default_rng(0).permutation(options.rows), np.random.default_rng(1 + rank)
    offsets = np.arange(options.tables * options.batch + 1) * options.bag
    for _ in range(options.requests):
        yield rows[np.searchsorted(running, rng.random(offsets[-1]) * running[-1])], offsets


def repeated(pattern: nk.EmbeddingTable, rows: np.ndarray) -> nk.EmbeddingTable:
    """Rows of a table that repeats `pattern`, which saves time and is the same to a cache."""
    return nk.EmbeddingTable(pattern.data[rows % pattern.rows], pattern.row_type, pattern.dim)


def is_right(pooled: np.ndarray, patterns: list[nk.EmbeddingTable], request: Request) -> bool:
    (indices, offsets), batch = request, len(pooled)
    for number, (start, end) in enumerate(itertools.pairwise(offsets)):
        pattern, column = patterns[number // batch], number // batch * patterns[0].dim
        rows = repeated(pattern, indices[start:end]).to_float()
        found = pooled[number % batch, column : column + pattern.dim]
        if not np.allclose(found, rows.sum(axis=0), atol=1e-4 * len(rows)):
            return False
    return True


def block_bounds(rows: int, ranks: int) -> np.ndarray:
    return np.arange(ranks + 1) * rows // ranks


def bytes_among(ranks: int, request: Request, rows: int, tables: int, dim: int) -> float:
    """What would pass between `ranks` ranks for a request, on average over which of them asks."""
    indices, offsets = request
    owners = block_bounds(rows, ranks).searchsorted(indices, side="right") - 1
    bags = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
    partial_sums = len(np.unique(bags * ranks + owners))
    words = len(indices) + partial_sums * (1 + dim) + ranks * (3 + 2 * tables)
    return 4 * words * (ranks - 1) / ranks


def serve(options: argparse.Namespace, dist: Any = None) -> None:
    """`dist` is `torch.distributed`, if this process is one of several."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist else (0, 1)
    if options.trace:
        trace = read_trace(options.trace)
        count, rows = 1, int(trace.max()) + 1
        requests = replayed(trace, options.batch, options.bag, rank, ranks)
    else:
        count, rows, requests = options.tables, options.rows, skewed(options, rank)
    rng, shape = np.random.default_rng(0), (min(rows, _DISTINCT_ROWS), options.dim)
    patterns = [
        nk.EmbeddingTable.from_float(rng.standard_normal(shape, np.float32), options.row_type)
        for _ in range(count)
    ]
    own_rows = np.arange(*block_bounds(rows, ranks)[rank : rank + 2])
    tables = [repeated(pattern, own_rows) for pattern in patterns]
    cache = (nk.distributed.ShardedEmbeddingCache if dist else nk.EmbeddingCache)(
        tables, device=options.device, policy=options.policy, load_factor=options.load_factor
    )
    if rank == 0:
        print(
            f"{count} x {rows:,} rows of {options.dim} {options.row_type} values: "
            f"{sum(table.data.nbytes for table in tables) / 1e6:.1f} MB in host memory, "
            f"{cache.nbytes / 1e6:.1f} MB of cache on {cache.device}"
            + f", on the first of {ranks} ranks"
            * bool(dist)
        )
    cache.lookup([0] * count, range(count + 1))  # compiles, on a first run
    cache.reset()

    xp: Any = np if options.device == "cpu" else importlib.import_module("cupy")
    seconds, served, checked = [], 0, []
    for number, request in enumerate(requests):
        start = time.perf_counter()
        pooled = cache.lookup(*map(xp.asarray, request))
        pooled = pooled if xp is np else pooled.get()
        seconds.append(time.perf_counter() - start)
        served += len(request[0])
        if number % 100 == 0:
            checked.append(request)
            if not is_right(pooled, patterns, request):
                sys.exit(f"error: request {number} differs from its tables")

    runs = [Run(seconds, served, cache.stats())] * ranks
    if dist:
        dist.all_gather_object(runs, runs[rank])
    if rank == 0:
        report(runs)
    if rank == 0 and dist:
        sent = sum(run.stats.bytes_sent for run in runs) / (ranks * len(seconds))
        print(f"sent between {ranks} ranks: {sent:,.0f} bytes for each request")
        for size in _ESTIMATED_RANKS:
            sent = np.mean([bytes_among(size, some, rows, count, options.dim) for some in checked])
            print(f"estimate for {size} ranks: {sent:,.0f} bytes for each request")


def report(runs: list[Run]) -> None:
    seconds, served = np.concatenate([run.seconds for run in runs]), sum(run.served for run in runs)
    hits, misses, fetched = np.sum(
        [(run.stats.hits, run.stats.misses, run.stats.rows_fetched) for run in runs], axis=0
    )
    (median, slow), rate = (
        np.percentile(seconds, [50, 99]) * 1e6,
        served * len(runs) / seconds.sum(),
    )
    print(f"{len(seconds):,} requests, {served:,} indices; every hundredth request checked")
    print(f"hit rate: {hits / (hits + misses):.1%}, with {fetched:,} rows fetched")
    print(f"throughput: {rate / 1e6:.2f} million indices per second")
    print(f"latency: median {median:.0f} us, 99th percentile {slow:.0f} us")


def main() -> None:
    options = parse_arguments()
    if "LOCAL_RANK" not in os.environ:  # which torchrun sets
        return serve(options)
    import torch.distributed

    if options.device == "cuda":
        number = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(number)
        importlib.import_module("cupy").cuda.Device(number).use()
    torch.distributed.init_process_group("nccl" if options.device == "cuda" else "gloo")
    serve(options, torch.distributed)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError, nk.CudaUnavailableError) as error:
        sys.exit(f"error: {error}")
