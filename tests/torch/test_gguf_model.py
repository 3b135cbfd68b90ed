"""`load_gguf_model`. The files in gguf/ come from llama.cpp's converter: see convert_models.py."""

import sys
from pathlib import Path

import numpy as np
import pytest

import numbakern as nk
from tests.runtime.subprocesses import run_code

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import numbakern.torch as nkt  # noqa: E402
from tests.torch.tiny_models import SETTINGS, build, error, logits, prompt  # noqa: E402

FILES = Path(__file__).with_name("gguf")


def changed(tmp_path, name, change):
    """A file after ``change(tensors, metadata)``."""
    file = nk.load_gguf(FILES / f"{name}.gguf")
    tensors, metadata = dict(file), dict(file.metadata)
    change(tensors, metadata)
    nk.save_gguf(tmp_path / "changed.gguf", tensors, metadata)
    return tmp_path / "changed.gguf"


@pytest.mark.parametrize("name", SETTINGS)
def test_a_converted_model_has_the_float_models_logits_and_generates(device, name):
    floats = build(name)
    model = nkt.load_gguf_model(FILES / f"{name}.gguf", device=device.name, dtype=torch.float32)
    assert error(logits(model), logits(floats)) < (1e-4 if device.name == "cpu" else 3e-3)
    settings = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None}
    found = model.generate(prompt(device.name), **settings)
    assert found.tolist() == floats.generate(prompt(), **settings).tolist()


@pytest.mark.parametrize("name", ["gemma3_text", "gpt_oss"])
def test_a_loaded_model_saves_as_a_checkpoint(tmp_path, name):
    model = nkt.load_gguf_model(FILES / f"{name}.gguf", dtype="bfloat16")
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.dtype == torch.bfloat16 and torch.equal(logits(loaded), logits(model))


def test_experts_run_on_the_cpu_beside_a_gpu(cuda):
    file = FILES / "gpt_oss.gguf"
    model = nkt.load_gguf_model(file, device="cuda", experts_device="cpu", dtype=torch.float32)
    for name, parameter in model.named_parameters():
        assert parameter.is_cpu == (".experts." in name)
    assert error(logits(model), logits(build("gpt_oss"))) < 3e-3
    assert model.generate(prompt("cuda"), max_new_tokens=3, eos_token_id=None).is_cuda


def merge_gate_and_up(tensors, metadata):
    for layer in (0, 1):
        halves = [tensors.pop(f"blk.{layer}.ffn_{name}_exps.weight") for name in ("gate", "up")]
        data = np.concatenate([half.to_ggml() for half in halves], 1)
        tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = nk.QuantizedExperts(data, "f16")


def split_experts(tensors, metadata):
    for name in [name for name in tensors if "_exps" in name]:
        for expert, matrix in enumerate(tensors.pop(name)):
            tensors[name.replace("_exps", f".{expert}")] = matrix


@pytest.mark.parametrize("change", [merge_gate_and_up, split_experts])
def test_other_ways_to_store_experts(tmp_path, change):
    model = nkt.load_gguf_model(changed(tmp_path, "mixtral", change))
    assert error(logits(model), logits(build("mixtral"))) < 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, m: m.update({"general.architecture": "mamba"}), "architecture is 'mamba'"),
        (lambda _, m: m.pop("llama.block_count"), r"no llama\.block_count"),
        (lambda _, m: m.update({"llama.block_count": 10**9}), "expected some for each of its"),
        (lambda _, m: m.update({"llama.attention.head_count": 0}), "head_count is 0"),
        (lambda _, m: m.update({"llama.feed_forward_length": 64}), r"has shape \(32, 32\)"),
        (lambda _, m: m.update({"llama.rope.dimension_count": 8}), "rotates 8 of"),
        (lambda _, m: m.update({"llama.rope.scaling.type": "longrope"}), "is 'longrope'"),
        (lambda t, _: t.pop("blk.1.attn_v.weight"), r"no tensor 'blk\.1\.attn_v\.weight'"),
        (lambda t, _: t.update({"output.scale": np.ones(1, "f4")}), "'output.scale' has no place"),
        (lambda t, _: t.update({"rope_freqs.weight": np.float32([3, 1, 2] * 3)[:8]}), "not follow"),
    ],
)
def test_what_cannot_be_mapped_is_refused(tmp_path, change, message):
    with pytest.raises(ValueError, match=rf"changed\.gguf cannot be loaded as a model.*{message}"):
        nkt.load_gguf_model(changed(tmp_path, "llama", change))


def test_the_tokens_that_end_a_turn_stop_generation(tmp_path):
    tokens = {
        "tokenizer.ggml.tokens": ["a", "</s>", "<|eot_id|>"],
        "tokenizer.ggml.eos_token_id": 1,
    }
    model = nkt.load_gguf_model(changed(tmp_path, "llama", lambda _, m: m.update(tokens)))
    assert model.generation_config.eos_token_id == [1, 2]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The example model as a Q8_0 file, some text, and the float model's logits for that."""
    import gguf

    from tests.examples.test_generate import QUESTION, REAL_MODEL

    model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)(QUESTION, return_tensors="pt")
    config, tensors = model.config, {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, values in model.named_parameters():
        if "q_proj" in key or "k_proj" in key:
            values = (
                values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        values = values.detach().numpy()
        name = names.get_name(key, try_suffixes=[".weight"])
        tensors[name] = nk.quantize(values, "q8_0") if values.ndim == 2 else values
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }
    metadata = {f"llama.{key}": value for key, value in settings.items()}
    file = tmp_path_factory.mktemp("example") / "model.gguf"
    nk.save_gguf(file, tensors, metadata | {"general.architecture": "llama"})
    with torch.no_grad():
        return file, ids.input_ids, model(ids.input_ids).logits


def test_the_example_model_has_the_float_models_logits(device, example):
    file, ids, expected = example
    model = nkt.load_gguf_model(file, device=device.name, dtype=torch.float32)
    with torch.no_grad():
        assert error(model(ids.to(device.name)).logits, expected) < 0.1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_stays_near_the_files_size(tmp_path, example):
    def quantize(tensors, metadata):
        for name, w in tensors.items():
            tensors[name] = nk.quantize(nk.dequantize(w), "q8_0") if len(w.shape) == 2 else w

    code = f"""
        import re, torch, numbakern.torch as nkt
        def run(file):
            nkt.load_gguf_model(file).generate(torch.tensor([[5, 6]]), max_new_tokens=2)
        def kilobytes(name):
            return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
        run({str(changed(tmp_path, "llama", quantize))!r})  # which loads all the code
        before = kilobytes("VmRSS")
        run({str(example[0])!r})
        print(1024 * (kilobytes("VmHWM") - before))
    """
    assert 0.9 < int(run_code(code)) / example[0].stat().st_size < 1.3
