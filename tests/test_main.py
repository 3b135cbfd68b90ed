import pytest

import numbakern as nk
from numbakern.__main__ import main
from numbakern.runtime.host.cuda.copying import copy_elements
from tests.runtime.jit.test_disk_cache import FIRST_CALL
from tests.runtime.subprocesses import run_code, run_python


def test_the_built_in_run_checks_all_three_families(device, capsys):
    assert main(["--device", device.name]) == 0
    lines = capsys.readouterr().out.splitlines()
    checked = [
        line.split(":")[0].strip() for line in lines if " correct " in line and "GB/s" in line
    ]
    assert set(checked) == {"sample", "quantized_linear", "EmbeddingCache.lookup"}
    assert any(
        line.startswith(f"{device.name}: ") and ("njit" in line or "sm_" in line) for line in lines
    )


def test_the_built_in_run_notices_wrong_results(monkeypatch, capsys):
    sample, linear, lookup = nk.sample, nk.quantized_linear, nk.EmbeddingCache.lookup
    monkeypatch.setattr(nk, "sample", lambda *args, **given: sample(*args, **given | {"top_p": 1}))
    monkeypatch.setattr(nk, "quantized_linear", lambda *args: 1.05 * linear(*args))
    monkeypatch.setattr(nk.EmbeddingCache, "lookup", lambda *args: lookup(*args, mode="mean"))
    assert main(["--device", "cpu"]) == 1
    printed = capsys.readouterr().out
    assert printed.count("WRONG") == 4 and " correct " not in printed


def test_precompiled_kernels_serve_a_new_process(device, tmp_path):
    words = "--precompile", "tiles", "--device", device.name
    printed = run_python("-m", "numbakern", *words, NUMBAKERN_CACHE_DIR=tmp_path)
    assert printed.endswith(f" kernels are in {tmp_path}")
    code = FIRST_CALL.format(device=device.name)
    assert run_code(code, NUMBAKERN_CACHE_DIR=tmp_path) == "[[2.0, 3.0]] False"


@pytest.mark.compiles_cuda
def test_precompiling_for_gpus_that_are_not_here(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NUMBAKERN_CACHE_DIR", str(tmp_path))
    assert (
        main(["--precompile", "copy_elements", "--device", "cuda", "--capability", "8.0", "9.0"])
        == 0
    )
    assert "2/2" in capsys.readouterr().err
    monkeypatch.setattr(copy_elements, "ptx", lambda capability: pytest.fail("it compiled again"))
    assert copy_elements.code((8, 0), (8, 0))[1] != copy_elements.code((9, 0), (9, 0))[1]


@pytest.mark.parametrize(
    ("word", "message"), [("q9", "contains 'q9'"), ("q4", "cannot be written")]
)
def test_precompiling_says_when_it_would_store_nothing(
    tmp_path, monkeypatch, capsys, word, message
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBAKERN_CACHE_DIR", str(tmp_path / "file"))
    assert main(["--precompile", word, "--device", "cpu"]) == 1
    assert message in capsys.readouterr().err
