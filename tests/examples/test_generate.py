import importlib

import numpy as np
import pytest

import numbakern as nk
from tests.devices import why_no_gpu
from tests.linear.reference import relative_error
from tests.runtime.subprocesses import run_python

for module in ("huggingface_hub", "jinja2", "safetensors", "tokenizers"):
    pytest.importorskip(module, reason="needs the examples extra")
checkpoints = importlib.import_module("checkpoints")
tiny_llama = importlib.import_module("tests.examples.tiny_llama")

REAL_MODEL, QUESTION = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
TOKENS = np.random.default_rng(0).integers(0, 260, 43).tolist()
FREQUENCIES = 5000.0 ** (-np.arange(32) / 32)
LLAMA_3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def last_logits(model, tokens):
    """The logits after a prompt of more than one piece, and after each of three more tokens."""
    steps = [tokens[:-3], *([token] for token in tokens[-3:])]
    return np.array([model.feed(step).tolist() for step in steps])


def logits_by_transformers(name, tokens):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0, -4:].numpy()


@pytest.mark.parametrize(
    ("config", "qtype", "tolerance"),
    [({}, "f32", 1e-5), ({"rope_scaling": LLAMA_3_SCALING}, "f32", 1e-5), ({}, "q8_0", 0.08)],
)
def test_logits_match_transformers(device, tmp_path, config, qtype, tolerance):
    folder = tiny_llama.write_folder(tmp_path, **config)
    model, _ = checkpoints.load(str(folder), qtype, device.name)
    assert (
        relative_error(last_logits(model, TOKENS), logits_by_transformers(folder, TOKENS))
        < tolerance
    )


def test_a_gguf_file_is_the_same_model_as_its_folder(device, tmp_path):
    from_folder, folder_chat = checkpoints.load(str(tiny_llama.write_folder(tmp_path)), "f32")
    from_file, file_chat = checkpoints.load(
        str(tiny_llama.write_gguf(tmp_path / "tiny.gguf")), device=device.name
    )
    assert relative_error(last_logits(from_file, TOKENS), last_logits(from_folder, TOKENS)) < 1e-5
    tokens = file_chat.encode("the café")
    assert tokens == folder_chat.encode(
        "the café"
    ) and file_chat.stop_tokens == folder_chat.stop_tokens == {1}
    assert tokens[0] == 0 and file_chat.tokenizer.decode(tokens) == "user: the café\nbot:"


@pytest.mark.parametrize(
    ("qtype", "columns", "stored"),
    [("q4_k", 512, "q4_k"), ("q4_k", 576, "q5_0"), ("q4_k", 100, "f16"), ("f32", 100, "f32")],
)
def test_rows_that_are_not_whole_blocks_fall_back(tmp_path, monkeypatch, qtype, columns, stored):
    monkeypatch.setattr(tiny_llama, "HIDDEN", columns)
    model, _ = checkpoints.load(str(tiny_llama.write_folder(tmp_path)), qtype)
    assert model.weights["blk.0.ffn_down.weight"].qtype == stored
    assert model.weights["blk.0.attn_output.weight"].qtype == qtype


@pytest.mark.parametrize(
    ("metadata", "factor"),
    [
        ({}, 1),
        ({"rope.scale_linear": 4.0}, 4),
        ({"rope.scaling.factor": 2.0}, 2),
        ({"rope.scaling.type": "linear", "rope.scaling.factor": 2.0, "rope.scale_linear": 4.0}, 2),
        ({"rope.scaling.type": "none", "rope.scaling.factor": 2.0}, 1),
        ({"rope.scaling.type": "none", "rope.scale_linear": 4.0}, 1),
        ({"rope.scaling.type": "linear", "rope.scaling.factor": 0.0}, 1),
        ({"rope.scaling.factor": 0.0, "rope.scale_linear": 4.0}, 1),
        ({"rope.scale_linear": 0.0}, 1),
    ],
)
def test_a_file_scales_positions_as_in_llama_cpp(tmp_path, metadata, factor):
    model, _ = checkpoints.load(str(tiny_llama.write_gguf(tmp_path / "tiny.gguf", metadata)))
    np.testing.assert_allclose(model.config.frequencies, FREQUENCIES / factor)


