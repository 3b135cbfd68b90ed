"""The README's speed table: for each row, a geometric mean over some cases of one kept run."""

from __future__ import annotations

import re
import statistics
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

from bench.linear.tables import RECORDED
from bench.reports.runs import KeptRun
from bench.reports.tables import markdown, speed_up
from bench.sampling.tables import GROUPS


class Headline(NamedTuple):
    work: str
    #: A pattern for the cases' names.
    cases: str
    #: None means every batch.
    batches: Container[int] | None = None
    #: Where several libraries were timed, the one that is meant. By default, the fastest.
    library: str = ""


_EIGHT_TYPES, _FLOATS = "|".join(RECORDED), "b?f(16|32)"
#: By the run and its peer.
HEADLINES = {
    ("sampling-h200", "FlashInfer"): [
        Headline("Sampling, unfiltered", GROUPS["Unfiltered"]),
        Headline("Sampling with top-k", GROUPS["- top-k, with or without top-p"]),
        Headline("Sampling with top-p", GROUPS["- top-p"]),
        Headline("Sampling from bfloat16 logits, filtered", GROUPS["bfloat16 logits with filters"]),
    ],
    ("sampling-zen5", "The faster of torch and NumPy"): [
        Headline("Sampling, all jobs", GROUPS["All"]),
    ],
    ("linear-h100", "ggml"): [
        Headline("Quantized product, 1 token", _EIGHT_TYPES, [1]),
        Headline("Quantized product, 4 to 16 tokens", _EIGHT_TYPES, [4, 8, 16]),
        Headline("Quantized product, 512 tokens", _EIGHT_TYPES, [512]),
    ],
    ("linear-batches-h100", "Humming"): [
        Headline("Q4_0 product, 1 token", "q4_0.*", [1]),
        Headline("Q4_0 product, 2 to 128 tokens", "q4_0.*", [2, 8, 16, 32, 64, 128]),
        Headline("Q4_0 product, 512 and 2,048 tokens", "q4_0.*", [512, 2048]),
    ],
    ("linear-f16-h100", "cuBLAS"): [
        Headline("Product with F16 weights, 2 to 2,048 tokens", ".*", range(2, 2049)),
    ],
    ("linear-zen4", "ggml"): [
        Headline("Quantized product, 1 token", _EIGHT_TYPES, [1]),
        Headline("Quantized product, 16 tokens", _EIGHT_TYPES, [16]),
    ],
    ("linear-floats-zen5", "ggml"): [
        Headline("Product with float weights, 16 tokens", _FLOATS, [16]),
    ],
    ("linear-avx2", "ggml"): [
        Headline("Quantized product, 1 token", _EIGHT_TYPES, [1]),
    ],
    ("linear-example-zen3", "ggml"): [
        Headline("The example model's small layers, 1 token", r"\w+, \d+x(192|576|1536)", [1]),
    ],
    ("generate-zen3", "llama.cpp"): [
        Headline("Generating text with `generate.py`", "generation"),
    ],
    ("experts-h100", "torch's bfloat16 products"): [
        Headline("A layer of experts, 1 token", ".*", [1], "torch"),
        Headline("A layer of experts, 16 to 256 tokens", ".*", [16, 64, 256], "torch"),
        Headline("A layer of experts, 2,048 tokens", ".*", [2048], "torch"),
    ],
    ("experts-h100", "Humming's products"): [
        Headline("A layer of experts, 1 token", ".*", [1], "Humming"),
        Headline("A layer of experts, 16 to 256 tokens", ".*", [16, 64, 256], "Humming"),
        Headline("A layer of experts, 2,048 tokens", ".*", [2048], "Humming"),
    ],
    ("experts-avx2", "ggml"): [
        Headline("A layer of experts, 1 token", ".*", [1]),
        Headline("A layer of experts, 256 tokens", ".*", [256]),
    ],
    ("models-h100", "The same in bfloat16"): [
        Headline("Generating with transformers, Q4_K, compiled", "llama, generating, compiled"),
        Headline("Generating with transformers, Q4_K, eager", "llama, generating, eager"),
        Headline("A prompt in transformers, Q4_K", "llama, a prompt.*"),
    ],
    ("models-zen3", "The same in bfloat16"): [
        Headline("Generating with transformers, Q4_K", ".*generating"),
    ],
    ("quantizing-zen3", "ggml"): [
        Headline("Quantizing to the K types", r"quantize q\d_k"),
        Headline("Quantizing to Q4_0, Q4_1, Q5_0 and Q5_1", "quantize q[45]_[01]"),
    ],
    ("cache-h100", "FBGEMM"): [
        Headline("Filling an LRU cache, uniform requests", "lru uniform"),
        Headline("Filling an LRU cache, Zipf requests", "lru zipf"),
        Headline(
            "A pooled lookup of hits, against FBGEMM's steps before pooling", "serve all hits"
        ),
        Headline("`linearize_cache_indices`", "linearize"),
        Headline("`get_unique_indices`", "get_unique_indices"),
    ],
    ("cache-zen4", "The faster of torch and FBGEMM"): [
        Headline("Pooling INT8 rows from resident tables", "resident int8"),
    ],
    ("cache-zen3", "The faster of torch and FBGEMM"): [
        Headline("Pooling INT8 rows from resident tables", "one large table"),
        Headline("Encoding floats as INT8 rows", "from_float int8"),
    ],
    ("calls-h100", "torch's `linear`"): [
        Headline("An eager call of a tiny quantized product", "quantized_linear, one token"),
    ],
    ("calls-zen3", "torch's `linear`"): [
        Headline("An eager call of a tiny quantized product", "quantized_linear, one token"),
    ],
}


def _speed_up(result: dict[str, Any], library: str) -> float | None:
    if result["family"] == "generate":
        return result["tokens_per_s"] / result["peer_tokens_per_s"]
    if result["family"] == "models":
        return result["tokens_per_s"] / result["bfloat16_tokens_per_s"]
    if result["family"] == "calls":
        return result["unit_us"] / result["us"]
    return speed_up(result, library)


def _short_hardware(run: KeptRun) -> str:
    if run.device == "cuda":
        return run.hardware["name"].split()[1]
    found = re.findall(r"avx\d+|\d+ threads?", run.hardware["code_path"])
    return ", ".join(["CPU", *found]).replace("avx512", "AVX-512").replace("avx", "AVX")


def row(run: KeptRun, peer: str, headline: Headline) -> list[str]:
    chosen = [
        result
        for (case, batch), result in run.results.items()
        if re.fullmatch(headline.cases, case)
        and (headline.batches is None or batch in headline.batches)
        and _speed_up(result, headline.library)
    ]
    if not chosen:
        raise ValueError(f"{run.file} has no case with a peer for {headline.work!r}")
    mean = statistics.geometric_mean(_speed_up(result, headline.library) for result in chosen)
    peer += ", recorded" * any(result.get("peer_is_recorded") for result in chosen)
    figure = f"{mean:.2f}x" if mean < 2 else f"{mean:.1f}x"
    return [headline.work, _short_hardware(run), peer, figure + " (slower)" * (round(mean, 2) < 1)]


def table(folder: Path) -> str:
    """From the runs that `folder` has."""
    rows = []
    for (name, peer), headlines in HEADLINES.items():
        if run := KeptRun.find(folder, name):
            rows += [row(run, peer, headline) for headline in headlines]
    return markdown(["Work", "Device", "Peer", "Speed-up"], rows)
