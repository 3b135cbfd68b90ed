"""Time a short CPU product while other processes keep the cores busy."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import numbakern as nk
from bench.harness.case import require
from bench.harness.options import add_json_option, positive
from bench.reports.runs import as_json
from bench.reports.tables import Results, Views, markdown
from numbakern.runtime.host import hardware

_ROWS, _COLUMNS = 2048, 2048
#: Many of the scheduler's time slices, so that a turn's mean counts the waits for a core.
_TURN_SECONDS = 0.1


@dataclasses.dataclass
class Contended:
    """Microseconds per call."""

    case: str
    #: With the default number of threads.
    us: float
    one_thread_us: float
    family: str = "contention"
    device: str = "cpu"
    batch: int = 1


def _product() -> Callable[[], Any]:
    w = nk.quantize(np.eye(_ROWS, _COLUMNS, dtype=np.float32), "q8_0")
    x = np.linspace(1, 2, _COLUMNS, dtype=np.float32)
    require(np.allclose(nk.quantized_linear(x, w), x, rtol=0.02), "the product is wrong")
    return lambda: nk.quantized_linear(x, w)


def _keep_busy(multiplies: bool, ready: Any) -> None:
    work = _product() if multiplies else lambda: None
    ready.release()
    parent = multiprocessing.parent_process()
    while parent and parent.is_alive():
        for _ in range(1000):
            work()


@contextlib.contextmanager
def _other_processes(count: int, multiplies: bool) -> Iterator[None]:
    spawning = multiprocessing.get_context("spawn")
    ready = spawning.Semaphore(0)
    others = [spawning.Process(target=_keep_busy, args=(multiplies, ready)) for _ in range(count)]
    with contextlib.ExitStack() as stack:
        for other in others:
            other.start()
            stack.callback(other.join)
            stack.callback(other.kill)
        require(all(ready.acquire(timeout=120) for _ in others), "a process did not start")
        yield


def _mean_microseconds(product: Callable[[], Any], threads: int) -> float:
    nk.set_num_threads(threads)
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _TURN_SECONDS:
        product()
        calls += 1
    return elapsed * 1e6 / calls


def measure(turns: int) -> list[Contended]:
    product, cores, results = _product(), nk.get_num_threads(), []
    for case, count, multiplies in (
        ("None", 0, False),
        ("One with the same products", 1, True),
        ("One for each core, with the same products", cores, True),
        ("A Python loop for each core", cores, False),
    ):
        with _other_processes(count, multiplies):
            times = [[_mean_microseconds(product, n) for n in (1, cores)] for _ in range(turns)]
        alone, together = map(statistics.median, zip(*times, strict=True))
        results.append(Contended(case, together, alone))
    return results


def table(results: Results) -> str:
    rows = (
        [case, f"{r['us']:.0f}", f"{r['one_thread_us']:.0f}", f"{r['us'] / r['one_thread_us']:.2f}"]
        for (case, _), r in results.items()
    )
    return markdown(["Other processes", "All threads, us", "One thread, us", "Ratio"], rows)


VIEWS: Views = {"times": table}


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench contention", description=__doc__)
    parser.add_argument("--turns", type=positive, default=9, help="(default: 9)")
    add_json_option(parser)
    options, description = parser.parse_args(arguments), hardware.describe("cpu")
    results = measure(options.turns)
    print(table({(result.case, result.batch): vars(result) for result in results}))
    if options.json:
        options.json.write_text(as_json({"cpu": description._asdict()}, results), encoding="utf-8")
