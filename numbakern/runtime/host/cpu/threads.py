"""The process's one thread pool, and how many threads a launch may have."""

import ctypes
import functools
import os
from collections.abc import Callable

import numba

from numbakern.runtime.host.buffer import ALIGNMENT
from numbakern.runtime.host.checks import check_integer
from numbakern.runtime.host.cpu import thread_pool

_MOST_THREADS: int = numba.config.NUMBA_NUM_THREADS
_WORDS = thread_pool.state_words(_MOST_THREADS)
# It is never freed, since workers may still read it while the interpreter exits.
_calloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
    ("PyMem_RawCalloc", ctypes.pythonapi)
)
POOL: int = _calloc(8 * _WORDS + ALIGNMENT, 1) + ALIGNMENT - 1 & -ALIGNMENT
_state = (ctypes.c_int64 * _WORDS).from_address(POOL)
_state[thread_pool.MOST_THREADS] = _MOST_THREADS


def set_num_threads(n: int) -> None:
    """Let CPU kernels use up to `n` threads, whichever thread calls them.

    The most is the number of cores, or `NUMBA_NUM_THREADS` if that is set.
    """
    _state[thread_pool.MOST_THREADS] = check_integer("n", n, 1, _MOST_THREADS)


def get_num_threads() -> int:
    """The most threads that a CPU kernel uses."""
    return _state[thread_pool.MOST_THREADS]


@functools.cache
def runner() -> Callable[[int, bytes], None]:
    """``run(POOL, launches)``."""
    _state[thread_pool.WORKER_FUNCTION] = thread_pool.work.loaded().c_address
    return thread_pool.run.loaded().from_python


def _after_fork() -> None:
    """A child inherits the pool's state but not its threads, so it starts its own."""
    _state[thread_pool.IS_OWNED] = _state[thread_pool.STARTED] = _state[thread_pool.UNCLAIMED] = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
