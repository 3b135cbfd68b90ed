import json
import types

import numpy as np
import pytest

from bench import kernels, sampling_agreement, startup
from bench.cache import tables as cache_tables
from bench.cache.workload import draw_offsets
from bench.linear import quantizing
from bench.reports.runs import results_by_device
from bench.reports.tables import microseconds
from bench.sampling import reference
from tests.runtime.subprocesses import run_python


def test_a_run_gives_a_table_and_json(device, tmp_path):
    options = f"--device {device.name} --cases from_logits q4_k --batches 1 --rows random "
    options += "--shapes 16384x5120 --activations float32 --seconds 0"
    printed = run_python("-m", "bench", *options.split(), "--json", tmp_path / "results.json")
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [result["case"] for result in results] == ["from_logits", "q4_k"]
    for result in results:
        (line,) = (line for line in printed.splitlines() if f"| {result['case']} " in line)
        assert f" {result['us']:.1f} |" in line and f" {result['limit_us']:.1f} |" in line


@pytest.mark.parametrize(("tables", "batch", "count"), [(50, 100, 500_000), (3, 4, 12), (1, 1, 1)])
def test_drawn_bags_are_valid_and_varied(tables, batch, count):
    offsets = draw_offsets(np.random.default_rng(0), tables, batch, count)
    lengths = np.diff(offsets)
    assert (len(offsets), offsets[0], offsets[-1]) == (tables * batch + 1, 0, count)
    assert lengths.min() >= 0 and (count == 1 or lengths.std() > 0)


def test_every_cache_case_runs_at_another_shape(device, tmp_path):
    np.save(tmp_path / "trace.npy", np.arange(8000) % 3200)
    options = "--tables 3 --table-rows 900 --batches 4 --pooling 5 --cached-share 0.6 --seconds 0"
    files = "--trace", tmp_path / "trace.npy", "--json", tmp_path / "results.json"
    run_python("-m", "bench", "cache", "--device", device.name, *options.split(), *files)
    listed = json.loads((tmp_path / "results.json").read_text())["results"]
    results = {(result["case"], result["batch"]): result for result in listed}
    assert not any(result["peer_is_recorded"] for result in listed)
    assert results["serve all hits, varied", 4]["details"] == {"miss rate": 0}
    assert results["lru uniform", 4]["details"]["miss rate"] == pytest.approx(0.8, abs=0.05)
    assert results["trace, lru, 5%", 50]["details"]["miss rate"] > 0.95
    small = results["serve small", 4]
    assert small["details"]["99th percentile"] >= small["us"]
    limit, median = microseconds(small["limit_us"]), microseconds(small["us"])
    assert f"| serve small | {limit} | {median}; " in cache_tables.table(results)


def test_quantizing_is_reported_with_its_error(tmp_path):
    options = "--device", "cpu", "--cases", "quantize q8_0", "--seconds", 0
    run_python("-m", "bench", *options, "--json", tmp_path / "results.json")
    run = json.loads((tmp_path / "results.json").read_text())
    table = quantizing.VIEWS["times"](results_by_device(run, "quantizing")["cpu"])
    _, qtype, error, *_ = table.splitlines()[2].split("|")
    # The largest of 32 normal weights is about 2.35, and rounding is off by a step over sqrt(12).
    assert (qtype, float(error)) == (" Q8_0 ", pytest.approx(2.35 / 127 / 12**0.5, rel=0.05))


def test_a_start_up_is_reported_cold_and_warm(tmp_path):
    options = "--cases", "quantize", "--repeats", 1, "--json", tmp_path / "results.json"
    printed = run_python("-m", "bench.startup", *options)
    run = json.loads((tmp_path / "results.json").read_text())
    (result,) = run["results"]
    assert printed == startup.table(results_by_device(run, "startup")["cpu"])
    assert f"| quantize | {result['cold'][0]:.1f} (" in printed
    assert result["warm"][0] > result["imports"][0] > 0


def test_the_example_models_shapes_are_chosen_by_name(capsys):
    options = "linear --device cpu --shapes example --cases q4_k --batches 16 --seconds 0"
    kernels.main(options.split())
    cases = [line.split("|")[2].strip() for line in capsys.readouterr().out.splitlines()[5:]]
    assert cases == ["q4_k, 1536x576"]  # the others' 576 inputs are not whole blocks


def test_recording_needs_a_recorded_card(tmp_path):
    with pytest.raises(ValueError, match="--record needs one of these GPUs"):
        kernels.main(["--device", "cpu", "--record", str(tmp_path / "times.csv")])


def test_the_check_of_tokens_passes_fair_draws_and_catches_a_bias():
    rng = np.random.default_rng(0)
    row = rng.standard_normal(5000) * 2
    chances = reference.distribution(row, False, top_k=1000)
    assert all(reference.fits(rng.choice(5000, 256, p=chances), chances) for _ in range(200))
    for wrong in ({"top_k": 1000, "temperature": 0.5}, {"top_k": 50}, {"top_k": 0}):
        biased = reference.distribution(row, False, **wrong)
        assert not reference.fits(rng.choice(5000, 256, p=biased), chances)


def test_agreement_counts_the_tokens_that_differ():
    reverse = types.SimpleNamespace(asarray=lambda a: a[:, ::-1] if a.ndim == 2 else a)
    found = [sampling_agreement.count_differences("from_logits", xp, 2) for xp in (np, reverse)]
    assert [(result.batch, result.differing) for result in found] == [(8, 0), (8, 8)]
    table = sampling_agreement.table({(str(n), 8): vars(r) for n, r in enumerate(found)})
    assert table.endswith("| 2 | 16 | 8 | 8 |")
