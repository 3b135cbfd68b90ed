"""Many calls, and arrays of more than 2**31 elements."""

import gc
import sys

import numpy as np
import pytest

import numbakern as nk
from tests.api.calls import call_named, converted
from tests.devices import resident_bytes
from tests.sanitized import unless_sanitized

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, and lazy zeros")
IN_THE_LOOP = ("sample", "quantized_linear", "lookup, skip", "lru_cache_populate_byte", "softmax")


def memory_in_use(device):
    gc.collect()
    on_gpu = 0
    if device.name != "cpu":  # not the GPU's own total, which counts other processes
        from numbakern.runtime.host.cuda import scratch

        on_gpu = len(scratch._pieces) + device.xp.get_default_memory_pool().total_bytes()
    return np.array([resident_bytes(), on_gpu, sys.getallocatedblocks()])


@unless_sanitized("the tool's own memory would count")
def test_memory_is_flat_over_a_hundred_thousand_calls(device):
    calls = [call_named(name, device) for name in IN_THE_LOOP]
    calls = [(function, converted(arguments, device.array)) for function, arguments in calls]

    def run(rounds):
        for _ in range(rounds):
            for function, arguments in calls:
                function(**arguments)
        return memory_in_use(device)

    before = run(1000)
    host_bytes, gpu_bytes, objects = run(100_000 // len(calls)) - before
    assert host_bytes < 2**20 and gpu_bytes <= 0 and objects < 1000


def test_rows_past_two_billion_logits(device):
    logits = device.xp.zeros((2**15 + 1, 2**16), np.float16)
    logits[-1, 777] = 50
    assert nk.sample(logits, indices=[2**15], seed=0).tolist() == [777]
    assert nk.sample(logits, temperature=0.0, seed=0)[-2:].tolist() == [0, 777]
    ids = device.xp.full((len(logits), 1), -1, np.int32)
    ids[-1] = 777
    nk.sampling.apply_penalties(logits, ids, presence=8.0, out=logits)
    assert logits[-1, 777].item() == 42
