import importlib

import numpy as np
import pytest
from scipy.special import log_softmax

from tests.runtime.subprocesses import run_python

for module in ("huggingface_hub", "jinja2", "safetensors", "tokenizers"):
    pytest.importorskip(module, reason="needs the examples extra")
checkpoints, example = importlib.import_module("checkpoints"), importlib.import_module("perplexity")
tiny_llama = importlib.import_module("tests.examples.tiny_llama")

TEXT = "Quantized weights take a quarter of the memory, and so of the time. " * 3


@pytest.fixture
def path(tmp_path):
    return tiny_llama.write_gguf(tmp_path / "tiny.gguf")


def one_token_at_a_time(model, windows):
    found = []
    for window in windows:
        model.reset()
        scores = [log_softmax(model.feed([token])) for token in window]
        found += [scores[at - 1][window[at]] for at in range(len(window) // 2 + 1, len(window))]
    return np.exp(-np.mean(found))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_second_half_of_each_whole_window_is_scored(device, path, tmp_path, encoding):
    (tmp_path / "text").write_text(TEXT, encoding)
    model, chat = checkpoints.load(str(path))
    tokens = chat.tokenizer.encode(TEXT)
    assert 160 < len(tokens) < 240
    options = path, tmp_path / "text", "--context", 80, "--device", device.name
    printed = run_python("examples/perplexity.py", *options)
    expected = one_token_at_a_time(model, [tokens[:80], tokens[80:160]])
    assert float(printed) == pytest.approx(expected, rel=1e-4)


def test_a_start_token_opens_every_window(path):
    model, _ = checkpoints.load(str(path))
    expected = one_token_at_a_time(model, [[0, 11, 12, 13], [0, 15, 16, 17]])
    assert example.perplexity(model, [0], list(range(11, 19)), 4) == pytest.approx(expected, 1e-4)
    with pytest.raises(ValueError, match="has 3 tokens; expected at least 4"):
        example.perplexity(model, [0], [11, 12], 4)
