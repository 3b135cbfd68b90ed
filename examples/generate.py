"""Stream a Llama-architecture model's answer to a prompt."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterator
from typing import Any

import numbakern as nk

try:
    from checkpoints import QTYPES, load
    from huggingface_hub.errors import HfHubHTTPError
except ModuleNotFoundError as missing:
    sys.exit(f'This example needs {missing.name}. In the checkout: pip install ".[examples]"')

DEFAULT_PROMPT = "What is the capital of France?"
DEFAULT_SETTINGS = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "min_p": 0.0}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--prompt", default=DEFAULT_PROMPT, help="what to ask")
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a hub name, a folder or a .gguf file",
    )
    add("--qtype", default="q8_0", choices=QTYPES, help="what to quantize floats to")
    add("--device", default="cpu", choices=("cpu", "cuda"), help="where the model runs")
    add("--max-tokens", type=int, default=256, help="the longest answer")
    add("--temperature", type=float, help="0 is greedy")
    add("--top-k", type=int, help="0 is off")
    add("--top-p", type=float, help="1 is off")
    add("--min-p", type=float, help="0 is off")
    add("--seed", type=int, help="repeats an answer")
    parser.set_defaults(**DEFAULT_SETTINGS)
    options = parser.parse_args()
    if options.max_tokens < 1:
        parser.error(f"--max-tokens is {options.max_tokens}; expected 1 or more")
    return options


def generate(model: Any, prompt: list[int], count: int, **settings: Any) -> Iterator[int]:
    tokens = prompt
    for step in range(count):
        token = int(nk.sample(model.feed(tokens), offset=step, **settings))
        if token < 0:
            raise ValueError("the model's logits are all NaN; expected finite weights")
        yield token
        tokens = [token]


def main() -> None:
    options = parse_arguments()
    settings = {name: getattr(options, name) for name in (*DEFAULT_SETTINGS, "seed")}
    model, chat = load(options.model, options.qtype, options.device)
    prompt = chat.encode(options.prompt)
    room = model.config.context - len(prompt)
    if not prompt or room < 1:
        raise ValueError(
            f"the prompt has {len(prompt)} tokens; expected 1 to {model.config.context - 1}"
        )

    # Compiling and repacking happen at first use, and are no part of the speeds below.
    print("Preparing kernels (the first run compiles them) ...", file=sys.stderr)
    list(generate(model, [0, 0], 2, **settings))
    model.reset()

    times = [time.perf_counter()]

    def answer() -> Iterator[int]:
        for token in generate(model, prompt, min(options.max_tokens, room), **settings):
            times.append(time.perf_counter())
            if token in chat.stop_tokens:
                return
            yield token

    for text in chat.stream(answer()):
        print(text, end="", flush=True)
    print(flush=True)
    reading = len(prompt) / (times[1] - times[0])
    report = f"{len(prompt)} prompt tokens at {reading:.1f} tokens per second"
    if steps := len(times) - 2:
        report += f"; {steps} more at {steps / (times[-1] - times[1]):.1f} tokens per second"
    print(f"[{options.device}] {report}", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError, HfHubHTTPError, nk.CudaUnavailableError) as error:
        sys.exit(f"error: {error}")
