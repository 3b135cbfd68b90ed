"""A tiny random Llama, written as a hub folder and as a GGUF file."""

import json

import gguf
import numpy as np
from safetensors.numpy import save_file

WIDTH, HIDDEN, HEADS, KV_HEADS, LAYERS, CONTEXT = 256, 512, 4, 2, 2, 128
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}bot:"
#: Byte-level vocabularies write the 68 bytes that do not print as the characters from U+0100.
BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100 + 68)]
PIECES = ["<s>", "</s>", *map(chr, BYTES), "th", "the"]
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


def tokenizer_json():
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    vocabulary = {piece: number for number, piece in enumerate(PIECES)}
    return {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": PIECES[n], "special": True, **flags} for n in (0, 1)],
        "pre_tokenizer": step,
        "decoder": step,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": MERGES},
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
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer_json()))
    save_file(random_tensors(), folder / "model.safetensors", {"format": "pt"})
    return folder


def write_gguf(path, metadata=None, qtypes=None, biased=()):
    """`qtypes` and `biased` name projections, such as "attn_v". Others are F32, with no bias."""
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
    for key, value in (metadata or {}).items():
        writer.add_key_value(f"llama.{key}", value, gguf.GGUFValueType.get_type(value))
    rng = np.random.default_rng(1)
    for key, values in random_tensors().items():
        if "q_proj" in key or "k_proj" in key:  # each head's two halves, interleaved
            values = (
                values.reshape(-1, 2, WIDTH // HEADS // 2, WIDTH)
                .swapaxes(1, 2)
                .reshape(values.shape)
            )
        name = names.get_name(key.removesuffix(".weight"))
        role = name.split(".")[-1]
        qtype = gguf.GGMLQuantizationType[(qtypes or {}).get(role, "F32")]
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, qtype), raw_dtype=qtype)
        if role in biased:
            writer.add_tensor(f"{name}.bias", rng.standard_normal(len(values), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
