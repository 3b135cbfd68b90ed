"""Ctrl-C, at any moment, leaves everything usable."""

import signal

import pytest

from tests.runtime.subprocesses import run_code

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timers")


def test_interrupts_leave_a_cache_unlocked_and_right(device):
    printed = run_code(f"""
        import random, signal, threading
        import numpy as np, numbakern as nk
        from tests.devices import Cpu, Cuda

        device = Cpu() if {device.name!r} == "cpu" else Cuda()
        table = nk.EmbeddingTable.from_float(np.arange(9999.0)[:, None].repeat(4, 1), "fp32")
        caches = [nk.EmbeddingCache([table], device=device.name, load_factor=0.01) for _ in "ab"]
        offsets = device.array(np.arange(65))

        def is_right(cache):
            rows = np.random.randint(0, 300, 64)
            found = device.numpy(cache.lookup(device.array(rows), offsets))
            return found.tobytes() == table.data[rows].tobytes()

        def work():
            is_right(caches[0]), caches[1].stats()
            caches[1].update(0, np.random.randint(0, 300, 9), np.random.rand(9, 4))

        work(), work(), work()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        failures = 0
        for _ in range(1500):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 1e-3))
                while True:
                    work()
            except KeyboardInterrupt:
                other = threading.Thread(target=work, daemon=True)
                other.start(), other.join(20)
                assert not other.is_alive(), "a lock is still held"
                failures += not all(map(is_right, caches))
        print(failures)
    """)
    assert printed == "0"


def test_an_interrupted_first_call_leaves_the_collector_and_numba_alone(tmp_path):
    printed = run_code(
        """
        import gc, signal
        import numba, numpy as np, numbakern as nk

        thresholds, interrupts = gc.get_threshold(), []
        w = nk.quantize(np.float32([[2, 3]]), "f32")
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for delay in (0.01, 0.03, 0.1):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    nk.dequantize(w)
            except KeyboardInterrupt:
                interrupts.append(gc.isenabled())
        print(nk.dequantize(w), numba.njit(lambda: np.ones(2).sum())(), interrupts)
        print(gc.get_threshold() == thresholds)
        """,
        NUMBAKERN_CACHE_DIR=tmp_path,
    )
    assert printed == "[[2. 3.]] 2.0 [True, True, True]\nTrue"
