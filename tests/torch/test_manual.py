"""The code in docs/torch.md runs, with a tiny model in place of the example model."""

import pytest

from tests.runtime.subprocesses import ROOT
from tests.test_docs import blocks_of, run

pytest.importorskip("torch"), pytest.importorskip("transformers"), pytest.importorskip("peft")

from tests.torch.tiny_models import build  # noqa: E402


def test_the_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build("llama", vocab_size=5000).save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    names = run([block for block in blocks_of(ROOT / "docs/torch.md") if ".gguf" not in block])
    assert any(parameter.grad is not None for parameter in names["model"].parameters())
