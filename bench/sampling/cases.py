"""Sampling at a vocabulary of 128,512, over four kinds of random logits and some that are not."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.harness import limit, timers
from bench.harness.case import Case, Trial, require
from bench.harness.setting import Setting
from bench.peers import cpu_sampling, flashinfer
from bench.sampling import step
from bench.sampling.jobs import JOBS, Job
from bench.sampling.rows import DISTINCT_ROWS, RANDOM_KINDS, VOCABULARY, logits_of, rows_of

INPUTS = 8
#: The batch at which a peer's results are checked.
_PEER_BATCH = 16
ROW_CHOICES = ("random", "sorted", "constant")
Kind = str | Path


@functools.lru_cache(maxsize=32)
def _rows_on(setting: Setting, *description: Any) -> Any:
    return setting.xp.asarray(rows_of(*description))


class _Peer(NamedTuple):
    #: Turns one of our arrays into one of its own.
    array: Callable[[Any], Any]
    call: Callable[..., Any]


@functools.cache
def _gpu_samplers(setting: Setting) -> list[flashinfer.Samplers]:
    return flashinfer.find_samplers() if setting.torch else []


def _peers(setting: Setting, job: Job) -> dict[str, _Peer]:
    method = job.peer_method
    if method is None:
        return {}
    if setting.is_gpu:
        able = [peer for peer in _gpu_samplers(setting) if peer.does(method, job.settings)]
        return {peer.name: _Peer(setting.to_torch, getattr(peer, method)) for peer in able}
    may_tune = "sample" in method and "top_k" not in job.settings
    found = cpu_sampling.peers(setting.torch, method, may_tune)
    return {name: _Peer(library.array, code) for name, (library, code) in found.items()}


@functools.cache
def _checked_peers(setting: Setting, job: Job) -> dict[str, _Peer]:
    row, found = rows_of(RANDOM_KINDS[0], VOCABULARY, job.form, job.dtype)[0], {}
    for name, (array, code) in _peers(setting, job).items():
        call = functools.partial(code, **job.peer_settings)
        copies = array(setting.xp.asarray(np.stack([row] * _PEER_BATCH)))

        def run(_: int, call: Callable[..., Any] = call, copies: Any = copies) -> np.ndarray:
            return setting.to_numpy(call(copies))

        require(job.is_right(run, row, _PEER_BATCH, is_peer=True), f"{name} gives a wrong result")
        found[name] = _Peer(array, call)
    return found


def _trial(setting: Setting, name: str, kind: Kind, vocabulary: int, batch: int) -> Trial:
    job, xp = JOBS[name], setting.xp
    description = kind, vocabulary, job.form, job.dtype
    rows, first = _rows_on(setting, *description), rows_of(*description)[0]
    inputs = [rows[(xp.arange(batch) + 5 * number) % DISTINCT_ROWS] for number in range(INPUTS)]

    def check() -> None:
        """In launches of the size that is timed."""
        copies = rows[xp.zeros(batch, int)]

        def run(number: int) -> np.ndarray:
            result = job.on_copies(xp, copies, number)
            return setting.to_numpy(result[-1:] if result.shape == copies.shape else result)

        require(job.is_right(run, first, batch), f"{name} on {kind} gives a wrong result")

    peers = {}
    if kind in RANDOM_KINDS and vocabulary == VOCABULARY:
        for peer, (array, call) in _checked_peers(setting, job).items():
            calls = [functools.partial(call, array(values)) for values in inputs]
            peers[peer] = timers.in_torch_graph(setting.torch, calls) if setting.is_gpu else calls
    return Trial(job.calls(xp, inputs), [limit.reader(x) for x in inputs], check, peers)


def _row_sets(setting: Setting) -> Iterator[tuple[str, Sequence[Kind], int]]:
    """What follows a case's name, its kinds of rows, and their vocabulary."""
    kinds = RANDOM_KINDS, [f"sorted {kind}" for kind in RANDOM_KINDS], ["constant"]
    for choice, chosen in zip(ROW_CHOICES, kinds, strict=True):
        if choice in setting.options.rows:
            yield f", {choice}" * (choice != "random"), chosen, VOCABULARY
    if file := setting.options.logits:
        vocabulary = logits_of(file, 0).shape[1]
        yield ", real", [file], vocabulary
        yield ", random like real", RANDOM_KINDS, vocabulary


def cases(setting: Setting) -> Iterator[Case]:
    timer = setting.timer(timers.graph(16, 5))
    for suffix, kinds, vocabulary in _row_sets(setting):
        for name, job in JOBS.items():
            for batch in (1, 16, 64, 512) if setting.is_gpu else (1, 16):
                if setting.wants(name, batch):
                    trials = (_trial(setting, name, kind, vocabulary, batch) for kind in kinds)
                    nbytes = job.traffic * batch * vocabulary * np.dtype(job.dtype).itemsize
                    recorded = () if suffix else job.recorded_as or [name]
                    yield Case("sampling", name + suffix, batch, nbytes, timer, trials, recorded)
    if "random" in setting.options.rows:
        yield from step.cases(setting)
