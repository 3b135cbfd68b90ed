"""Save the example model's logits, as real rows for the sampling benchmark."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

from bench.harness.examples import import_example
from bench.sampling.rows import DISTINCT_ROWS

_MODEL, _PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "Tell me a short story about the sea."


def example_logits() -> np.ndarray:
    """The logits of each step of a greedy answer."""
    model, chat = import_example("checkpoints").load(_MODEL, "q8_0", "cpu")
    rows = [model.feed(chat.encode(_PROMPT))]
    while len(rows) < DISTINCT_ROWS:
        rows.append(model.feed([int(rows[-1].argmax())]))
    return np.stack(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.sampling_rows", description=__doc__)
    parser.add_argument("file", type=Path, help="a .npy file, for the benchmark's --logits")
    np.save(parser.parse_args().file, example_logits())