@pytest.mark.parametrize(
    ("kind", "given", "factor"), [("linear", 4.0, 4), ("linear", 0.0, 1), ("default", 4.0, 1)]
)
def test_a_folder_scales_positions_only_when_it_says_so(tmp_path, kind, given, factor):
    folder = tiny_llama.write_folder(tmp_path, rope_scaling={"rope_type": kind, "factor": given})
    model, _ = checkpoints.load(str(folder), "f32")
    np.testing.assert_allclose(model.config.frequencies, FREQUENCIES / factor)


def test_an_attention_factor_scales_queries_and_keys(tmp_path, monkeypatch):
    path = tiny_llama.write_gguf(tmp_path / "factor.gguf", {"rope.scaling.attn_factor": 0.5})
    halved = {
        key: values / 2 if "q_proj" in key or "k_proj" in key else values
        for key, values in tiny_llama.random_tensors().items()
    }
    monkeypatch.setattr(tiny_llama, "random_tensors", lambda: halved)
    paths = path, tiny_llama.write_gguf(tmp_path / "halved.gguf")
    found, expected = (last_logits(checkpoints.load(str(path))[0], TOKENS) for path in paths)
    assert relative_error(found, expected) < 1e-5


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"rope.scaling.type": "yarn"}, "'yarn' position scaling"),
        ({"rope.dimension_count": 32}, "rotates 32 of a head's values; expected 64"),
        ({"expert_count": 8}, "has 8 experts"),
    ],
)
def test_a_file_that_would_run_wrongly_is_refused(tmp_path, metadata, message):
    with pytest.raises(ValueError, match=message):
        checkpoints.load(str(tiny_llama.write_gguf(tmp_path / "tiny.gguf", metadata)))


def test_another_architecture_is_refused(tmp_path):
    with pytest.raises(ValueError, match="architecture is 'gpt2'"):
        checkpoints.load(str(tiny_llama.write_folder(tmp_path, model_type="gpt2")))


@pytest.mark.skipif(not why_no_gpu(), reason="needs a machine without a GPU")
def test_a_missing_gpu_gives_advice(tmp_path):
    with pytest.raises(nk.CudaUnavailableError, match="pip install"):
        checkpoints.load(str(tiny_llama.write_folder(tmp_path)), device="cuda")


def test_a_seed_repeats_an_answer(device, tmp_path):
    path = tiny_llama.write_gguf(tmp_path / "tiny.gguf")
    command = (
        "examples/generate.py",
        "--model",
        path,
        "--device",
        device.name,
        "--max-tokens",
        12,
        "--seed",
    )
    assert run_python(*command, 1) == run_python(*command, 1) != run_python(*command, 2)


@pytest.fixture(scope="module")
def real_model():
    """The model is fetched only where there is a reference to compare it with."""
    pytest.importorskip("transformers")
    try:
        return checkpoints.load(REAL_MODEL, "f32")
    except OSError as error:
        pytest.skip(f"cannot fetch {REAL_MODEL}: {error}"[:150])


def test_the_real_model_matches_transformers(real_model):
    (model, conversation), transformers = real_model, pytest.importorskip("transformers")
    tokens, turn = conversation.encode(QUESTION), [{"role": "user", "content": QUESTION}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    assert (
        tokens
        == tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True)[
            "input_ids"
        ]
    )
    expected = logits_by_transformers(REAL_MODEL, tokens)
    assert relative_error(last_logits(model, tokens), expected) < 1e-4
    quantized = last_logits(checkpoints.load(REAL_MODEL)[0], tokens)
    assert relative_error(quantized, expected) < 0.1
    assert quantized.argmax(axis=1).tolist() == expected.argmax(axis=1).tolist()


def test_the_real_model_answers(real_model):
    assert "Paris" in run_python("examples/generate.py", "--prompt", QUESTION, "--temperature", 0)
