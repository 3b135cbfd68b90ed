"""Time examples/generate.py's loop and llama.cpp's llama-bench in turns, on one GGUF file."""

from __future__ import annotations

import argparse
import dataclasses
import json
import statistics
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import numbakern as nk
from bench.harness.case import require
from bench.harness.examples import import_example
from bench.harness.options import add_json_option, positive
from bench.reports.runs import as_json
from bench.reports.tables import Results, Views, markdown
from numbakern.runtime.host import hardware

#: Rounded activations alone move logits by a few hundredths. A wrong step moves them by about 1.
_MOST_RELATIVE_ERROR = 0.2


class Speeds(NamedTuple):
    """In tokens per second."""

    prompt: float
    generation: float


@dataclasses.dataclass
class Part:
    """A part of `Speeds`, with the medians of the rounds."""

    case: str
    #: How many tokens.
    batch: int
    model: str
    tokens_per_s: float
    peer_tokens_per_s: float
    runs: list[float]
    peer_runs: list[float]
    family: str = "generate"
    device: str = "cpu"


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench generate", description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="a .gguf file of a Llama-architecture model")
    add("--llama-bench", default="llama-bench", metavar="PROGRAM", help="default: from the PATH")
    add("--threads", type=positive, default=nk.get_num_threads(), help="for both (default: all)")
    add("--prompt-tokens", type=positive, default=38, help="the prompt's length (default: 38)")
    add("--tokens", type=positive, default=128, help="how many to generate (default: 128)")
    add("--rounds", type=positive, default=7, help="the turns that each takes (default: 7)")
    add_json_option(parser)
    options = parser.parse_args(arguments)
    if not options.model.is_file():
        parser.error(f"there is no file {options.model}")
    return options


def _check(model: Any, tokens: list[int]) -> None:
    """A token at a time takes other code than a prompt does, so each checks the other."""
    model.reset()
    expected = model.feed(tokens)
    model.reset()
    for token in tokens:
        found = model.feed([token])
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    require(error < _MOST_RELATIVE_ERROR, f"generate.py's two paths differ by {error:.2g}")


def _time_ours(model: Any, prompt: list[int], count: int) -> Speeds:
    """Like llama-bench, each part starts with an empty context. Only ours also samples."""
    example = import_example("generate")

    def seconds(tokens: list[int], count: int) -> float:
        model.reset()
        start = time.perf_counter()
        list(example.generate(model, tokens, count, seed=0, **example.DEFAULT_SETTINGS))
        return time.perf_counter() - start

    return Speeds(len(prompt) / seconds(prompt, 1), count / seconds(prompt[:1], count))


def _time_llama_bench(options: argparse.Namespace) -> Speeds:
    command = [options.llama_bench, "--model", options.model, "--threads", options.threads]
    command += ["--n-prompt", options.prompt_tokens, "--n-gen", options.tokens]
    command += ["--n-gpu-layers", 0, "--repetitions", 1, "--output", "json"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise OSError(f"llama-bench ended with status {done.returncode}: {done.stderr.strip()}")
    prompt, generation = sorted(json.loads(done.stdout), key=lambda test: test["n_gen"])
    return Speeds(prompt["avg_ts"], generation["avg_ts"])


def _compare(options: argparse.Namespace) -> list[Part]:
    nk.set_num_threads(options.threads)
    model, chat = import_example("checkpoints").load(str(options.model))
    question = chat.encode(import_example("generate").DEFAULT_PROMPT)
    _check(model, question)
    prompt = np.resize(question, options.prompt_tokens).tolist()
    _time_ours(model, prompt, 2)  # compiles the sampler
    ours, theirs = [], []
    for _ in range(options.rounds):
        ours.append(_time_ours(model, prompt, options.tokens))
        theirs.append(_time_llama_bench(options))
    parts = []
    for part, tokens in (("prompt", options.prompt_tokens), ("generation", options.tokens)):
        runs = [[getattr(speeds, part) for speeds in side] for side in (ours, theirs)]
        parts.append(Part(part, tokens, options.model.name, *map(statistics.median, runs), *runs))
    return parts


def table(results: Results) -> str:
    rows = []
    for (part, tokens), result in results.items():
        ours, theirs = result["tokens_per_s"], result["peer_tokens_per_s"]
        figures = f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"
        rows.append([result["model"], part, str(tokens), *figures])
    return markdown(["File", "Part", "Tokens", "generate.py", "llama-bench", "Speed-up"], rows)


VIEWS: Views = {"speeds": table}


def main(arguments: Sequence[str]) -> None:
    options = _parse(arguments)
    parts, description = _compare(options), hardware.describe("cpu")
    print(f"{description.name} ({description.code_path})")
    print(f"Tokens per second, the medians of {options.rounds} rounds\n")
    print(table({(part.case, part.batch): vars(part) for part in parts}))
    if options.json:
        options.json.write_text(as_json({"cpu": description._asdict()}, parts), encoding="utf-8")
