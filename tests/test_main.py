import numbakern as nk
from numbakern.__main__ import main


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
