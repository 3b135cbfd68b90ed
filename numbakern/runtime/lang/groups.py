"""Cooperative groups: the threads that do one task together, for code that both devices share."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.runtime.lang.core import device_function, local_array


class ThreadGroup(NamedTuple):
    size: int
    #: ``rank()`` is this thread's number in the group.
    rank: Callable[..., Any]
    #: ``sync()`` waits for the group, whose threads then see each other's writes.
    sync: Callable[..., Any]
    #: ``memory(dtype, count)`` makes a function that gives the group's values. Call it once a task.
    memory: Callable[..., Any]


#: A CPU task.
SINGLE_THREAD = ThreadGroup(
    1, device_function(lambda: 0), device_function(lambda: None), local_array
)
