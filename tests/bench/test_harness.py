import argparse
import ast
import csv
import shutil
from pathlib import Path

import pytest

import bench
from bench.harness.case import Case, Trial, WrongResultError, measure, require
from bench.harness.options import add_json_option
from bench.peers import recorded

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
    assert recorded.peer_times("cache", ["lookup", "never recorded"], 100, H200) == {}
    assert recorded.peer_times("cache", ["lookup"], 100, "NVIDIA H100 PCIe") == {}


def test_results_for_a_missing_folder_are_refused_before_the_run(tmp_path, capsys):
    parser = argparse.ArgumentParser()
    add_json_option(parser)
    with pytest.raises(SystemExit):
        parser.parse_args(["--json", str(tmp_path / "missing" / "results.json")])
    assert f"--json: there is no folder {tmp_path / 'missing'}" in capsys.readouterr().err


def test_a_peer_that_ran_replaces_its_own_record_and_no_other():
    timings = {"ours": 2.0, "limit": 1.0, "FlashInfer 0.9": 30.0}
    trials = [Trial([], [], check=lambda: None)]
    case = Case("sampling", "top_k=10", 1, 8000, lambda calls: timings, trials, ["top_k=10"])
    result = measure(case, "cuda", H200)
    assert result.peers == pytest.approx({"FlashInfer 0.9": 30, "FlashInfer 0.7.8 cake": 8.1})
    assert result.peer_is_recorded and result.recorded_peers == ["FlashInfer 0.7.8 cake"]


def test_recording_changes_one_card_and_one_peer(tmp_path):
    file = Path(shutil.copy(recorded.FILE, tmp_path))
    before = file.read_text().splitlines()
    recorded.record(file, "cache", "lookup", 100, H200, {"FBGEMM 1.6.0": 50.04})
    recorded.record(file, "sampling", "top_k=10", 1, H200, {"FlashInfer 0.9": 7})
    after = file.read_text().splitlines()
    assert len(after) == len(before) + 1
    assert [line for line in after if line not in before] == [
        "sampling,FlashInfer 0.7.8,top_k=10,1,,21.7",
        "cache,FBGEMM 1.6.0,lookup,100,50.0,96.4",
        "sampling,FlashInfer 0.9,top_k=10,1,7.0,",
    ]


def test_every_recorded_row_has_a_case_that_can_make_it_again():
    from bench.cache.ops import CASES
    from bench.linear.cases import SHAPE_SETS
    from bench.linear.reference import QTYPES
    from bench.sampling.jobs import JOBS

    names = {"sampling": JOBS, "linear": QTYPES, "cache": CASES}
    rows = list(csv.DictReader(recorded.FILE.read_text().splitlines()))
    # Marlin cannot be installed, so its rows are only read.
    marlin = {row["case"] for row in rows if row["peer"] == "Marlin"}
    assert marlin == {f"q4_0 {shape} 16-bit" for shape in SHAPE_SETS["batches"]}
    rows = [row for row in rows if row["peer"] != "Marlin"]
    assert rows and [row for row in rows if row["case"] not in names[row["family"]]] == []


def test_the_benchmarks_import_no_tests_and_no_internals_of_a_family():
    imported = set()
    for file in Path(bench.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                imported.add(node.module)
            elif isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
    barred = "tests", "numbakern.sampling.", "numbakern.linear.", "numbakern.cache."
    assert "numbakern" in imported and not [name for name in imported if name.startswith(barred)]
