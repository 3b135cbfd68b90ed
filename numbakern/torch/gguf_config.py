"""A transformers configuration from a GGUF file's metadata.

transformers reads such metadata too, but has no Gemma 1 or Mixtral and leaves out Llama 3's rotary
scaling, which would give wrong logits without an error.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from transformers import AutoConfig

#: llama.cpp's names, and transformers'. Mistral and Mixtral are "llama" to llama.cpp.
MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
    "gpt-oss": "gpt_oss",
}
#: Files do not tell that the 27B models scale queries by another size. Their depth does.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
_YARN = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "truncate": "yarn_truncate"}
_YARN |= {"attention_factor": "yarn_attn_factor"}
#: Llama 3's scaling depends only on ratios to this, so any value would do.
_LLAMA3_CONTEXT = 8192
#: Tokens that end a turn, whichever of them the file calls its end of sequence.
_END_OF_TURN = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<|return|>", "<|call|>"}
_REQUIRED = object()


def _plain(value: Any) -> Any:
    """Metadata keeps its stored types, which a configuration refuses."""
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    return value


class _Settings:
    """The metadata under one architecture's name."""

    def __init__(self, metadata: Any, architecture: str) -> None:
        self._metadata, self.architecture = metadata, architecture

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self._metadata.get(f"{self.architecture}.{key}", default)
        if value is _REQUIRED:
            raise ValueError(f"it has no {self.architecture}.{key}")
        return _plain(value)

    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self(key, default)
        if isinstance(value, list) and len(set(value)) == 1:
            value = value[0]
        if not isinstance(value, (int, float)) or not value > 0:
            raise ValueError(f"{self.architecture}.{key} is {value}; expected one positive number")
        return value


def _llama3_scaling(divisors: np.ndarray, theta: float) -> dict[str, Any]:
    """A file holds what each frequency is divided by, and transformers wants a formula's settings.

    From 1 to `factor`, a divisor's inverse is linear in the turns that its frequency makes.
    """
    turns = _LLAMA3_CONTEXT / (2 * math.pi) * theta ** -(np.arange(len(divisors)) / len(divisors))
    factor, low, high = float(divisors.max()), 1.0, 4.0
    share = (factor / divisors - 1) / (factor - 1)
    between = (share > 1e-4) & (share < 1 - 1e-4)
    if len(set(share[between])) > 1:
        span, low = np.polyfit(share[between], turns[between], 1).tolist()
        high = low + span
    if not np.allclose(share, np.clip((turns - low) / (high - low), 0, 1), atol=1e-3):
        raise ValueError("rope_freqs.weight does not follow Llama 3's scaling")
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": round(low, 4),
        "high_freq_factor": round(high, 4),
        "original_max_position_embeddings": _LLAMA3_CONTEXT,
    }


def _rope(get: _Settings, file: Any) -> dict[str, Any]:
    theta = float(get.number("rope.freq_base", 10000.0))
    factor = float(get("rope.scaling.factor", get("rope.scale_linear", 1.0)) or 1.0)
    kind = get("rope.scaling.type", "none" if factor == 1 else "linear")
    scaling: dict[str, Any] = {"rope_type": "default"}
    if kind == "linear":
        scaling = {"rope_type": kind, "factor": factor}
    elif kind == "yarn":
        context = get.number("rope.scaling.original_context_length", get("context_length"))
        scaling = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": context}
        scaling |= {"truncate": False} if get.architecture == "gpt-oss" else {}
        found = {name: get(f"rope.scaling.{key}", None) for name, key in _YARN.items()}
        scaling |= {name: value for name, value in found.items() if value is not None}
    elif kind != "none":
        raise ValueError(f"its rotary scaling is {kind!r}; expected 'linear', 'yarn' or none")
    if "rope_freqs.weight" in file and (divisors := file["rope_freqs.weight"]).max() > 1:
        if scaling["rope_type"] != "default":
            raise ValueError(f"it has both rope_freqs.weight and {kind} scaling; expected one")
        scaling = _llama3_scaling(divisors.astype(np.float64), theta)
    return {"rope_theta": theta, **scaling}


def _layer_types(get: _Settings, period: int) -> list[str]:
    """The last layer of each period sees the whole context."""
    pattern, layers = get("attention.sliding_window_pattern", period), get("block_count")
    if not isinstance(pattern, list):
        pattern = [not pattern or (number + 1) % pattern for number in range(layers)]
    return ["sliding_attention" if slides else "full_attention" for slides in pattern]


