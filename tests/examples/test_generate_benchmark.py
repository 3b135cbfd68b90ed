import importlib
import json
import statistics
import sys

import pytest

import numbakern as nk
from bench import generate
from bench.harness.case import WrongResultError

for module in ("huggingface_hub", "jinja2", "safetensors", "tokenizers"):
    pytest.importorskip(module, reason="needs the examples extra")
tiny_llama = importlib.import_module("tests.examples.tiny_llama")

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")

PEER_RESULTS = [
    {"n_gen": 0, "avg_ts": 500.0},
    {"n_gen": 4, "avg_ts": 100.0},
]


@pytest.fixture
def arguments(tmp_path):
    peer = tmp_path / "llama-bench"
    peer.write_text(f'#!/bin/sh\necho "$@" >> "$0.calls"\necho \'{json.dumps(PEER_RESULTS)}\'\n')
    peer.chmod(0o755)
    model = tiny_llama.write_gguf(tmp_path / "tiny.gguf")
    return [str(model), f"--llama-bench={peer}", "--tokens=4", "--rounds=3"]


def test_both_get_the_same_work_and_the_medians_are_kept(arguments, tmp_path, capsys):
    generate.main([*arguments, f"--json={tmp_path / 'run.json'}"])
    report = {r["case"]: r for r in json.loads((tmp_path / "run.json").read_text())["results"]}
    calls = (tmp_path / "llama-bench.calls").read_text().splitlines()
    work = f"--model {arguments[0]} --threads {nk.get_num_threads()} --n-prompt 38 --n-gen 4 "
    assert len(calls) == 3 and all(call.startswith(work) for call in calls)
    assert [report[part]["peer_tokens_per_s"] for part in ("prompt", "generation")] == [500, 100]
    ours = statistics.median(report["generation"]["runs"])
    assert report["generation"]["tokens_per_s"] == ours
    assert f" {ours / 100:.2f} |" in capsys.readouterr().out.splitlines()[-1]


def test_a_failing_peer_is_reported(arguments, tmp_path):
    (tmp_path / "llama-bench").write_text("#!/bin/sh\necho cannot load >&2\nexit 3\n")
    with pytest.raises(OSError, match="status 3: cannot load"):
        generate.main(arguments)


def test_a_wrong_model_is_not_timed(arguments, monkeypatch):
    monkeypatch.setattr("cpu_llama.swiglu", lambda gate_and_up, out: out.fill(0))
    with pytest.raises(WrongResultError, match="two paths differ"):
        generate.main(arguments)
