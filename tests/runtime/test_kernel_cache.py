from concurrent.futures import ThreadPoolExecutor

import pytest

from numbakern.runtime import kernel_cache
from tests.runtime.subprocesses import run_code

FIRST_CALL = """
    import sys
    import numpy as np, numbakern as nk
    from numba.core import event
    with event.install_recorder("numba:compile") as compiles:
        w = nk.QuantizedMatrix(np.float32([[2, 3]]).view(np.uint8), "f32").to("{device}")
        values = nk.dequantize(w).tolist()
    print(values, bool(compiles.buffer) or "numba.cuda" in sys.modules)
"""


def test_a_second_process_compiles_nothing(device, tmp_path):
    code = FIRST_CALL.format(device=device.name)
    assert run_code(code, NUMBAKERN_CACHE_DIR=tmp_path) == "[[2.0, 3.0]] True"
    assert run_code(code, NUMBAKERN_CACHE_DIR=tmp_path) == "[[2.0, 3.0]] False"


@pytest.fixture
def build_count(tmp_path, monkeypatch):
    """Asks the cache for one kernel, as a new process would, and gives the builds so far."""
    monkeypatch.setenv("NUMBAKERN_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "family").mkdir()
    builds = []

    def build():
        builds.append(None)
        return b"code"

    def ask(target="a target"):
        kernel_cache._digest_of_sources.cache_clear()
        assert (
            kernel_cache.load_or_build("k", tmp_path / "family" / "kernel.py", target, build)
            == b"code"
        )
        return len(builds)

    return ask


def test_another_target_or_an_edited_neighbour_builds_again(build_count, tmp_path):
    assert [build_count(), build_count(), build_count("another")] == [1, 1, 2]
    (tmp_path / "family" / "helper.py").write_text("changed = True")
    assert [build_count(), build_count()] == [3, 3]


def test_a_damaged_entry_is_replaced(build_count, tmp_path):
    build_count()
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert [build_count(), build_count()] == [2, 2]


def test_an_unusable_folder_only_costs_time(build_count, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert [build_count(), build_count()] == [1, 2]


def test_two_processes_fill_one_cache_at_once(tmp_path):
    def first_call(_):
        return run_code(FIRST_CALL.format(device="cpu"), NUMBAKERN_CACHE_DIR=tmp_path)

    with ThreadPoolExecutor(2) as pool:
        assert all(printed.startswith("[[2.0, 3.0]]") for printed in pool.map(first_call, "ab"))
    assert first_call("c") == "[[2.0, 3.0]] False"
    assert all(entry.is_file() for entry in tmp_path.iterdir())
