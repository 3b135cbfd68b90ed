"""Sampling at a vocabulary of 128,512, over four kinds of random logits and some that are not."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import numbakern as nk
from bench import limit, sampling_peers, timers
from bench.harness import Case, Trial, require
from bench.sampling_jobs import JOBS, Job
from bench.sampling_rows import DISTINCT_ROWS, RANDOM_KINDS, VOCABULARY, logits_of, rows_of
from bench.setting import Setting

INPUTS = 8
ROW_CHOICES = ("random", "sorted", "constant")
Kind = str | Path


@functools.lru_cache(maxsize=32)
def _rows_on(setting: Setting, *description: Any) -> Any:
    return setting.xp.asarray(rows_of(*description))


@functools.cache
def _checked_peers(setting: Setting, job: Job) -> dict[str, tuple[Any, Callable[..., Any]]]:
    if setting.is_gpu or job.peer_method is None:
        return {}
    may_tune, found = "sample" in job.peer_method and "top_k" not in job.settings, {}
    row = rows_of(RANDOM_KINDS[0], VOCABULARY, job.form, job.dtype)[0]
    for name, (lib, code) in sampling_peers.peers(setting.torch, job.peer_method, may_tune).items():
        call, copies = functools.partial(code, **job.peer_settings), lib.array(np.stack([row] * 16))
        is_right = job.is_right(lambda _, c=call, x=copies: np.asarray(c(x)), row, 16, is_peer=True)
        require(is_right, f"{name} gives a wrong result")
        found[name] = lib, call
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
        for peer, (lib, call) in _checked_peers(setting, job).items():
            peers[peer] = [functools.partial(call, lib.array(values)) for values in inputs]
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


def _ordinary_call(setting: Setting) -> Case:
    trial = _trial(setting, "from_logits", RANDOM_KINDS[0], VOCABULARY, 1)
    logits = _rows_on(setting, RANDOM_KINDS[0], VOCABULARY, "logits", np.float32)
    settings = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "seed": 1}
    trial.ours = [
        functools.partial(nk.sample, logits[step : step + 1], offset=step, **settings)
        for step in range(INPUTS)
    ]
    return Case("sampling", "ordinary call", 1, 4 * VOCABULARY, timers.back_to_back(1000), [trial])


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
    if setting.is_gpu and setting.wants("ordinary call", 1):
        yield _ordinary_call(setting)
