"""What the cache benchmark's two kinds of cases share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bench.cache.workload import Request, Workload
from bench.harness import limit, timers
from bench.harness.case import Calls, Timer, Trial
from bench.harness.setting import Setting

WARM_UP, TIMED = 5, 100


class Bags(NamedTuple):
    batch: int
    pooling: int
    is_varied: bool

    def requests(self, work: Workload, count: int, is_zipf: bool = False) -> list[Request]:
        return work.requests(count, *self, is_zipf)


class Prepared(NamedTuple):
    trial: Trial
    nbytes: int
    timer: Timer
    details: dict[str, float]


def repeating(setting: Setting) -> Timer:
    """For calls that may be made again and again."""
    return setting.timer(timers.events(WARM_UP))


def repeats(setting: Setting) -> int:
    return WARM_UP + TIMED if setting.is_gpu else 8


def reads(setting: Setting, nbytes: int) -> Calls:
    """Reads of `nbytes` in one run each, which random rows cannot match."""
    buffers = [setting.xp.ones(max(nbytes, 16) & -16, np.uint8) for _ in range(8)]
    return [limit.reader(buffer) for buffer in buffers] * 3


def _copies(setting: Setting, nbytes: int) -> Calls:
    """The same, from where the tables are."""
    if not setting.is_gpu or not nbytes:
        return reads(setting, nbytes)
    pinned, target = setting.xp.cuda.alloc_pinned_memory(nbytes), setting.xp.empty(nbytes, np.uint8)
    return [lambda: target.data.copy_from_host_async(pinned.ptr, nbytes)] * 25


def repeated(
    setting: Setting,
    call: Callable[[], Any],
    nbytes: int,
    check: Callable[[], None],
    details: dict[str, float],
    peers: dict[str, Calls],
) -> Prepared:
    """One call that reads `nbytes`, made again and again."""
    trial = Trial([call] * repeats(setting), reads(setting, nbytes), check, peers)
    return Prepared(trial, nbytes, repeating(setting), details)


def in_sequence(
    setting: Setting,
    calls: Calls,
    nbytes: int,
    check: Callable[[], None],
    miss_rate: float,
    peers: dict[str, Calls],
) -> Prepared:
    """Calls that each change the cache, and fetch about `nbytes`."""
    trial = Trial(calls, _copies(setting, nbytes), check, peers)
    timer = timers.events(WARM_UP) if setting.is_gpu else timers.once_each(WARM_UP)
    return Prepared(trial, nbytes, timer, {"miss rate": miss_rate})
