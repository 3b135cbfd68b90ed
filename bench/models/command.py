"""Time transformers models in Q4_K, beside the same models in bfloat16 with the same settings."""

from __future__ import annotations

import argparse
import dataclasses
import gc
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
import transformers

import numbakern as nk
from bench.calls.command import describe
from bench.harness.case import require
from bench.harness.options import add_json_option, positive
from bench.models import random_models
from bench.models.cases import CASES, Case
from bench.models.tables import table
from bench.reports.runs import as_json

#: Both models round at every step, in different places, and random layers magnify that.
_LEAST_COSINE = 0.9


@dataclasses.dataclass
class ModelSpeed:
    case: str
    device: str
    tokens_per_s: float
    bfloat16_tokens_per_s: float | None
    #: The most that torch had allocated on the GPU for our model, with its cache and activations.
    gpu_gb: float | None
    target: float | None
    family: str = "models"
    batch: int = 1


class Contestant:
    """A model that has done the work once, and so is compiled, with the last logits from that."""

    def __init__(self, case: Case, is_quantized: bool) -> None:
        self._case, self._is_gpu = case, case.device == "cuda"
        before = torch.cuda.memory_allocated() if self._is_gpu else 0
        self._model = random_models.build(
            case.shapes, is_quantized, case.device, case.experts_device
        )
        self._prompt = torch.arange(1, case.prompt_tokens + 1, device=case.device)[None]
        if self._is_gpu:
            torch.cuda.reset_peak_memory_stats()
        # Both models must take the same tokens, for their logits to be compared.
        result = self._run(
            sequence_bias=[[[1], 1e4]], output_logits=True, return_dict_in_generate=True
        )
        self.logits = result.logits[-1].flatten().float().cpu()
        self.gpu_gb = (torch.cuda.max_memory_allocated() - before) / 1e9 if self._is_gpu else None

    @torch.no_grad()
    def _run(self, **settings: Any) -> Any:
        case = self._case
        if not case.new_tokens:
            return self._model(self._prompt, logits_to_keep=1)
        return self._model.generate(
            self._prompt,
            max_new_tokens=case.new_tokens,
            min_new_tokens=case.new_tokens,
            do_sample=False,
            pad_token_id=0,
            cache_implementation="static" if case.is_compiled else None,
            **settings,
        )

    def tokens_per_second(self) -> float:
        start = time.perf_counter()
        self._run()
        if self._is_gpu:
            torch.cuda.synchronize()
        return (self._case.new_tokens or self._case.prompt_tokens) / (time.perf_counter() - start)


def _in_turns(contestants: Sequence[Contestant], turns: int) -> list[float]:
    speeds = [[each.tokens_per_second() for each in contestants] for _ in range(turns)]
    return [statistics.median(own) for own in zip(*speeds, strict=True)]


def _free_memory() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def measure(name: str, case: Case, turns: int) -> ModelSpeed:
    _free_memory()
    is_timed = case.target is not None
    floats = Contestant(case, is_quantized=False)
    expected, peer_speeds = floats.logits, []
    if not case.both_fit:
        peer_speeds = _in_turns([floats], turns) if is_timed else []
        del floats
        _free_memory()
    ours = Contestant(case, is_quantized=True)
    cosine = float(torch.cosine_similarity(ours.logits, expected, 0))
    require(cosine > _LEAST_COSINE, f"{name}: the logits have a cosine of {cosine} with bfloat16's")
    speed, *others = _in_turns([ours, floats] if case.both_fit and is_timed else [ours], turns)
    peer_speed = next(iter(peer_speeds + others), None)
    return ModelSpeed(name, case.device, speed, peer_speed, ours.gpu_gb, case.target)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench models", description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), help="default: the CPU, and a GPU if torch has one")
    add("--cases", nargs="+", default=[""], metavar="NAME", help="only cases that start with these")
    add("--turns", type=positive, default=5, help="timed runs of each model (default: 5)")
    add_json_option(parser)
    options = parser.parse_args(arguments)
    available = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    if options.device not in (None, *available):
        parser.error(f"torch {torch.__version__} finds no GPU")
    devices = [options.device] if options.device else available
    offered = [name for name, case in CASES.items() if case.device in devices]
    options.cases = [name for name in offered if name.startswith(tuple(options.cases))]
    if not options.cases:
        parser.error(f"no case matches --cases; choose from {'; '.join(offered)}")
    return options


def main(arguments: Sequence[str]) -> None:
    options, described, results = _parse(arguments), {}, []
    torch.set_num_threads(nk.get_num_threads())
    for name in options.cases:
        case = CASES[name]
        hardware = described[case.device] = describe(torch, case.device)
        hardware["code_path"] += f", transformers {transformers.__version__}"
        results.append(measure(name, case, options.turns))
        print("\n{name} ({code_path})\n".format(**hardware))
        print(table({(name, 1): vars(results[-1])}), flush=True)
        if options.json:  # after each case, since compiling makes a whole run long
            options.json.write_text(as_json(described, results), encoding="utf-8")
