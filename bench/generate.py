"""Time examples/generate.py's loop and llama.cpp's llama-bench in turns, on one GGUF file."""

from __future__ import annotations

import argparse
import importlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

import numbakern as nk
from bench.harness import WrongResultError, require
from bench.reports import add_json_option

_EXAMPLES = str(Path(__file__).resolve().parents[1] / "examples")
#: Rounded activations alone move logits by a few hundredths. A wrong step moves them by about 1.
_MOST_RELATIVE_ERROR = 0.2


class Speeds(NamedTuple):
    """In tokens per second."""

    prompt: float
    generation: float


def _example(name: str) -> ModuleType:
    """The examples are scripts that import their neighbours, and no package."""
    if _EXAMPLES not in sys.path:
        sys.path.insert(0, _EXAMPLES)
    return importlib.import_module(name)


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text}; expected 1 or more")
    return int(text)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="a .gguf file of a Llama-architecture model")
    add("--llama-bench", default="llama-bench", metavar="PROGRAM", help="default: from the PATH")
    add("--threads", type=_positive, default=nk.get_num_threads(), help="for both (default: all)")
    add("--prompt-tokens", type=_positive, default=38, help="the prompt's length (default: 38)")
    add("--tokens", type=_positive, default=128, help="how many to generate (default: 128)")
    add("--rounds", type=_positive, default=7, help="the turns that each takes (default: 7)")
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
    example = _example("generate")

    def seconds(tokens: list[int], count: int) -> float:
        model.reset()
        start = time.perf_counter()
        list(example.generate(model, tokens, count, seed=0, **example.DEFAULT_SETTINGS))
        return time.perf_counter() - start

    return Speeds(len(prompt) / seconds(prompt, 1), count / seconds(prompt[:1], count))


def _time_llama_bench(options: argparse.Namespace) -> tuple[Speeds, str]:
    """Its speeds, and its name for the processor."""
    command = [options.llama_bench, "--model", options.model, "--threads", options.threads]
    command += ["--n-prompt", options.prompt_tokens, "--n-gen", options.tokens]
    command += ["--n-gpu-layers", 0, "--repetitions", 1, "--output", "json"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise OSError(f"llama-bench ended with status {done.returncode}: {done.stderr.strip()}")
    prompt, generation = sorted(json.loads(done.stdout), key=lambda test: test["n_gen"])
    return Speeds(prompt["avg_ts"], generation["avg_ts"]), generation["cpu_info"]


def _compare(options: argparse.Namespace) -> dict[str, Any]:
    nk.set_num_threads(options.threads)
    model, chat = _example("checkpoints").load(str(options.model))
    question = chat.encode(_example("generate").DEFAULT_PROMPT)
    _check(model, question)
    prompt = np.resize(question, options.prompt_tokens).tolist()
    _time_ours(model, prompt, 2)  # compiles the sampler
    ours, theirs = [], []
    for _ in range(options.rounds):
        ours.append(_time_ours(model, prompt, options.tokens))
        speeds, processor = _time_llama_bench(options)
        theirs.append(speeds)
    report = {"cpu": processor, "threads": options.threads, "model": options.model.name}
    for part, tokens in (("prompt", options.prompt_tokens), ("generation", options.tokens)):
        our_runs, peer_runs = ([getattr(run, part) for run in runs] for runs in (ours, theirs))
        report[part] = {
            "tokens": tokens,
            "tokens_per_s": statistics.median(our_runs),
            "peer_tokens_per_s": statistics.median(peer_runs),
            "runs": our_runs,
            "peer_runs": peer_runs,
        }
    return report


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    report = _compare(options)
    print(f"{report['model']} on {report['cpu']}, threads: {report['threads']}")
    print(f"Tokens per second, the medians of {options.rounds} rounds\n")
    row = "| {:<10} | {:>6} | {:>11} | {:>11} | {:>8} |".format
    print(row("part", "tokens", "generate.py", "llama-bench", "speed-up"), "|---" * 5, sep="\n")
    for part in Speeds._fields:
        ours, theirs = report[part]["tokens_per_s"], report[part]["peer_tokens_per_s"]
        figures = f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"
        print(row(part, report[part]["tokens"], *figures))
    if options.json:
        options.json.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    try:
        main()
    except (WrongResultError, ValueError, OSError) as error:
        sys.exit(f"error: {error}")
