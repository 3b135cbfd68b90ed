"""Load a `Llama` and its `Chat` from the hub, a folder or a GGUF file."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from chat import Chat, chat_from_folder, chat_from_gguf
from cpu_llama import CpuLlama
from huggingface_hub import snapshot_download
from llama import Config, Llama, array_module
from safetensors import safe_open
from tqdm import tqdm

import numbakern as nk

#: Each type with blocks of 256, and the one with blocks of 32 that llama.cpp falls back to.
_NARROW_TYPES = {
    "q6_k": "q8_0",
    "q5_k": "q5_1",
    "q4_k": "q5_0",
    "q3_k": "q4_0",
    "q2_k": "q4_0",
    "iq4_xs": "iq4_nl",
}
#: What floats can be quantized to.
QTYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl", "mxfp4")
QTYPES += tuple(_NARROW_TYPES)


def load(name: str, qtype: str = "q8_0", device: str = "cpu") -> tuple[Llama, Chat]:
    """`qtype` applies to a checkpoint of floats. A GGUF file keeps its own types."""
    nk.quantize(np.zeros((1, 1)), "f32").to(device)  # a missing GPU fails now, and with advice
    if name.lower().endswith(".gguf") or Path(name).is_file():
        file = nk.load_gguf(name, device)
        return model_from_gguf(file, device), chat_from_gguf(file.metadata)
    folder = Path(name)
    if not folder.is_dir():
        folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja"]))
        _config_from_folder(folder)  # refuse another architecture before fetching its weights
        snapshot_download(name, allow_patterns=["model*.safetensors"])
    return model_from_folder(folder, qtype, device), chat_from_folder(folder)


def _require_llama(architecture: Any) -> None:
    if architecture != "llama":
        raise ValueError(f"the model's architecture is {architecture!r}; expected 'llama'")


def _model(config: Config, weights: dict[str, Any], device: str) -> Llama:
    return CpuLlama(config, weights) if device == "cpu" else Llama(config, weights, device)


def _frequencies(base: float, head_size: int) -> np.ndarray:
    return base ** (-np.arange(0, head_size, 2) / head_size)


def _linear_factor(given: dict[str, Any]) -> float:
    """What a GGUF file divides positions by. As in llama.cpp, a factor of 0 means none."""
    scaling = given.get("rope.scaling.type", "linear")
    if scaling not in ("none", "linear"):
        raise ValueError(f"the model has {scaling!r} position scaling; expected linear or none")
    factor = given.get("rope.scaling.factor", given.get("rope.scale_linear"))
    return factor if scaling == "linear" and factor else 1


def model_from_gguf(file: Any, device: str) -> Llama:
    _require_llama(file.metadata.get("general.architecture"))
    given = {key.removeprefix("llama."): value for key, value in file.metadata.items()}
    if experts := given.get("expert_count"):
        raise ValueError(f"the model has {experts} experts; expected none")
    weights = dict(file.items())
    heads = given["attention.head_count"]
    head_size = weights["blk.0.attn_q.weight"].shape[0] // heads
    if (rotated := given.get("rope.dimension_count", head_size)) != head_size:
        raise ValueError(f"the model rotates {rotated} of a head's values; expected {head_size}")
    frequencies = _frequencies(given.get("rope.freq_base", 1e4), head_size) / _linear_factor(given)
    if "rope_freqs.weight" in weights:
        frequencies /= weights["rope_freqs.weight"].tolist()
    config = Config(
        given["block_count"],
        heads,
        given.get("attention.head_count_kv", heads),
        given["context_length"],
        given["attention.layer_norm_rms_epsilon"],
        frequencies,
        rotates_neighbours=True,
        rotary_gain=given.get("rope.scaling.attn_factor", 1.0),
    )
    return _model(config, weights, device)


def _scaled(frequencies: np.ndarray, rope: dict[str, Any]) -> np.ndarray:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return frequencies
    if kind == "linear":
        return frequencies / (rope.get("factor") or 1)
    if kind != "llama3":
        raise ValueError(
            f"the model has {kind!r} position scaling; expected linear, llama3 or none"
        )
    # Pairs that turn often within the original context stay, rare ones slow down, the rest blend.
    cycles = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
    return frequencies * np.interp(
        cycles, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1]
    )


def _config_from_folder(folder: Path) -> Config:
    given = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    _require_llama(given.get("model_type"))
    heads = given["num_attention_heads"]
    rope = given.get("rope_parameters") or given.get("rope_scaling") or {}
    head_size = given.get("head_dim") or given["hidden_size"] // heads
    base = rope.get("rope_theta", given.get("rope_theta", 1e4))
    return Config(
        given["num_hidden_layers"],
        heads,
        given.get("num_key_value_heads") or heads,
        given["max_position_embeddings"],
        given["rms_norm_eps"],
        _scaled(_frequencies(base, head_size), rope),
        rotates_neighbours=False,
    )


def _fitting(qtype: str, columns: int) -> str:
    """`qtype` if a row is whole blocks of it, or else a type that is at least as exact."""
    for choice in (qtype, _NARROW_TYPES.get(qtype, qtype)):
        if columns % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[choice.upper()]][0] == 0:
            return choice
    return "f16"


def model_from_folder(folder: Path, qtype: str, device: str) -> Llama:
    config, weights = _config_from_folder(folder), {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    paths = sorted(folder.glob("model*.safetensors"))
    if not paths:
        raise ValueError(f"{folder} has no model*.safetensors; expected weights in that format")
    for path in paths:
        with safe_open(path, "numpy") as file:
            for key in tqdm(file.keys(), f"Quantizing {path.name}", leave=False, disable=None):
                name, values = names.get_name(key, (".weight", ".bias")), file.get_tensor(key)
                if name and values.ndim == 1:
                    weights[name] = array_module(device).asarray(values.astype(np.float32))
                elif name:
                    weights[name] = nk.quantize(values, _fitting(qtype, values.shape[1])).to(device)
    return _model(config, weights, device)
