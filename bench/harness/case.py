"""What a benchmark case is, and how any case becomes a result."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from bench.peers import recorded

#: One call for each of the inputs that a contestant rotates over.
Calls = Sequence[Callable[[], Any]]
#: Gives the microseconds per call of each contestant.
Timer = Callable[[dict[str, Calls]], dict[str, float]]


class WrongResultError(Exception):
    """A contestant's result is wrong, so its time would mean nothing."""


def require(is_right: bool, what: str) -> None:
    if not is_right:
        raise WrongResultError(what)


@dataclass
class Trial:
    """One kind of input. `check` raises `WrongResultError`, and runs before anything is timed."""

    ours: Calls
    #: The same bytes, moved by a kernel that does nothing else.
    limit: Calls
    check: Callable[[], None]
    peers: dict[str, Calls] = field(default_factory=dict)


@dataclass
class Case:
    """A row of the report. Its times are geometric means over its trials."""

    family: str
    name: str
    batch: int
    nbytes: int
    timer: Timer
    trials: Iterable[Trial]
    #: The rows of peer-times.csv whose times add up to the same work on a GPU.
    recorded_as: Sequence[str] = ()
    #: Other figures, which a check or the timer may fill in.
    details: dict[str, float] = field(default_factory=dict)


@dataclass
class Result:
    family: str
    case: str
    batch: int
    device: str
    us: float
    gb_per_s: float
    limit_us: float
    peer: str | None
    peer_us: float | None
    #: Whether the peer's time comes from peer-times.csv, and not from this run.
    peer_is_recorded: bool
    #: Every peer's time. `peer` is the fastest.
    peers: dict[str, float]
    details: dict[str, float]
    #: Those of `peers` that did not run, and whose times come from peer-times.csv.
    recorded_peers: list[str]


def measure(case: Case, device: str, hardware: str) -> Result:
    timings = []
    for trial in case.trials:
        trial.check()
        timings.append(case.timer({"ours": trial.ours, "limit": trial.limit, **trial.peers}))
    means = {name: statistics.geometric_mean(t[name] for t in timings) for name in timings[0]}
    us, limit_us = means.pop("ours"), means.pop("limit")
    on_record = recorded.peer_times(case.family, case.recorded_as, case.batch, hardware)
    were_run = {recorded.without_version(name) for name in means}
    absent = {n: t for n, t in on_record.items() if recorded.without_version(n) not in were_run}
    peers = means | absent
    peer = min(peers, key=peers.__getitem__, default=None)
    speed, is_recorded = case.nbytes / us / 1e3, peer in absent
    return Result(
        case.family,
        case.name,
        case.batch,
        device,
        us,
        speed,
        limit_us,
        peer,
        peers.get(peer),
        is_recorded,
        peers,
        case.details,
        list(absent),
    )
