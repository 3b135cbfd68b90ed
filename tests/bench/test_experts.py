import json

import numpy as np
import pytest

from bench import kernels
from bench.experts import cases, tables, workload
from bench.harness.case import WrongResultError
from bench.linear.reference import relative_error
from bench.peers.torch_experts import TorchLayer
from bench.reports.runs import results_by_device

TINY = workload.Model(8, 2, 64, 32, ("q8_0",) * 3, "swiglu_oai", has_biases=True)


@pytest.fixture
def command(monkeypatch, device):
    monkeypatch.setitem(workload.MODELS, "tiny", TINY)
    return f"experts --device {device.name} --cases tiny --batches 1 16 --seconds 0".split()


def test_a_run_is_reported_for_each_routing_and_batch(device, command, tmp_path):
    kernels.main([*command, "--layer-gb", "3e-5", "--json", str(tmp_path / "run.json")])
    results = results_by_device(json.loads((tmp_path / "run.json").read_text()), "experts")
    rows = [line.split(" | ")[:2] for line in tables.times(results[device.name]).splitlines()[2:]]
    assert rows == [[f"| tiny / 2, {r}", n] for r in ("uniform", "Zipf") for n in ("1", "16")]
    assert "Time over a bare read's, batch 16" in tables.summary(results[device.name])


def test_a_wrong_layer_is_not_timed(command, monkeypatch):
    moe = cases.nk.moe
    monkeypatch.setattr(
        cases.nk, "moe", lambda *args, **given: moe(*args, **given | {"up_bias": None})
    )
    with pytest.raises(WrongResultError, match="numbakern is off by"):
        kernels.main(command)


def test_zipf_routing_is_uneven_and_never_repeats_an_expert():
    rng = np.random.default_rng(0)
    layer = workload.Layer(TINY._replace(experts=64), rng)
    uniform, zipf = (layer.draw(2000, routing, "f4", rng).ids for routing in workload.ROUTINGS)
    assert np.bincount(uniform.flat).max() < 100 < 600 < np.bincount(zipf.flat).max()
    assert (zipf[:, 0] != zipf[:, 1]).all()


def test_torchs_grouped_products_make_the_layer(device, torch):
    rng = np.random.default_rng(0)
    layer = workload.Layer(TINY, rng)
    request = layer.draw(5, "Zipf", "f4", rng)
    _, result = TorchLayer(torch, layer, device.name).call(request)
    expected = np.array([layer.expected(request, token) for token in range(5)])
    assert relative_error(result().cpu().numpy(), expected) < 0.02
