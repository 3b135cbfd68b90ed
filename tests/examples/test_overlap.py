import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import numbakern as nk
from tests.runtime.subprocesses import run_python


def test_the_example_times_both_ways():
    assert re.fullmatch(
        r"in turn: [\d.]+ ms\noverlapped: [\d.]+ ms",
        run_python("examples/overlap.py", "--tokens", 2),
    )


def test_python_runs_while_a_submitted_layer_is_half_written():
    w, x = nk.quantize(np.ones((8192, 2048)), "f16"), np.ones((256, 2048), np.float32)
    nk.quantized_linear(x[:2], w)
    out, seen = np.zeros((256, 8192), np.float32), set()
    with ThreadPoolExecutor(1) as executor:
        for _ in range(20):  # a busy machine may not wake this thread in time
            out.fill(0)
            pending = executor.submit(nk.quantized_linear, x, w, out=out)
            while not pending.done():
                seen.add((float(out[0, 0]), float(out[-1, -1])))
                time.sleep(0.001)
            assert (pending.result() == 2048).all()
            if (2048, 0) in seen:
                break
    assert (2048, 0) in seen
