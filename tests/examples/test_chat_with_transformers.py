import importlib
import io

import pytest

from tests.sanitized import TOOL

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
tiny_llama = importlib.import_module("tests.examples.tiny_llama")
example = importlib.import_module("chat_with_transformers")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_greedy_decoding_matches_generate(device, tmp_path, dtype):
    if TOOL == "racecheck" and dtype is torch.bfloat16:
        pytest.skip("under racecheck, torch's first bfloat16 product faults on its own")
    model, _ = example.load(str(tiny_llama.write_folder(tmp_path)), "q8_0", device.name, None)
    model.to(dtype)
    prompt = torch.tensor([[5, 80, 33], [7, 7, 200]], device=device.name)
    found = torch.stack(list(example.decode(model, prompt, 6, temperature=0.0, seed=0)), 1)
    expected = model.generate(prompt, max_new_tokens=6, do_sample=False, eos_token_id=None)
    assert found.device == prompt.device and found.tolist() == expected[:, 3:].tolist()


@pytest.fixture
def chat(monkeypatch, capsys):
    def run(model, *options, typed=""):
        monkeypatch.setattr("sys.argv", ["", f"--model={model}", "--max-tokens=8", *options])
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        example.main()
        return capsys.readouterr().out

    return run


def test_the_script_follows_its_seed(tmp_path, chat):
    folder = tiny_llama.write_folder(tmp_path)
    answers = [chat(folder, "--prompt=the", f"--seed={seed}", "--top-p=1") for seed in (1, 1, 2)]
    assert answers[0] == answers[1] != answers[2]


def test_a_gguf_file_chats_as_its_folder_does(tmp_path, chat):
    (tmp_path / "gguf").mkdir()
    sizes = {"embedding_length": tiny_llama.WIDTH, "feed_forward_length": tiny_llama.HIDDEN}
    file = tiny_llama.write_gguf(tmp_path / "gguf" / "tiny.gguf", sizes)
    answers = [
        chat(model, "--qtype=f32", "--temperature=0", typed="the\nthe\n")
        for model in (file, tiny_llama.write_folder(tmp_path))
    ]
    _, first, second, _ = answers[0].split("> ")
    assert answers[0] == answers[1] and first != second
