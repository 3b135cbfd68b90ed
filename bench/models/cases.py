"""The models' shapes, and the work that is timed on them."""

from __future__ import annotations

from typing import Any, NamedTuple

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}


class Case(NamedTuple):
    device: str
    shapes: dict[str, Any]
    prompt_tokens: int
    #: With none, the prompt is what is timed.
    new_tokens: int
    #: The speed to reach, as a multiple of bfloat16's. With none, bfloat16 is not timed.
    target: float | None
    #: A static cache, with which `generate` compiles the model and replays CUDA graphs.
    is_compiled: bool = False
    experts_device: str | None = None
    #: Whether both models fit the device at once, and so can take turns.
    both_fit: bool = True


CASES = {
    "llama, generating, compiled": Case("cuda", LLAMA_3_8B, 16, 256, 2.3, is_compiled=True),
    "llama, generating, eager": Case("cuda", LLAMA_3_8B, 16, 64, 0.95),
    "llama, a prompt of 2,048 tokens": Case("cuda", LLAMA_3_8B, 2048, 0, 0.8),
    "qwen, generating, compiled": Case(
        "cuda", QWEN3_30B_A3B, 16, 256, 1.5, is_compiled=True, both_fit=False
    ),
    "qwen, generating, experts on the CPU": Case(
        "cuda", QWEN3_30B_A3B, 16, 32, None, experts_device="cpu", both_fit=False
    ),
    # One token of prompt, since many CPUs are far slower at bfloat16's products of several.
    "four layers of llama, generating": Case(
        "cpu", LLAMA_3_8B | {"num_hidden_layers": 4}, 1, 12, 2.5
    ),
}
