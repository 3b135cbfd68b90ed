"""How many threads a CPU launch gets."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any

import numba

from numbakern.runtime.checks import check_integer

#: Below this much work, in nanoseconds, waking the pool costs more than it saves.
_WORTH_SHARING = {"workqueue": 200_000, "omp": 20_000, "tbb": 20_000}

_count: int = numba.config.NUMBA_NUM_THREADS
_pool_is_lost, _forked_alone = False, True
#: workqueue aborts the process if two parallel launches overlap.
_workqueue_lock, _no_lock = threading.Lock(), contextlib.nullcontext()


def set_num_threads(n: int) -> None:
    """Let CPU kernels use up to `n` threads, whichever thread calls them.

    The most is Numba's pool size: the number of cores, or `NUMBA_NUM_THREADS` if that is set.
    """
    global _count
    _count = check_integer("n", n, 1, numba.config.NUMBA_NUM_THREADS)


def get_num_threads() -> int:
    """The most threads that a CPU kernel uses."""
    return 1 if _pool_is_lost else _count


def layer() -> str:
    """Numba's threading layer. Asking starts it."""
    try:
        return numba.threading_layer()
    except ValueError:
        numba.get_num_threads()
        return numba.threading_layer()


def threads_for(tasks: int, nanoseconds: float) -> int:
    """The threads to share `tasks` among, which would take one thread about `nanoseconds`."""
    threads = min(get_num_threads(), tasks)
    if threads < 2 or nanoseconds < _WORTH_SHARING["omp"]:  # a small call starts no pool
        return 1
    return threads if nanoseconds >= _WORTH_SHARING[layer()] else 1


def run_on_pool(entry: Callable[..., None], *arguments: Any) -> None:
    """Call `entry` with Numba's thread count, which is per calling thread, set to ours."""
    with _workqueue_lock if layer() == "workqueue" else _no_lock:
        callers, ours = numba.get_num_threads(), _count
        if callers == ours:
            entry(*arguments)
            return
        numba.set_num_threads(ours)
        try:
            entry(*arguments)
        finally:
            numba.set_num_threads(callers)


def _before_fork() -> None:
    global _forked_alone
    _forked_alone = threading.active_count() == 1


def _after_fork() -> None:
    """A child inherits the pool's state but not its threads.

    Only TBB starts them again, and only if no other thread kept it from stopping them.
    """
    global _pool_is_lost
    try:
        _pool_is_lost |= not (numba.threading_layer() == "tbb" and _forked_alone)
    except ValueError:
        _pool_is_lost = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
