import importlib

import pytest

from tests.sanitized import TOOL

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
tiny_llama = importlib.import_module("tests.examples.tiny_llama")
example = importlib.import_module("sample_with_transformers")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_greedy_decoding_matches_generate(device, tmp_path, dtype):
    if TOOL == "racecheck" and dtype is torch.bfloat16:
        pytest.skip("under racecheck, torch's first bfloat16 linear layer faults on its own")
    folder = tiny_llama.write_folder(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device.name)
    prompt = torch.tensor([[5, 80, 33], [7, 7, 200]], device=device.name)
    found = torch.stack(list(example.decode(model, prompt, 6, temperature=0.0, seed=0)), 1)
    expected = model.generate(prompt, max_new_tokens=6, do_sample=False, eos_token_id=None)
    assert found.device == prompt.device and found.tolist() == expected[:, 3:].tolist()


def test_the_script_follows_its_seed(tmp_path, monkeypatch, capsys):
    folder, answers = tiny_llama.write_folder(tmp_path), []
    for seed in (1, 1, 2):
        monkeypatch.setattr("sys.argv", ["", f"--model={folder}", f"--seed={seed}", "--top-p=1"])
        example.main()
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1] != answers[2]
