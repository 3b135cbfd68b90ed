"""`quantize_model` on transformers models: their logits, checkpoints, compiling and LoRA."""

import copy
import pickle

import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import numbakern.torch as nkt  # noqa: E402
from numbakern.torch import merging  # noqa: E402
from numbakern.torch.pretrained import NumbakernConfig, NumbakernQuantizer  # noqa: E402
from numbakern.torch.weight import QuantizedWeight, merged_matrix  # noqa: E402
from tests.torch.compiling import recording_backend  # noqa: E402
from tests.torch.tiny_models import VOCABULARY, build, error, logits, prompt, randomized  # noqa: E402


def from_config(model_type, **settings):
    config = transformers.AutoConfig.for_model(model_type, vocab_size=VOCABULARY, **settings)
    return randomized(transformers.AutoModelForCausalLM.from_config(config))


_SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "tied, with biases": lambda: build("qwen2"),
    "scaled embedding": lambda: build("gemma"),
    "experts": lambda: build("mixtral"),
    "transposed experts": lambda: build("gpt_oss"),
    "another activation": lambda: build("gpt_oss", swiglu_limit=0.5),
    "Conv1D": lambda: from_config("gpt2", **_SIZES, bos_token_id=0, eos_token_id=0),
    "a subclass of Linear": lambda: from_config("falcon", **_SIZES),
}


def qtypes(model):
    """Of each parameter that has rows."""
    return {
        name.removesuffix(".weight"): p.quantized.qtype if isinstance(p, QuantizedWeight) else None
        for name, p in model.named_parameters(remove_duplicate=False)
        if p.ndim > 1 and not name.endswith("bias")
    }


def is_tied(model):
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


@pytest.mark.parametrize("name", MODELS)
def test_a_model_keeps_its_logits_and_ties_through_quantizing_and_saving(device, tmp_path, name):
    model = MODELS[name]().to(device.name)
    expected, was_tied = logits(model), is_tied(model)
    assert nkt.quantize_model(model, "f16") is model  # in which these weights are exact
    assert all(qtype or key.endswith(("gate", "router")) for key, qtype in qtypes(model).items())
    assert error(logits(model), expected) < 3e-3 and is_tied(model) == was_tied
    model.save_pretrained(tmp_path)
    attention = model.config._attn_implementation
    loaded, report = type(model).from_pretrained(
        tmp_path, attn_implementation=attention, output_loading_info=True
    )
    assert not any(report.values()) and is_tied(loaded) == was_tied
    assert torch.equal(logits(loaded.to(device.name)), logits(model))
    assert qtypes(loaded) == qtypes(model)


def test_an_encoder_and_decoder_with_three_tied_weights(tmp_path):
    sizes = {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_heads": 2, "num_layers": 1}
    config = transformers.T5Config(vocab_size=VOCABULARY, **sizes)
    model = randomized(transformers.T5ForConditionalGeneration(config))
    inputs = {"input_ids": prompt(), "decoder_input_ids": prompt()}
    expected = model(**inputs).logits
    found = nkt.quantize_model(model, "q8_0")(**inputs).logits
    assert (
        error(found, expected) < 0.03 and model.shared.weight is model.encoder.embed_tokens.weight
    )
    model.save_pretrained(tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path)(**inputs).logits, found)


def test_a_checkpoint_holds_tied_weights_once_and_loads_without_its_head(device, tmp_path):
    from safetensors.torch import load_file

    model = nkt.quantize_model(build("qwen2"), "q8_0").to(device.name)
    model.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert "lm_head.weight" not in stored and stored["model.embed_tokens.weight"].shape[1] == 34
    body = transformers.AutoModel.from_pretrained(
        tmp_path, attn_implementation="eager", device_map=device.name, use_kernels=False
    )
    ids = prompt(device.name)
    assert torch.equal(body(ids).last_hidden_state, model.model(ids).last_hidden_state)


def test_rows_that_do_not_fit_a_type_fall_back_or_stay_floats():
    layers = [torch.nn.Linear(columns, 4) for columns in (256, 96, 50)]
    model = nkt.quantize_model(torch.nn.Sequential(*layers), "Q4_K")
    assert qtypes(model) == {"0": "q4_k", "1": "q5_0", "2": None}


def test_skip_leaves_modules_and_what_is_tied_to_them():
    model = build("mixtral", tie_word_embeddings=True)
    expected = logits(model)
    found = qtypes(nkt.quantize_model(model, "f16", skip=["lm_head", "layers.0", "*.[qk]_proj"]))
    quantized = {key.removeprefix("model.layers.1.") for key, qtype in found.items() if qtype}
    experts = {f"mlp.experts.{name}_proj" for name in ("gate", "up", "down")}
    assert quantized == {"self_attn.v_proj", "self_attn.o_proj", *experts}
    assert is_tied(model) and error(logits(model), expected) < 1e-3


