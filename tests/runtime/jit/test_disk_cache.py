import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest

import numbakern as nk
from numbakern.runtime.jit import disk_cache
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


def test_variants_that_different_processes_compiled_keep_their_own_helpers(tmp_path):
    """Numba numbers functions afresh in each process, so the helpers get the same names."""

    def first_chances(*dtypes):
        code = f"""
            import ml_dtypes, numpy as np, numbakern as nk
            for dtype in {dtypes}:
                print(round(float(nk.sampling.softmax(np.array([[1, 2]], dtype))[0, 0]), 2))
        """
        return run_code(code, NUMBAKERN_CACHE_DIR=tmp_path).split()

    assert first_chances("float16") == first_chances("bfloat16") == ["0.27"]
    assert first_chances("float16", "bfloat16") == ["0.27", "0.27"]


@pytest.fixture
def build_count(tmp_path, monkeypatch):
    """Asks the cache for one kernel, as a new process would, and gives the builds so far."""
    monkeypatch.setenv("NUMBAKERN_CACHE_DIR", str(tmp_path / "cache"))
    builds = []

    def build():
        builds.append(None)
        return b"code"

    def ask(target="a target"):
        assert disk_cache.load_or_build("k", target, build) == b"code"
        return len(builds)

    return ask


def test_another_target_builds_again(build_count):
    assert [build_count(), build_count(), build_count("another")] == [1, 1, 2]


@pytest.mark.parametrize(("name", "value"), [("OPT", 0), ("LOOP_VECTORIZE", 0), ("BOUNDSCHECK", 1)])
def test_a_setting_of_numba_has_its_own_entries(build_count, monkeypatch, name, value):
    build_count()
    with monkeypatch.context() as patch:
        patch.setattr(numba.config, name, value)
        assert [build_count(), build_count()] == [2, 2]
    monkeypatch.setenv("NUMBA_CUDA_DEBUGINFO", "1")
    assert build_count() == 3


def test_the_thread_count_needs_no_entries_of_its_own(build_count, monkeypatch):
    build_count()
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 99)
    assert build_count() == 1


def test_code_is_stored_only_for_the_sources_that_were_imported(tmp_path):
    shutil.copytree(Path(nk.__file__).parent, tmp_path / "numbakern")

    def builds(edited_after_import=""):
        return run_code(
            f"""
            import pathlib, sys
            sys.path.insert(0, {str(tmp_path)!r})
            from numbakern.runtime.jit import disk_cache
            if {edited_after_import!r}:
                with pathlib.Path({str(tmp_path)!r}, {edited_after_import!r}).open("a") as file:
                    file.write("# upgraded")
            builds = []
            disk_cache.load_or_build("k", "", lambda: builds.append(1) or b"code")
            print(len(builds))
            """,
            NUMBAKERN_CACHE_DIR=tmp_path / "cache",
        )

    assert builds("numbakern/runtime/lang/cpu/simd.py") == "1"
    assert not (tmp_path / "cache").exists()
    assert [builds(), builds()] == ["1", "0"]
    assert [builds("numbakern/sampling/api.py"), builds(), builds()] == ["1", "1", "0"]


def test_old_versions_are_pruned_and_other_files_are_not(build_count, tmp_path):
    cache = tmp_path / "cache"
    old = [cache / f"k-{age:012x}{0:012x}" for age in range(6)]
    for age, path in enumerate(old):
        disk_cache._write(path, b"old code")
        os.utime(path, (1000 - age, 1000 - age))
    others = [cache / "notes.txt", cache / f"photo-{'f' * 24}"]
    for path in others:
        path.write_text("not ours")
        os.utime(path, (1, 1))
    build_count()
    assert [path.exists() for path in old + others] == [True] * 3 + [False] * 3 + [True] * 2
    assert build_count() == 1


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