def _gemma(get: _Settings, common: dict[str, Any]) -> dict[str, Any]:
    is_third = get.architecture == "gemma3"
    is_27b = common["num_hidden_layers"] == _GEMMA_27B_LAYERS[get.architecture]
    width = common["hidden_size"] // common["num_attention_heads"]
    window = get("attention.sliding_window", 0 if is_third else 4096)
    own = {
        "query_pre_attn_scalar": width if is_27b else common["head_dim"],
        "sliding_window": window or common["max_position_embeddings"],
        "layer_types": _layer_types(get, (6 if is_third else 2) if window else 1),
        "attn_logit_softcapping": get("attn_logit_softcapping", None if is_third else 50.0),
        "final_logit_softcapping": get("final_logit_softcapping", None if is_third else 30.0),
    }
    if is_third:
        local = {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", 10000.0)}
        own["rope_parameters"] = {
            "full_attention": common["rope_parameters"],
            "sliding_attention": local,
        }
    elif own["attn_logit_softcapping"]:
        own["attn_implementation"] = "eager"  # transformers' default would drop the cap
    return own


def _particular(get: _Settings, file: Any, common: dict[str, Any]) -> dict[str, Any]:
    name = get.architecture
    if name in _GEMMA_27B_LAYERS:
        return _gemma(get, common)
    if not get("expert_count", 0):
        window = get("attention.sliding_window", 0)
        if name == "llama" and window:
            return {"model_type": "mistral", "sliding_window": window}
        return {"mlp_bias": True} if "blk.0.ffn_up.bias" in file else {}
    count, own = (
        get.number("expert_count"),
        {"num_experts_per_tok": get.number("expert_used_count")},
    )
    if name == "qwen3moe":
        layers = range(common["num_hidden_layers"])
        dense = [number for number in layers if f"blk.{number}.ffn_up.weight" in file]
        inner = get.number("expert_feed_forward_length")
        own |= {"moe_intermediate_size": inner, "norm_topk_prob": True, "mlp_only_layers": dense}
        return own | {"num_experts": count}
    if name == "gpt-oss":
        own["intermediate_size"] = get.number("expert_feed_forward_length")
        own |= {
            "sliding_window": get("attention.sliding_window"),
            "layer_types": _layer_types(get, 2),
        }
    elif name == "llama":
        own["model_type"] = "mixtral"
    return own | {"num_local_experts": count}


def _token_ids(metadata: Any, vocabulary: int) -> dict[str, Any]:
    def id_of(name: str) -> int | None:
        number = _plain(metadata.get(f"tokenizer.ggml.{name}_token_id"))
        return number if isinstance(number, int) and 0 <= number < vocabulary else None

    ends = [id_of(name) for name in ("eos", "eot", "eom")]
    tokens = metadata.get("tokenizer.ggml.tokens", ())
    ends += [number for number, token in enumerate(tokens) if token in _END_OF_TURN]
    ends = [number for number in dict.fromkeys(ends) if number is not None]
    eos = ends if len(ends) > 1 else ends[0] if ends else None
    return {"bos_token_id": id_of("bos"), "eos_token_id": eos, "pad_token_id": id_of("padding")}


def config_of(file: Any) -> Any:
    """A `ValueError`'s message says what about the file cannot be expressed."""
    name = file.metadata.get("general.architecture")
    if not isinstance(name, str) or name not in MODEL_TYPES:
        raise ValueError(f"its architecture is {name!r}; expected one of {', '.join(MODEL_TYPES)}")
    if "token_embd.weight" not in file:
        raise ValueError("it has no tensor 'token_embd.weight'")
    get, (vocabulary, width) = _Settings(file.metadata, name), file["token_embd.weight"].shape
    heads = get.number("attention.head_count")
    head_size = get.number("attention.key_length", width // heads)
    if (rotated := get.number("rope.dimension_count", head_size)) != head_size:
        raise ValueError(f"it rotates {rotated} of a head's {head_size} values; expected all")
    if not get("attention.causal", True):
        raise ValueError("its attention is not causal; expected a model that generates text")
    settings = {
        "model_type": MODEL_TYPES[name],
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": get("feed_forward_length", 0) or get("expert_feed_forward_length"),
        "num_hidden_layers": get.number("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": get.number("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": get.number("context_length"),
        "rms_norm_eps": get.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(get, file),
        "attention_bias": "blk.0.attn_q.bias" in file,
        "tie_word_embeddings": "output.weight" not in file,
        **_token_ids(file.metadata, vocabulary),
    }
    if settings["num_hidden_layers"] > len(file):
        raise ValueError(f"it has {len(file)} tensors; expected some for each of its layers")
    return AutoConfig.for_model(**settings | _particular(get, file, settings))
