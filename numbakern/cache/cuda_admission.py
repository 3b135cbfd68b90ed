"""Queueing a call's steps on the GPU, where the host need not look at anything between them."""

from collections.abc import Callable
from typing import Any

from numbakern.cache.cuda_fetch import blocks_to_fetch
from numbakern.cache.cuda_find import begin_call, blocks_to_search, find_rows
from numbakern.cache.cuda_settle import settle_misses
from numbakern.cache.requests import Call
from numbakern.cache.sets import State


def bind_steps(place: Any, state: State, describe: Callable[..., Call]) -> Callable[..., None]:
    """Make a function that does `begin`, `find` and `settle` for ``describe(*given)``."""
    launch = begin_call.on(place).bind_with(
        [find_rows.on(place), settle_misses.on(place)], describe
    )

    def queue_steps(place: Any, positions: int, capacity: int, given: tuple[Any, ...]) -> None:
        blocks = 1, blocks_to_search(positions), blocks_to_fetch(place, capacity, state.slots)
        launch(place.stream, blocks, given)

    return queue_steps
