import json
import multiprocessing

from bench import contention


def test_every_load_is_timed_and_no_process_is_left(tmp_path, capsys):
    contention.main(["--turns", "1", "--json", str(tmp_path / "run.json")])
    results = json.loads((tmp_path / "run.json").read_text())["results"]
    assert len(results) == 4
    assert all(result["us"] > 0 < result["one_thread_us"] for result in results)
    assert "A Python loop for each core" in capsys.readouterr().out
    assert multiprocessing.active_children() == []
