"""Tiny random transformers models, whose weights are exact in float16."""

import zlib

import numpy as np
import torch
import transformers

VOCABULARY = 48
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "original_max_position_embeddings": 64}
_LLAMA3 |= {"factor": 8.0, "low_freq_factor": 0.5, "high_freq_factor": 6.0}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "original_max_position_embeddings": 64}
_YARN |= {"factor": 4.0}
_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
#: That of every Gemma 1 and 2, which the converter therefore does not store.
_UNSTORED_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}
_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
_WINDOWED = {"sliding_window": 4, "query_pre_attn_scalar": 16}
#: Each has what its architecture's published models have, at sizes where it changes the logits.
SETTINGS = {
    "llama": {"rope_parameters": _LLAMA3, "attention_bias": True},
    "mistral": {"sliding_window": None},
    "mixtral": _EXPERTS,
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": _YARN},
    "qwen3": {"num_attention_heads": 4, "num_key_value_heads": 2},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"norm_topk_prob": True, "intermediate_size": 64},
    "gemma": _UNSTORED_ROPE,
    "gemma2": _WINDOWED
    | _UNSTORED_ROPE
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _WINDOWED | {"num_hidden_layers": 6, "rope_parameters": _GEMMA3_ROPE},
    "gpt_oss": _EXPERTS | {"sliding_window": 4, "rope_parameters": _YARN | {"truncate": False}},
}


def randomized(model):
    """Each parameter's values follow from its name, on every machine."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            steps = np.random.default_rng(zlib.crc32(name.encode())).integers(
                -7, 8, parameter.shape
            )
            is_gain = "norm" in name and "gemma" not in model.config.model_type
            scale = 1 / 32 if parameter.shape[-1] <= 64 else 1 / 64
            parameter.copy_(torch.tensor(steps * scale + is_gain))
    return model.eval()


def build(model_type, **changes):
    settings = _COMMON | SETTINGS.get(model_type, {}) | changes
    config = transformers.AutoConfig.for_model(model_type, **settings)
    return randomized(
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    )


def prompt(device="cpu", length=24):
    return torch.tensor(
        np.random.default_rng(0).integers(3, VOCABULARY, (2, length)), device=device
    )


@torch.no_grad()
def logits(model, length=24):
    return model(prompt(model.device, length)).logits.float().cpu()


def error(found, expected):
    """The relative L2 error."""
    found, expected = found.detach().double().cpu(), expected.detach().double().cpu()
    assert found.shape == expected.shape
    return float((found - expected).norm() / expected.norm())
