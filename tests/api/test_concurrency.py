"""Threads and forks."""

import os

import pytest

from tests.runtime.subprocesses import run_code

PROGRAM = """
    import os, signal, threading
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np, numbakern as nk

    rng = np.random.default_rng(0)
    table = nk.EmbeddingTable.from_float(rng.standard_normal((20_000, 256)), "int8")
    cache, offsets = nk.EmbeddingCache([table], load_factor=0.05), np.arange(0, 32_001, 1000)
    w = nk.quantize(rng.standard_normal((8000, 256)), "q4_k")
    requests = rng.integers(0, 20_000, (8, 32_000))

    def run(number):  # each step is large enough to be shared among threads
        logits = nk.quantized_linear(cache.lookup(requests[number % 8], offsets), w)
        return nk.sample(logits, temperature=300.0, seed=1).tolist()

    def keep_busy():
        while not stop.is_set():
            run(1)

    expected, stop, statuses = [run(number) for number in range(8)], threading.Event(), []
    with ThreadPoolExecutor(4) as pool:
        agree = list(pool.map(run, range(40))) == expected * 5
        busy = pool.submit(keep_busy)  # so that some forks come in the middle of a lookup
        for number in range(8):
            if os.fork() == 0:
                signal.alarm(60)
                os._exit(run(number) != expected[number])
            statuses.append(os.wait()[1])
        stop.set()
        busy.result()
    print(agree, set(statuses))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_threads_and_forked_children_agree_with_calls_in_turn():
    assert run_code(PROGRAM, NUMBA_NUM_THREADS=5) == "True {0}"
