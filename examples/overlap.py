"""Submit a CPU layer, do other work while it runs, and sync later, with a standard executor.

Kernels release the GIL, so the submitting thread is free. Here its other work is plain Python.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import numbakern as nk


def other_work() -> int:
    """Stands for a server's scheduling, tokenizing or GPU launches."""
    return sum(number * number % 7 for number in range(1_000_000))


def milliseconds(call: Callable[[], Any]) -> float:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256, help="the batch (default: 256)")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error(f"--tokens is {options.tokens}; expected 1 or more")
    rng = np.random.default_rng(0)
    w = nk.quantize(rng.standard_normal((4096, 4096), np.float32), "q4_k")
    x = rng.standard_normal((options.tokens, 4096), np.float32)
    nk.set_num_threads(max(nk.get_num_threads() - 1, 1))  # leaves a core for the other work

    def in_turn() -> np.ndarray:
        y = nk.quantized_linear(x, w)
        other_work()
        return y

    # With one worker, layers run in the order in which they were submitted.
    with ThreadPoolExecutor(max_workers=1) as executor:

        def overlapped() -> np.ndarray:
            pending = executor.submit(nk.quantized_linear, x, w)
            other_work()
            return pending.result()  # the sync, which also raises the layer's errors

        np.testing.assert_array_equal(overlapped(), in_turn())
        for way in (in_turn, overlapped):
            print(f"{way.__name__.replace('_', ' ')}: {milliseconds(way):.1f} ms")


if __name__ == "__main__":
    main()
