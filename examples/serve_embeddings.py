"""Serve pooled lookups from tables larger than the cache, and report hit rate and throughput."""

from __future__ import annotations

import argparse
import importlib
import itertools
import sys
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import numbakern as nk

#: Indices, and the offsets of their bags.
Request = tuple[np.ndarray, np.ndarray]
_DISTINCT_ROWS = 50_021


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
        choices=("fp32", "fp16", "int8", "int4", "int2"),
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


def replayed(trace: np.ndarray, batch: int, bag: int) -> Iterator[Request]:
    for start in range(0, len(trace), batch * bag):
        indices = trace[start : start + batch * bag]
        yield indices, np.append(np.arange(0, len(indices), bag), len(indices))


def skewed(options: argparse.Namespace, rng: np.random.Generator) -> Iterator[Request]:
    """Popularity follows Zipf's law, and the popular rows are scattered over the table."""
    running = np.cumsum(np.arange(1, options.rows + 1) ** -1.05)
    rows = rng.permutation(options.rows)
    offsets = np.arange(options.tables * options.batch + 1) * options.bag
    for _ in range(options.requests):
        yield rows[np.searchsorted(running, rng.random(offsets[-1]) * running[-1])], offsets


def random_table(
    rows: int, options: argparse.Namespace, rng: np.random.Generator
) -> nk.EmbeddingTable:
    """Rows repeat after a while, which saves set-up time and changes nothing for the cache."""
    values = rng.standard_normal((min(rows, _DISTINCT_ROWS), options.dim), np.float32)
    some = nk.EmbeddingTable.from_float(values, options.row_type).data
    return nk.EmbeddingTable(np.resize(some, (rows, some.shape[1])), options.row_type, options.dim)


def is_right(pooled: np.ndarray, tables: list[nk.EmbeddingTable], request: Request) -> bool:
    (indices, offsets), batch = request, len(pooled)
    for number, (start, end) in enumerate(itertools.pairwise(offsets)):
        table, column = tables[number // batch], number // batch * tables[0].dim
        rows = nk.EmbeddingTable(
            table.data[indices[start:end]], table.row_type, table.dim
        ).to_float()
        found = pooled[number % batch, column : column + table.dim]
        if not np.allclose(found, rows.sum(axis=0), atol=1e-4 * len(rows)):
            return False
    return True


def main() -> None:
    options, rng = parse_arguments(), np.random.default_rng(0)
    if options.trace:
        trace = read_trace(options.trace)
        tables = [random_table(trace.max() + 1, options, rng)]
        requests = replayed(trace, options.batch, options.bag)
    else:
        tables = [random_table(options.rows, options, rng) for _ in range(options.tables)]
        requests = skewed(options, rng)
    cache = nk.EmbeddingCache(
        tables, device=options.device, policy=options.policy, load_factor=options.load_factor
    )
    xp: Any = np if options.device == "cpu" else importlib.import_module("cupy")
    print(
        f"{len(tables)} x {tables[0].rows:,} rows of {options.dim} {options.row_type} values: "
        f"{sum(table.data.nbytes for table in tables) / 1e6:.1f} MB in host memory, "
        f"{cache.nbytes / 1e6:.1f} MB of cache on {cache.device}"
    )
    cache.lookup([0] * len(tables), range(len(tables) + 1))  # compiles, on a first run
    cache.reset()

    seconds, served = [], 0
    for number, request in enumerate(requests):
        start = time.perf_counter()
        pooled = cache.lookup(*map(xp.asarray, request))
        pooled = pooled if xp is np else pooled.get()
        seconds.append(time.perf_counter() - start)
        served += len(request[0])
        if number % 100 == 0 and not is_right(pooled, tables, request):
            sys.exit(f"error: request {number} differs from its tables")

    stats, (median, slow) = cache.stats(), np.percentile(seconds, [50, 99]) * 1e6
    print(f"{len(seconds):,} requests, {served:,} indices; every hundredth request checked")
    print(f"hit rate: {stats.hit_rate:.1%}, with {stats.rows_fetched:,} rows fetched")
    print(f"throughput: {served / sum(seconds) / 1e6:.2f} million indices per second")
    print(f"latency: median {median:.0f} us, 99th percentile {slow:.0f} us")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError, nk.CudaUnavailableError) as error:
        sys.exit(f"error: {error}")
