"""Run one mixture-of-experts layer at Qwen3-30B-A3B's shape, check it, and time it.

The weights are random. The limit is the time that the array library takes to read as many bytes as
the chosen experts have.
"""

from __future__ import annotations

import argparse
import importlib
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import numbakern as nk

EXPERTS, CHOICES, HIDDEN, INTERMEDIATE = 128, 8, 2048, 768
DISTINCT_ROWS, REQUESTS, TOLERANCE = 500, 8, 0.03


def random_stack(experts: int, rows: int, columns: int, qtype: str, rng: Any) -> Any:
    """Quantizing 600 million weights would take a while, so the rows are drawn from a few."""
    values = rng.standard_normal((DISTINCT_ROWS, columns), np.float32) / columns**0.5
    distinct = nk.quantize(values, qtype).to_ggml()
    return nk.QuantizedExperts(distinct[rng.integers(0, DISTINCT_ROWS, (experts, rows))], qtype)


def route(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each token's best experts, and a softmax over their scores."""
    ids = np.argsort(-scores)[:, :CHOICES].copy()
    weights = np.exp(np.take_along_axis(scores, ids, axis=1))
    return ids, weights / weights.sum(axis=1, keepdims=True)


def one_token_in_float64(stacks: Sequence[Any], x: Any, ids: Any, weights: Any) -> np.ndarray:
    total = np.zeros(HIDDEN)
    for expert, weight in zip(ids, weights, strict=True):
        gate, up, down = (nk.dequantize(stack[expert], dtype="float64") for stack in stacks)
        total += weight * down @ (gate @ x / (1 + np.exp(-gate @ x)) * (up @ x))
    return total


def microseconds(calls: Sequence[Callable[[], Any]], wait: Callable[[], Any]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for call in calls:
            call()
        wait()
        times.append((time.perf_counter() - start) / len(calls))
    return 1e6 * statistics.median(times)


def bytes_per_microsecond(xp: Any, wait: Callable[[], Any]) -> float:
    """Of a reduction over more memory than a cache holds, on as many threads as the layer has."""
    words = xp.ones(1 << 26, np.uint32)
    if xp is not np:
        return words.nbytes / microseconds([words.max] * 10, wait)
    parts = np.array_split(words, nk.get_num_threads())
    with ThreadPoolExecutor(len(parts)) as threads:
        return words.nbytes / microseconds([lambda: list(threads.map(np.max, parts))], wait)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="default: cpu")
    parser.add_argument("--qtype", default="q4_k", help="the weights' type (default: q4_k)")
    parser.add_argument("--tokens", type=int, default=1, help="the batch (default: 1)")
    parser.add_argument("--experts", type=int, default=EXPERTS, help=f"default: {EXPERTS}")
    options = parser.parse_args()
    if options.tokens < 1 or options.experts < CHOICES:
        parser.error(f"expected at least 1 token and {CHOICES} experts")
    rng, shapes = np.random.default_rng(0), [(INTERMEDIATE, HIDDEN)] * 2 + [(HIDDEN, INTERMEDIATE)]
    try:
        on_host = [random_stack(options.experts, *shape, options.qtype, rng) for shape in shapes]
        gate, up, down = (stack.to(options.device) for stack in on_host)
    except (ValueError, nk.CudaUnavailableError) as error:
        parser.error(str(error))
    xp = np if options.device == "cpu" else importlib.import_module("cupy")
    wait = (lambda: None) if xp is np else xp.cuda.get_current_stream().synchronize

    def layer(x: Any, ids: Any, weights: Any) -> Callable[[], Any]:
        x, ids, weights = map(xp.asarray, (x, ids, weights))
        return lambda: nk.moe(x, gate, up, down, ids, weights)

    # Requests take turns, so that each finds its experts in memory and not in a cache.
    router = rng.standard_normal((HIDDEN, options.experts), np.float32) / HIDDEN**0.5
    inputs = rng.standard_normal((REQUESTS, options.tokens, HIDDEN), np.float32)
    requests = [(x, *route(x @ router)) for x in inputs]
    calls = [layer(*request) for request in requests]

    expected = one_token_in_float64(on_host, *(array[0] for array in requests[0]))
    error = np.linalg.norm(calls[0]()[0].tolist() - expected) / np.linalg.norm(expected)
    if not error < TOLERANCE:
        raise SystemExit(f"the result is off by {error:.3f}; expected under {TOLERANCE}")

    used = statistics.mean(len(np.unique(ids)) for _, ids, _ in requests)
    nbytes = used * sum(stack[0].nbytes for stack in (gate, up, down))
    elapsed, rate = microseconds(calls, wait), bytes_per_microsecond(xp, wait)
    print(f"A call uses {used:.0f} of {options.experts} experts, which have {nbytes / 1e6:.1f} MB.")
    print(f"error:        {error:.4f} of the result in float64")
    print(f"layer:        {elapsed:.0f} us, {nbytes / elapsed / 1e3:.1f} GB/s")
    print(f"memory limit: {nbytes / rate:.0f} us, {rate / 1e3:.1f} GB/s")


if __name__ == "__main__":
    main()
