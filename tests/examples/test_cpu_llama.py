import importlib

import numpy as np
import pytest
from scipy.special import expit

import numbakern as nk
from tests.linear.reference import relative_error

for module in ("huggingface_hub", "jinja2", "safetensors", "tokenizers"):
    pytest.importorskip(module, reason="needs the examples extra")
checkpoints, cpu_steps, llama = map(importlib.import_module, ("checkpoints", "cpu_steps", "llama"))
tiny_llama = importlib.import_module("tests.examples.tiny_llama")

TOKENS = np.random.default_rng(0).integers(0, 260, 300).tolist()


def every_step(model, tokens):
    """A prompt, single tokens, a second prompt on top of those, and a last token."""
    steps = [tokens[:3], *([token] for token in tokens[3:-3]), tokens[-3:-1], tokens[-1:]]
    return np.array([model.feed(step) for step in steps])


def both_models(monkeypatch, path):
    """The CPU's model, and the array code that a GPU runs."""
    compiled, _ = checkpoints.load(str(path), "f32")
    monkeypatch.setattr(checkpoints, "_model", llama.Llama)
    return compiled, checkpoints.load(str(path), "f32")[0]


@pytest.mark.parametrize("source", ["file", "folder"])
def test_compiled_steps_match_the_array_code_as_the_cache_grows(tmp_path, monkeypatch, source):
    write, path = tiny_llama.write_folder, tmp_path
    if source == "file":
        write, path = tiny_llama.write_gguf, tmp_path / "tiny.gguf"
    compiled, plain = both_models(monkeypatch, write(path))
    for tokens in (TOKENS, TOKENS[:-9:-1]):
        assert relative_error(every_step(compiled, tokens), every_step(plain, tokens)) < 1e-5
        compiled.reset()
        plain.reset()


@pytest.mark.parametrize(
    ("qtypes", "biased", "products"),
    [
        ({}, (), 4),
        ({"attn_v": "F16"}, (), 5),
        ({"attn_k": "F16", "ffn_up": "F16"}, (), 7),
        ({}, ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_down"), 4),
        ({}, ("attn_q", "ffn_up"), 6),
    ],
)
def test_alike_projections_are_one_product(tmp_path, monkeypatch, qtypes, biased, products):
    path = tiny_llama.write_gguf(tmp_path / "tiny.gguf", qtypes=qtypes, biased=biased)
    compiled, plain = both_models(monkeypatch, path)
    assert relative_error(every_step(compiled, TOKENS[:9]), every_step(plain, TOKENS[:9])) < 1e-5
    calls, multiply = [], nk.quantized_linear
    monkeypatch.setattr(nk, "quantized_linear", lambda *a, **k: calls.append(multiply(*a, **k)))
    compiled.feed([0])
    assert len(calls) == tiny_llama.LAYERS * products + 1


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("input_layernorm", r"attn_norm has shape \(128,\); expected \(256,\)"),
        ("self_attn.v_proj", "448 rows in all; expected 512"),
    ],
)
def test_a_tensor_of_the_wrong_size_is_refused(tmp_path, monkeypatch, key, message):
    tensors, key = tiny_llama.random_tensors(), f"model.layers.1.{key}.weight"
    tensors[key] = tensors[key][: len(tensors[key]) // 2]
    monkeypatch.setattr(tiny_llama, "random_tensors", lambda: tensors)
    with pytest.raises(ValueError, match=message):
        checkpoints.load(str(tiny_llama.write_folder(tmp_path)), "f32")


def test_the_activation_is_accurate_at_any_size_and_keeps_nan():
    gate = np.float32([*np.linspace(-120, 120, 1001), -1e6, 1e30, np.inf, np.nan])
    found = np.empty_like(gate)
    cpu_steps.swiglu(np.concatenate([gate, np.full_like(gate, 3)]), found)
    np.testing.assert_allclose(found, 3 * gate * expit(np.float64(gate)), rtol=1e-5, atol=1e-30)