def test_a_failure_leaves_the_model_as_it_was():
    model = build("llama")
    with pytest.raises(ValueError, match="skip holds 'lm_heed'"):
        nkt.quantize_model(model, "q8_0", skip="lm_heed")
    model.quantization_method = "awq"
    with pytest.raises(ValueError, match="quantized with awq"):
        nkt.quantize_model(model, "q8_0")
    del model.quantization_method
    with pytest.raises(ValueError, match="cannot be offloaded"):
        NumbakernQuantizer(NumbakernConfig()).validate_environment(device_map={"a": 0, "b": "cpu"})
    model.lm_head.weight.data[5, 0] = float("nan")
    with pytest.raises(ValueError, match=r"lm_head\.weight cannot be quantized.*row 5"):
        nkt.quantize_model(model, "q8_0")
    assert not any(qtypes(model).values()) and not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize("model_type", ["qwen2", "gemma"])
def test_merged_projections_survive_copies_and_loads(device, monkeypatch, model_type):
    model, products = nkt.quantize_model(build(model_type), "q8_0").to(device.name), []
    product = merging.layer_linear
    monkeypatch.setattr(merging, "layer_linear", lambda *a: products.append(a) or product(*a))
    other = build(model_type)
    other.model.layers[0].self_attn.v_proj.weight.data.neg_()
    reloaded = copy.deepcopy(model)
    reloaded.load_state_dict(nkt.quantize_model(other, "q8_0").state_dict())
    for each in (model, pickle.loads(pickle.dumps(model)), reloaded):
        products.clear()
        apart = each(prompt(device.name, 1)).logits  # as when gradients are on
        assert not products
        assert error(logits(each, 1), apart) < 1e-3 and len(products) == 4
    assert error(logits(reloaded, 1), logits(model, 1)) > 0.01


@pytest.mark.parametrize("model_type", ["gemma", "qwen3_moe"])
def test_generate_compiles_to_one_graph(device, model_type):
    model = nkt.quantize_model(build(model_type, num_hidden_layers=1), "f16").to(device.name)
    settings = {
        "max_new_tokens": 6,
        "do_sample": False,
        "eos_token_id": None,
        "output_logits": True,
    }
    settings |= {"return_dict_in_generate": True, "cache_implementation": "static"}
    expected = model.generate(prompt(device.name), disable_compile=True, **settings).logits
    on_cpu = {"backend": "aot_eager", "mode": None} if device.name == "cpu" else {}
    config = transformers.CompileConfig(fullgraph=True, **on_cpu)
    config._compile_all_devices = True
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    found = model.generate(prompt(device.name), compile_config=config, **settings).logits
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 1
    assert error(torch.stack(found), torch.stack(expected)) < 3e-3


@pytest.mark.parametrize(
    ("name", "products"), [("tied, with biases", 9), ("a subclass of Linear", 1)]
)
def test_a_compiled_step_runs_merged_products_after_a_load(device, name, products):
    model, calls = nkt.quantize_model(MODELS[name](), "q8_0").to(device.name), []
    model.load_state_dict(model.state_dict())
    with torch.inference_mode():
        logits(model)
    step = torch.compile(model, fullgraph=True, backend=recording_backend(calls))
    assert error(logits(step, 1), logits(model, 1)) < 1e-5
    counted = [operator for operator, _ in calls if "linear" in operator.name()]
    assert len(counted) == products
    for operator, (_, weights, *_) in calls:
        if "layer_linear" in operator.name() and len(weights) > 1:
            assert merged_matrix(weights) is not None


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_lora_gets_the_float_models_gradient_and_trains(device, model_type):
    peft = pytest.importorskip("peft")
    ids = prompt(device.name)

    def with_lora(model):
        torch.manual_seed(0)
        targets = ["q_proj", "v_proj", "o_proj"]
        config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
        model = peft.get_peft_model(model, config).to(device.name)
        model(ids, labels=ids).loss.backward()
        return model, torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    _, expected = with_lora(build(model_type))
    model, found = with_lora(nkt.quantize_model(build(model_type), "q8_0"))
    assert torch.cosine_similarity(found, expected, 0) > 0.98
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.02), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]
    assert model.generate(ids, max_new_tokens=2, eos_token_id=None).shape == (2, 26)
