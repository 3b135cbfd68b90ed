"""`python -m bench models`, at tiny shapes."""

import json

import pytest

from bench.harness.case import WrongResultError

pytest.importorskip("torch"), pytest.importorskip("transformers")

from bench.models import cases, command, random_models  # noqa: E402

TINY = {"vocab_size": 600, "hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 8}
TINY |= {"intermediate_size": 256, "moe_intermediate_size": 256, "num_experts": 8}


@pytest.fixture
def tiny_cases(device, monkeypatch):
    tiny = {
        name: case._replace(
            device=device.name,
            shapes=case.shapes | TINY,
            prompt_tokens=min(case.prompt_tokens, 40),
            new_tokens=min(case.new_tokens, 4),
        )
        for name, case in cases.CASES.items()
    }
    monkeypatch.setattr(command, "CASES", tiny)
    return tiny


def test_every_case_is_checked_and_timed(device, tiny_cases, tmp_path, capsys):
    command.main([f"--device={device.name}", "--turns=1", f"--json={tmp_path / 'run.json'}"])
    results, printed = (
        json.loads((tmp_path / "run.json").read_text())["results"],
        capsys.readouterr(),
    )
    assert [result["case"] for result in results] == [*tiny_cases]
    for result in results:
        assert result["tokens_per_s"] > 0 and f"| {result['case']} |" in printed.out
        assert (result["bfloat16_tokens_per_s"] is None) == (result["target"] is None)


def test_a_wrong_model_is_not_timed(tiny_cases, monkeypatch):
    rows = random_models._rows
    monkeypatch.setattr(random_models, "_rows", lambda name, *rest: rows(f"{name}{rest[1]}", *rest))
    name = "llama, generating, eager"
    with pytest.raises(WrongResultError, match="cosine"):
        command.measure(name, tiny_cases[name], turns=1)
