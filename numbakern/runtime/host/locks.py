"""Locks that a fork waits for, so that a child inherits none held and no work half done."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from typing import Any

from numba.core.compiler_lock import global_compiler_lock

_locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_forking = threading.Lock()
_held: list[Any] = []


def fork_safe_lock() -> threading.Lock:
    """Its holder may compile, and take such locks that were made later, but no earlier ones."""
    lock = _locks[next(_numbers)] = threading.Lock()
    return lock


def _take(lock: Any) -> None:
    lock.acquire()
    _held.append(lock)


def _take_all() -> None:
    _take(_forking)
    taken: set[Any] = set()
    # A holder that we wait for may make more locks meanwhile.
    while waiting := [lock for ref in _locks.valuerefs() if (lock := ref()) and lock not in taken]:
        for lock in waiting:
            _take(lock)
        taken.update(waiting)
    _take(global_compiler_lock)


def _release_all() -> None:
    while _held:
        lock = _held.pop()
        lock.release()
        if lock is _forking:  # another fork may now be adding its own
            return


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
