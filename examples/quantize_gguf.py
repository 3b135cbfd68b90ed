"""Quantize a GGUF file of floats into one that llama.cpp opens, holding one tensor at a time."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

import numbakern as nk


class Target(NamedTuple):
    block_weights: int
    #: What rows get that are not whole blocks, which is mostly llama.cpp's choice too.
    fallback: str
    #: llama.cpp's name for a file that is mostly of this type.
    file_type: int


TARGETS = {
    "f32": Target(1, "f32", 0),
    "f16": Target(1, "f16", 1),
    "bf16": Target(1, "bf16", 32),
    "f8_e4m3": Target(1, "f8_e4m3", 42),
    "q8_0": Target(32, "f16", 7),
    "q6_k": Target(256, "q8_0", 18),
    "q5_k": Target(256, "q5_1", 16),
    "q5_1": Target(32, "f16", 9),
    "q5_0": Target(32, "f16", 8),
    "q4_k": Target(256, "q5_0", 14),
    "q4_1": Target(32, "f16", 3),
    "q4_0": Target(32, "f16", 2),
    "iq4_xs": Target(256, "iq4_nl", 30),
    "iq4_nl": Target(32, "f16", 25),
    "mxfp4": Target(32, "f16", 38),
    "nvfp4": Target(64, "q4_0", 39),
    "q3_k": Target(256, "q4_0", 11),
    "q2_k": Target(256, "q4_0", 10),
    "q2_0": Target(64, "q4_0", 41),
    "tq2_0": Target(256, "q4_0", 37),
    "tq1_0": Target(256, "q4_0", 36),
    "q1_0": Target(128, "q4_0", 40),
}
#: The large matrices. Others, such as routers and convolutions, must often stay as they are.
_LARGE = re.compile(
    r"(token_embd|output|attn_(q|k|v|qkv|output|gate|q_a|q_b|kv_b)|ssm_(in|out)"
    r"|ffn_(gate|up|down|gate_up)(_exps|_shexp)?)\.weight$"
)
_QUANTIZATION_VERSION = 2

Rule = tuple[re.Pattern[str], str]


def parse_rule(text: str) -> Rule:
    pattern, _, qtype = text.rpartition("=")
    if not pattern or qtype.lower() not in TARGETS:
        raise argparse.ArgumentTypeError(f"{text!r} is no rule; expected one like ffn_down=q6_k")
    try:
        return re.compile(pattern), qtype.lower()
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{pattern!r} is no regular expression: {error}") from None


def usual_rules(model: Any, qtype: str) -> list[Rule]:
    """The output layer, which may be the embeddings, keeps at least six bits."""
    output = "output" if "output.weight" in model else "token_embd"
    is_wide = TARGETS[qtype].block_weights == 1 or qtype == "q8_0"
    return [(re.compile(rf"^{output}\.weight$"), qtype if is_wide else "q6_k"), (_LARGE, qtype)]


def quantized(weights: Any, qtype: str, importance: np.ndarray | None) -> Any:
    while weights.shape[-1] % TARGETS[qtype].block_weights:
        qtype = TARGETS[qtype].fallback
    if qtype == weights.qtype:
        return weights
    if isinstance(weights, nk.QuantizedMatrix):
        return nk.quantize(nk.dequantize(weights), qtype, importance=importance)
    # One expert at a time, since a whole stack in float32 may not fit in memory.
    shared = importance is None or importance.ndim == 1
    pairs = zip(weights, [importance] * len(weights) if shared else importance, strict=True)
    data = [quantized(matrix, qtype, own).to_ggml() for matrix, own in pairs]
    return nk.QuantizedExperts(np.stack(data), qtype)


def tensors(model: Any, rules: list[Rule], importances: dict[str, Any]) -> Iterator[Any]:
    for name in tqdm(model, "Quantizing", unit="tensor", disable=None):
        tensor = model.read(name)  # unlike model[name], this keeps nothing
        qtype = next((qtype for pattern, qtype in rules if pattern.search(name)), None)
        if qtype and name.endswith(".weight") and not isinstance(tensor, np.ndarray):
            try:
                tensor = quantized(tensor, qtype, importances.get(name))
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        yield name, tensor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("source", type=Path, help="a GGUF file, or any part of a split one")
    add("target", type=Path, help="the file to write")
    add("qtype", type=str.lower, choices=TARGETS, metavar="qtype", help=", ".join(TARGETS))
    add("--imatrix", type=Path, help="a GGUF file from llama-imatrix")
    add(
        "--tensor-type",
        type=parse_rule,
        action="append",
        default=[],
        metavar="PATTERN=TYPE",
        help="for the weights whose names match a regular expression; the first match wins",
    )
    options = parser.parse_args()
    model = nk.load_gguf(options.source)
    importances = nk.load_importance(options.imatrix) if options.imatrix else {}
    if importances and not any(name in model for name in importances):
        raise ValueError(f"{options.imatrix} names no tensor of {options.source}")
    metadata = model.metadata | {
        "general.file_type": TARGETS[options.qtype].file_type,
        "general.quantization_version": _QUANTIZATION_VERSION,
    }
    rules = options.tensor_type + usual_rules(model, options.qtype)
    nk.save_gguf(options.target, tensors(model, rules, importances), metadata)
    print(f"Wrote {options.target}, {options.target.stat().st_size / 1e6:,.1f} MB")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
