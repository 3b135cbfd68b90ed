import importlib

import numpy as np
import pytest

import numbakern as nk
from tests.devices import why_no_gpu
from tests.linear.reference import relative_error
from tests.runtime.subprocesses import run_python

for module in ("huggingface_hub", "jinja2", "safetensors", "tokenizers"):
    pytest.importorskip(module, reason="needs the examples extra")
chat, checkpoints = importlib.import_module("chat"), importlib.import_module("checkpoints")
tiny_llama = importlib.import_module("tests.examples.tiny_llama")

REAL_MODEL, QUESTION = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
TOKENS = np.random.default_rng(0).integers(0, 260, 43).tolist()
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
    assert (
        file_chat.tokenizer.decode(tokens, skip_special_tokens=False) == "<s>user: the café\nbot:"
    )


@pytest.mark.parametrize(
    ("qtype", "columns", "stored"),
    [("q4_k", 512, "q4_k"), ("q4_k", 576, "q5_0"), ("q4_k", 100, "f16"), ("f32", 100, "f32")],
)
def test_rows_that_are_not_whole_blocks_fall_back(tmp_path, monkeypatch, qtype, columns, stored):
    monkeypatch.setattr(tiny_llama, "HIDDEN", columns)
    model, _ = checkpoints.load(str(tiny_llama.write_folder(tmp_path)), qtype)
    assert model.weights["blk.0.ffn_down.weight"].qtype == stored
    assert model.weights["blk.0.ffn_up.weight"].qtype == qtype


def test_a_sentence_piece_vocabulary():
    pieces = ["<s>", "</s>", "<0xC3>", "<0xA9>", "\u2581", "a", "b", "c", "bc", "ab", "\u2581a"]
    metadata = {
        "model": "llama",
        "tokens": pieces,
        "scores": [0] * 8 + [-1, -2, -3],
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    metadata["token_type"] = [3, 3, 6, 6] + [1] * 7
    built = chat.chat_from_gguf({f"tokenizer.ggml.{key}": value for key, value in metadata.items()})
    tokens = built.encode("abc é")
    assert [pieces[token] for token in tokens] == [
        "<s>",
        "\u2581a",
        "bc",
        "\u2581",
        "<0xC3>",
        "<0xA9>",
    ]
    assert built.tokenizer.decode(tokens) == "abc é"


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
