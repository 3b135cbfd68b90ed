"""Continuous batching on made-up logits: requests come and go, each with its settings and seed.

A slot of the batch holds one request. All that differs between requests is in arrays with an entry
for each slot, so on a GPU one captured graph serves every step. Each request then runs alone, to
show that its tokens do not depend on its company.
"""

from __future__ import annotations

import argparse
import importlib
import sys
from collections import deque
from typing import Any, NamedTuple

import numpy as np

import numbakern as nk

VOCABULARY, PADDED_VOCABULARY, STATES = 50_257, 50_304, 64
LONGEST_PROMPT, LONGEST_ANSWER = 12, 24


class Request(NamedTuple):
    arrives: int  # at this step
    prompt: list[int]
    length: int
    #: Its entry in each of `Server.settings`.
    settings: dict[str, Any]


def made_up_requests(count: int) -> list[Request]:
    rng = np.random.default_rng(1)
    return [
        Request(
            arrives=2 * number,
            prompt=rng.integers(VOCABULARY, size=rng.integers(1, LONGEST_PROMPT + 1)).tolist(),
            length=int(rng.integers(4, LONGEST_ANSWER + 1)),
            settings={
                "temperature": rng.choice([0, 0.7, 1.2]),
                "top_k": rng.choice([0, 40]),
                "top_p": rng.choice([0.9, 1]),
                "repetition": rng.choice([1, 1.3]),
                "frequency": rng.choice([0, 0.5]),
                "seed": 1000 + number,
            },
        )
        for number in range(count)
    ]


class Server:
    """`xp` is NumPy or CuPy."""

    def __init__(self, xp: Any, slots: int) -> None:
        self.xp, self.slots = xp, slots
        # The "model" looks up the next logits by the last token. As in many, its rows are padded.
        table = np.random.default_rng(0).standard_normal((STATES, PADDED_VOCABULARY), np.float32)
        self.table, self.logits = xp.asarray(3 * table), xp.empty((slots, PADDED_VOCABULARY), "f")
        reals, integers = ("temperature", "top_p", "repetition", "frequency"), ("top_k", "seed")
        self.settings = {name: xp.zeros(slots, np.float32) for name in reals}
        self.settings |= {name: xp.zeros(slots, np.int64) for name in integers}
        self.tokens, self.states, self.lengths, self.prompt_lengths = xp.zeros((4, slots), np.int64)
        self.answers = xp.zeros((slots, LONGEST_ANSWER), np.int64)
        self.prompts = xp.zeros((slots, LONGEST_PROMPT), np.int64)
        self.places, self.is_next = xp.arange(LONGEST_ANSWER), xp.zeros(self.answers.shape, bool)
        self.penalties = nk.sampling.Penalties(
            self.answers,
            self.prompts,
            output_lengths=self.lengths,
            prompt_lengths=self.prompt_lengths,
            repetition=self.settings["repetition"],
            frequency=self.settings["frequency"],
        )
        self.step = self._step if xp is np else self._captured()

    def _step(self) -> None:
        """It makes no array, since CuPy's pool would reuse one that a graph still writes."""
        xp, names = self.xp, ("temperature", "top_k", "top_p", "seed")
        xp.remainder(self.tokens, STATES, out=self.states)
        xp.take(self.table, self.states, axis=0, out=self.logits)
        nk.sample(
            self.logits[:, :VOCABULARY],
            penalties=self.penalties,
            offset=self.lengths,  # a request's own step, whenever it joined
            out=self.tokens,
            **{name: self.settings[name] for name in names},
        )
        xp.equal(self.places, self.lengths[:, None], out=self.is_next)
        xp.copyto(self.answers, self.tokens[:, None], where=self.is_next)
        self.lengths += 1

    def _captured(self) -> Any:
        self._step()  # compiles
        with self.xp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            self._step()
            return stream.end_capture().launch

    def _admit(self, slot: int, request: Request) -> None:
        """What an earlier request left lies beyond the lengths, where nothing reads it."""
        for name, value in request.settings.items():
            self.settings[name][slot] = value
        self.prompts[slot, : len(request.prompt)] = self.xp.asarray(request.prompt)
        self.prompt_lengths[slot], self.lengths[slot] = len(request.prompt), 0
        self.tokens[slot] = request.prompt[-1]

    def serve(self, requests: list[Request]) -> tuple[list[list[int]], int]:
        """Each request's answer, and the steps that all took."""
        waiting, free, steps = deque(enumerate(requests)), list(range(self.slots)), 0
        running: dict[int, tuple[int, int]] = {}  # by slot: a request's number, and its last step
        answers: list[list[int]] = [[] for _ in requests]
        while waiting or running:
            while waiting and free and waiting[0][1].arrives <= steps:
                (number, request), slot = waiting.popleft(), free.pop()
                self._admit(slot, request)
                running[slot] = number, steps + request.length
            self.step()
            steps += 1
            for slot, (number, last_step) in list(running.items()):
                if steps == last_step:
                    answers[number] = self.answers[slot, : requests[number].length].tolist()
                    del running[slot]
                    free.append(slot)
        return answers, steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--requests", type=int, default=20, help="default: 20")
    parser.add_argument("--slots", type=int, default=6, help="the batch (default: 6)")
    options = parser.parse_args()
    if min(options.requests, options.slots) < 1:
        parser.error("--requests or --slots is below 1; expected 1 or more")
    try:
        xp = np if options.device == "cpu" else importlib.import_module("cupy")
    except ImportError:
        parser.error("--device is cuda without CuPy; expected numbakern[cu12] or numbakern[cu13]")
    requests = made_up_requests(options.requests)
    answers, steps = Server(xp, options.slots).serve(requests)
    print(f"{len(requests)} requests got {sum(map(len, answers))} tokens in {steps} steps")
    alone = Server(xp, 1)
    for number, (request, answer) in enumerate(zip(requests, answers, strict=True)):
        if alone.serve([request._replace(arrives=0)])[0] != [answer]:
            sys.exit(f"request {number} gets other tokens alone")
        print(f"request {number}: the same {len(answer)} tokens alone, from {answer[:4]}")


if __name__ == "__main__":
    main()
