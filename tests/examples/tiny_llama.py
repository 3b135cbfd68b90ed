"""A tiny random Llama, written as a hub folder and as a GGUF file."""

import json

import gguf
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WIDTH, HIDDEN, HEADS, KV_HEADS, LAYERS, CONTEXT = 256, 512, 4, 2, 2, 128
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}bot:"
PIECES = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "th", "the"]
MERGES = [("t", "h"), ("th", "e")]


def random_tensors():
    rng, narrow = np.random.default_rng(0), WIDTH * KV_HEADS // HEADS
    shapes = {
        "model.embed_tokens": (len(PIECES), WIDTH),
        "lm_head": (len(PIECES), WIDTH),
        "model.norm": (WIDTH,),
    }
    for layer in range(LAYERS):
        parts = {
            "input_layernorm": (WIDTH,),
            "post_attention_layernorm": (WIDTH,),
            "self_attn.q_proj": (WIDTH, WIDTH),
            "self_attn.k_proj": (narrow, WIDTH),
            "self_attn.v_proj": (narrow, WIDTH),
            "self_attn.o_proj": (WIDTH, WIDTH),
            "mlp.gate_proj": (HIDDEN, WIDTH),
            "mlp.up_proj": (HIDDEN, WIDTH),
            "mlp.down_proj": (WIDTH, HIDDEN),
        }
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}
    return {
        f"{name}.weight": np.float32(
            rng.normal(1, 0.2, shape) if len(shape) == 1 else rng.normal(0, 0.08, shape)
        )
        for name, shape in shapes.items()
    }


def write_folder(folder, **more_config):
    config = {
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "num_hidden_layers": LAYERS,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5000.0,
        "vocab_size": len(PIECES),
        "eos_token_id": 1,
    }
    (folder / "config.json").write_text(json.dumps(config | more_config))
    markers = {
        "bos_token": "<s>",
        "eos_token": {"__type": "AddedToken", "content": "</s>"},
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(markers))
    tokenizer = Tokenizer(
        models.BPE({piece: number for number, piece in enumerate(PIECES)}, MERGES)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(PIECES[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    save_file(random_tensors(), folder / "model.safetensors", {"format": "pt"})
    return folder


def write_gguf(path):
    writer, names = (
        gguf.GGUFWriter(path, "llama"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS),
    )
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_context_length(CONTEXT)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(5000.0)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(PIECES)
    writer.add_token_types(
        [gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.NORMAL] * (len(PIECES) - 2)
    )
    writer.add_token_merges([" ".join(pair) for pair in MERGES])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_chat_template(TEMPLATE)
    for key, values in random_tensors().items():
        if "q_proj" in key or "k_proj" in key:  # each head's two halves, interleaved
            values = (
                values.reshape(-1, 2, WIDTH // HEADS // 2, WIDTH)
                .swapaxes(1, 2)
                .reshape(values.shape)
            )
        writer.add_tensor(names.get_name(key, (".weight",)), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
