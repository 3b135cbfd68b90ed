"""The thread pool, alone and beside torch's."""

import os
import threading
import time

import numpy as np
import pytest

import numbakern as nk
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, i64
from tests.runtime.subprocesses import run_code

LONG = 10**9
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@jit.CpuKernel
def meet(task: i64, arrived: Pointer[i64], everyone: i64, spins: i64, met: Pointer[i64]):
    """Waits, for so many spins at most, until `everyone` has arrived."""
    nl.ordered_add(arrived, 1)
    for _ in range(spins):
        if nl.ordered_load(arrived) >= everyone:
            met[task] = 1
            return
        nl.yield_core()


@jit.CpuKernel
def count_runs(task: i64, runs: Pointer[i64]):
    nl.atomic_add(runs + task, 1)


def all_meet(tasks, nanoseconds=LONG, spins=20_000_000):
    met = np.zeros(tasks, np.int64)
    with CpuContext() as context:
        context.launch(meet, tasks, nanoseconds, np.zeros(1, np.int64), tasks, spins, met)
    return bool(met.all())


@pytest.mark.skipif(nk.get_num_threads() < 2, reason="needs two threads")
def test_only_long_work_is_shared_and_only_among_the_threads_allowed():
    assert all_meet(2) and not all_meet(2, nanoseconds=1000, spins=1000)
    before = nk.get_num_threads()
    nk.set_num_threads(1)
    try:
        assert not all_meet(2, spins=1000)
    finally:
        nk.set_num_threads(before)
    with pytest.raises(ValueError, match="n is 0"):
        nk.set_num_threads(0)


@needs_fork
def test_every_worker_wakes_from_sleep_and_a_child_gets_its_own():
    printed = run_code(
        """
        import os, time
        from tests.runtime.host.test_threads import all_meet

        first = all_meet(9)
        time.sleep(2)
        used = time.process_time()
        time.sleep(0.5)
        is_asleep = time.process_time() - used < 0.05
        if os.fork() == 0:
            os._exit(not all_meet(9))
        print(first, is_asleep, all_meet(9), all_meet(3), os.wait()[1])
        """,
        NUMBA_NUM_THREADS=9,
    )
    assert printed == "True True True True 0"


def test_each_task_runs_once_while_callers_compete_for_the_pool():
    def launch_many(runs):
        for number in range(3000):
            with CpuContext() as context:
                context.launch(count_runs, 1 + number % 50, LONG, runs)

    counts = np.zeros((3, 51), np.int64)
    callers = [threading.Thread(target=launch_many, args=(runs,)) for runs in counts]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert counts.tolist() == [list(range(3000, -1, -60))] * 3


def test_python_runs_while_a_kernel_does():
    arrived, met = np.zeros(1, np.int64), np.zeros(1, np.int64)

    def wait_in_a_kernel():
        with CpuContext() as context:
            context.launch(meet, 1, 0, arrived, 2, 20_000_000, met)

    waiter = threading.Thread(target=wait_in_a_kernel)
    waiter.start()
    while waiter.is_alive() and not arrived[0]:
        time.sleep(0.001)
    arrived[0] = 2
    waiter.join()
    assert met[0] == 1


def test_the_thread_count_changes_no_result():
    logits = np.random.default_rng(0).standard_normal((64, 5000), np.float32)
    expected, before = nk.sample(logits, seed=1, top_p=0.9), nk.get_num_threads()
    nk.set_num_threads(1)
    try:
        assert nk.sample(logits, seed=1, top_p=0.9).tolist() == expected.tolist()
    finally:
        nk.set_num_threads(before)


@needs_fork
def test_torch_keeps_its_threads_and_its_children_do_not_hang(torch):
    printed = run_code("""
        import numpy as np, numbakern as nk, torch

        logits = np.random.default_rng(0).standard_normal((64, 50_000), np.float32)
        nk.sample(logits[:1, :100])
        torch.ones(4_000_000).exp().sum()

        def in_worker(seeds):
            return nk.sample(logits, seed=seeds[0]).tolist()

        loader = torch.utils.data.DataLoader(
            [1, 2], num_workers=2, collate_fn=in_worker, multiprocessing_context="fork", timeout=99
        )
        found = list(loader)
        torch.set_num_threads(1)
        torch.ones(10**6).sum()
        print(found == [in_worker([1]), in_worker([2])], torch.get_num_threads())
    """)
    assert printed.splitlines()[-1] == "True 1"
