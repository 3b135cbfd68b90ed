"""The threads that do one task together, for kernel bodies that both devices share."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.runtime.language import helper, local_array


class Team(NamedTuple):
    size: int
    #: ``member()`` is this thread's number in the team.
    member: Callable[..., Any]
    #: ``sync()`` waits for the team, whose threads then see each other's writes.
    sync: Callable[..., Any]
    #: ``memory(dtype, count)`` makes a function that gives the team's values. Call it once a task.
    memory: Callable[..., Any]


#: A CPU task.
ALONE = Team(1, helper(lambda: 0), helper(lambda: None), local_array)
