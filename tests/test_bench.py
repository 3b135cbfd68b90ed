import argparse
import json

import numpy as np
import pytest

from bench import cache_report, linear_report, quantizing, recorded, sampling_report, startup
from bench.cache_workload import draw_offsets
from bench.harness import Case, Trial, WrongResultError, measure, require
from bench.reports import add_json_option, results_by_device
from bench.tables import microseconds
from tests.runtime.subprocesses import run_python

H200 = "NVIDIA H200"


def test_a_wrong_result_is_never_timed():
    trial = Trial([], [], check=lambda: require(False, "it is wrong"))
    case = Case(
        "linear", "q4_k", 1, 1, timer=lambda calls: pytest.fail("it was timed"), trials=[trial]
    )
    with pytest.raises(WrongResultError, match="it is wrong"):
        measure(case, "cpu", "a processor")


def test_trials_are_averaged_and_set_against_the_fastest_recorded_peer():
    timings = iter([{"ours": 2.0, "limit": 1.0}, {"ours": 8.0, "limit": 1.0}])
    trials = [Trial([], [], check=lambda: None)] * 2
    case = Case("sampling", "top_k=10", 1, 8000, lambda calls: next(timings), trials, ["top_k=10"])
    result = measure(case, "cuda", H200)
    assert (result.us, result.gb_per_s) == pytest.approx((4, 2))
    assert (result.peer, result.peer_us, result.peer_is_recorded) == (
        "FlashInfer 0.7.8 cake",
        8.1,
        True,
    )


def test_recorded_times_serve_only_their_own_card():
    assert recorded.peer_times("cache", ["linearize", "lookup"], 100, H200) == {
        "FBGEMM 1.6.0": 16.3 + 97.2
    }
    assert (
        recorded.peer_times("cache", ["lookup", "pooled from cache"], 100, "NVIDIA H100 80GB HBM3")
        == {}
    )
    assert recorded.peer_times("cache", ["lookup"], 100, "NVIDIA H100 PCIe") == {}


def test_a_summary_sets_each_case_against_its_own_baseline():
    def result(us, **peers):
        return {"us": us, "peers": peers}

    summary = sampling_report.summary(
        {
            ("top_p=0.9", 1): result(2, usual=32, tuned=4),
            ("top_p=0.9", 16): result(10, usual=80),
            ("top_p=0.9, sorted", 16): result(30),
            ("top_p=0.9, real", 1): result(3),
            ("top_p=0.9, random like real", 1): result(6),
        }
    )
    assert "| Speed-up: - top-p | 4.00 | 2.00 | 8.00 |" in summary
    assert "over the usual code | 11.31 | 8.00 | 16.00 |" in summary
    assert "sorted over random rows | 3.00 |" in summary
    assert "real over random rows | 0.50 |" in summary
    assert "constant" not in summary


def test_a_linear_report_keeps_types_shapes_and_batches_apart():
    def result(us, peer_us):
        return {"us": us, "peer_us": peer_us, "gb_per_s": 100 / us, "limit_us": 1}

    results = {
        ("q4_k", 1): result(2, 4),
        ("q6_k", 1): result(1, 8),
        ("q4_k", 16): result(10, 30),
        ("q4_k, 4096x4096", 1): result(1, 50),
        ("q4_0", 1): result(4, None),
    }
    assert linear_report.summary(results).splitlines()[2:] == [
        "| Speed-up: eight types, batch 1 | 4.00 | 2.00 | 8.00 |",
        "| Speed-up: eight types, batch 16 | 3.00 | 3.00 | 3.00 |",
        "| GB/s of the other quantized types over Q4_K's (IQ3_XXS: IQ3_S's), batch 1 "
        "| 0.50 | 0.50 | 0.50 |",
    ]
    assert linear_report.VIEWS["types"](results).splitlines()[2:] == [
        "| q4_k | 1.0 | 50 | 2.0 (2.00x) | 10.0 (3.00x) |",
        "| q6_k | 1.0 | 100 | 1.0 (8.00x) |  |",
        "| q4_0 | 1.0 | 25 | 4.0 |  |",
    ]
    assert linear_report.VIEWS["shapes"](results).splitlines()[2:] == [
        "| q4_k, 4096x4096 | 1.0 | 100 | 1.0 (50.00x) |"
    ]


def test_a_run_gives_a_table_and_json(device, tmp_path):
    options = (
        "--device",
        device.name,
        "--cases",
        "from_logits",
        "q4_k",
        "--batches",
        1,
        "--rows",
        "random",
        "--shapes",
        "16384x5120",
        "--activations",
        "float32",
        "--seconds",
        0,
    )
    printed = run_python("-m", "bench", *options, "--json", tmp_path / "results.json")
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
    assert f"| serve small | {limit} | {median}; " in cache_report.table(results)


def test_results_for_a_missing_folder_are_refused_before_the_run(tmp_path, capsys):
    parser = argparse.ArgumentParser()
    add_json_option(parser)
    with pytest.raises(SystemExit):
        parser.parse_args(["--json", str(tmp_path / "missing" / "results.json")])
    assert f"--json: there is no folder {tmp_path / 'missing'}" in capsys.readouterr().err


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
