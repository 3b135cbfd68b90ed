"""Measure a model's perplexity on a text, over the same tokens as llama.cpp's llama-perplexity."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

import numbakern as nk

try:
    from checkpoints import QTYPES, load
    from huggingface_hub.errors import HfHubHTTPError
    from llama import PIECE
except ModuleNotFoundError as missing:
    sys.exit(f'This example needs {missing.name}. In the checkout: pip install ".[examples]"')


def log_probabilities(model: Any, window: Sequence[int]) -> list[float]:
    """Of each token after the middle of `window`, given those before it."""
    middle, found = len(window) // 2, []
    model.reset()
    model.feed(window[:middle])
    for start in range(middle, len(window) - 1, PIECE):
        following = window[start + 1 : start + 1 + PIECE]
        logits = model.feed_piece(window[start : start + len(following)])
        found += nk.sampling.log_probs(logits, following).tolist()
    return found


def perplexity(model: Any, opening: list[int], tokens: list[int], context: int) -> float:
    """`opening` is the model's start token, if it has one, and replaces each window's first."""
    tokens, found = opening + tokens, []
    if len(tokens) < context:
        raise ValueError(f"the text has {len(tokens)} tokens; expected at least {context}")
    for start in tqdm(range(0, len(tokens) - context + 1, context), leave=False, disable=None):
        found += log_probabilities(model, opening + tokens[start + len(opening) : start + context])
    return math.exp(-math.fsum(found) / len(found))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("model", help="a hub name, a folder or a .gguf file")
    add("text", type=Path, help="a UTF-8 file")
    add("--qtype", default="q8_0", choices=QTYPES, help="what to quantize floats to")
    add("--device", default="cpu", choices=("cpu", "cuda"), help="where the model runs")
    add("--context", type=int, default=512, help="the tokens in a window")
    options = parser.parse_args()
    try:
        text = options.text.read_text(encoding="utf-8-sig").removesuffix("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{options.text} is not UTF-8: {error}") from None
    model, chat = load(options.model, options.qtype, options.device)
    if not 3 <= options.context <= model.config.context:
        parser.error(f"--context is {options.context}; expected 3 to {model.config.context}")
    opening, tokens = chat.tokenizer.opening, chat.tokenizer.encode(text)
    print(f"{perplexity(model, opening, tokens, options.context):.4f}")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError, HfHubHTTPError, nk.CudaUnavailableError) as error:
        sys.exit(f"error: {error}")
