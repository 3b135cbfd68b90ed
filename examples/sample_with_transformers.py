"""Decode with a transformers model, drawing each token with `nk.sample`."""

from __future__ import annotations

import argparse
import inspect
import secrets
import sys
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import numbakern as nk


@torch.inference_mode()
def decode(model: Any, prompt: torch.Tensor, steps: int, **settings: Any) -> Iterator[torch.Tensor]:
    """Yield each step's token for every row of `prompt`, which is ``[batch, length]``.

    The logits stay where they are, in the model's dtype, and the tokens come back as a tensor.
    """
    tokens, cache = prompt, DynamicCache(config=model.config)
    # transformers has renamed this argument, and a model ignores a keyword that it does not know.
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )
    for step in range(steps):
        logits = model(tokens, **{keyword: cache}, use_cache=True, logits_to_keep=1).logits
        tokens = nk.sample(logits, offset=step, **settings)
        yield tokens[:, 0]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--prompt", default="What is the capital of France?", help="the user's message")
    add("--device", default="cpu", choices=("cpu", "cuda"), help="where the model runs")
    add("--max-tokens", type=int, default=64, help="the longest answer")
    add("--temperature", type=float, default=0.7, help="0 is greedy")
    add("--top-p", type=float, default=0.9, help="the share of the mass to draw from")
    add("--seed", type=int, help="by default, a fresh one")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model).to(options.device)
    turn = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True)
    answer = []
    for token in decode(
        model,
        torch.tensor([prompt["input_ids"]], device=options.device),
        options.max_tokens,
        temperature=options.temperature,
        top_p=options.top_p,
        seed=secrets.randbits(63) if options.seed is None else options.seed,
    ):
        if token.item() == tokenizer.eos_token_id:
            break
        answer.append(token.item())
    print(tokenizer.decode(answer))


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError, nk.CudaUnavailableError) as error:
        sys.exit(f"error: {error}")
