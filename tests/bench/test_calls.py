import json

import numpy as np
import pytest

import numbakern as nk
from bench.calls import command
from bench.calls.cases import CASES, Call, Library
from bench.harness.case import WrongResultError

NUMPY = Library("cpu", np.array)


def test_a_run_gives_each_call_in_units_of_torchs_linear(device, tmp_path, capsys):
    torch = pytest.importorskip("torch")
    if device.name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    command.main(["--device", device.name, "--turns", "1", "--json", str(tmp_path / "run.json")])
    results = json.loads((tmp_path / "run.json").read_text())["results"]
    assert [result["case"] for result in results] == list(CASES)
    for result, line in zip(results, capsys.readouterr().out.splitlines()[5:], strict=True):
        in_t = [f"{result[key] / result['unit_us']:.2f}" for key in ("us", "array_us")]
        assert line.endswith(f"| {in_t[0]} | {in_t[1]} | {result['target']:g} |")


@pytest.mark.parametrize("name", CASES)
def test_each_check_refuses_a_wrong_result(name):
    call = CASES[name].prepare(NUMPY)
    command.check(name, call)
    with pytest.raises(WrongResultError, match="wrong result"):
        command.check(name, call._replace(run=lambda number: call.run(number) + 1))


def test_every_scalar_changes_from_call_to_call(monkeypatch):
    monkeypatch.setattr(nk, "sample", lambda logits, **settings: settings)
    run = CASES["sample, scalars that change"].prepare(NUMPY).run
    first, second = run(100), run(101)
    assert len(first) == 5 and all(first[name] != second[name] for name in first)


def test_contestants_take_turns_and_wait_only_between_them():
    log = []
    calls = [Call(lambda number, name=name: log.append(f"{name}{number}"), None) for name in "ab"]
    command.time_in_turns(calls, 2, 2, wait=lambda: log.append("|"))
    assert "".join(log) == "|a8a9||b8b9||a10a11||b10b11|"
