"""Chat with a quantized transformers model, drawing each token with `nk.sample`."""

from __future__ import annotations

import argparse
import inspect
import secrets
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, TextStreamer

import numbakern as nk
import numbakern.torch as nkt


def load(name: str, qtype: str, device: str, experts_device: str | None) -> tuple[Any, Any]:
    """The model and its tokenizer, from a GGUF file, or from floats in a folder or on the hub."""
    if name.endswith(".gguf"):
        model = nkt.load_gguf_model(name, device=device, experts_device=experts_device)
        return model, AutoTokenizer.from_pretrained(Path(name).parent, gguf_file=Path(name).name)
    if experts_device:
        raise ValueError(f"--model is {name!r}; expected a GGUF file with --experts-device")
    model = AutoModelForCausalLM.from_pretrained(name)
    return nkt.quantize_model(model, qtype).to(device), AutoTokenizer.from_pretrained(name)


@torch.inference_mode()
def decode(
    model: Any, prompt: torch.Tensor, steps: int, offset: int = 0, **settings: Any
) -> Iterator[torch.Tensor]:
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
        tokens = nk.sample(logits, offset=offset + step, **settings)
        yield tokens[:, 0]


def answer(model: Any, tokenizer: Any, turns: list[Any], steps: int, **settings: Any) -> str:
    """Print the model's next turn as it comes, and return it."""
    ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)
    prompt = torch.tensor([ids["input_ids"]], device=model.device)
    ends = model.generation_config.eos_token_id
    ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
    streamer, tokens = TextStreamer(tokenizer, skip_special_tokens=True), []
    for token in decode(model, prompt, steps, offset=len(turns) * steps, **settings):
        if token.item() in ends:
            break
        tokens.append(token.item())
        streamer.put(token.cpu())
    streamer.end()
    return tokenizer.decode(tokens, skip_special_tokens=True)


def typed_messages() -> Iterable[str]:
    while True:
        try:
            yield input("> ")
        except EOFError:
            return


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a GGUF file, a folder or a hub name",
    )
    add("--qtype", default="q8_0", help="the type for a model of floats")
    add("--prompt", help="answer this one message; by default, those typed until Ctrl-D")
    add("--device", default="cpu", choices=("cpu", "cuda"), help="where the model runs")
    add("--experts-device", choices=("cpu", "cuda"), help="where a GGUF file's experts run")
    add("--max-tokens", type=int, default=256, help="the longest answer")
    add("--temperature", type=float, default=0.7, help="0 is greedy")
    add("--top-p", type=float, default=0.9, help="the share of the mass to draw from")
    add("--seed", type=int, help="by default, a fresh one")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"torch {torch.__version__} finds no GPU")
    model, tokenizer = load(options.model, options.qtype, options.device, options.experts_device)
    seed = secrets.randbits(63) if options.seed is None else options.seed
    settings, turns = {"temperature": options.temperature, "top_p": options.top_p, "seed": seed}, []
    for message in typed_messages() if options.prompt is None else [options.prompt]:
        turns.append({"role": "user", "content": message})
        text = answer(model, tokenizer, turns, options.max_tokens, **settings)
        turns.append({"role": "assistant", "content": text})


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError, nk.CudaUnavailableError) as error:
        sys.exit(f"error: {error}")
