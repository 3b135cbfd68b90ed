"""What surrounds the compiling of a function for either device."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from numbakern.runtime import numba_compat

T = TypeVar("T")
#: Numba keeps millions of small objects, which the collector would walk again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 10_000_000


@contextlib.contextmanager
def compiling(for_cuda: bool) -> Iterator[None]:
    with numba_compat.shortcuts(for_cuda):
        thresholds = gc.get_threshold()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        try:
            yield
        finally:
            # Numba leaves cycles of exceptions, whose tracebacks hold every caller's variables.
            if gc.isenabled():
                gc.collect(0)
            gc.set_threshold(*thresholds)


def uninterrupted(work: Callable[[], T]) -> T:
    """Run `work` to its end even if Ctrl-C stops the wait for it.

    An interrupt inside Numba could leave its lock held, or our changes to it in place. Only the
    main thread is interrupted, so that hands the work to another.
    """
    main = threading.main_thread()
    if threading.current_thread() is not main or not main.is_alive():
        return work()
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="numbakern-compiler")
    thread.start()
    thread.join()
    return outcome.result()
