import re

from tests.runtime.subprocesses import ROOT, run_python
from tests.test_docs import blocks_of, run


def test_the_example_checks_and_times_a_layer(device):
    printed = run_python("examples/moe.py", "--device", device.name, "--experts", 8)
    assert printed.startswith("A call uses 8 of 8 experts, which have 21.2 MB.")
    assert 0 < float(re.search(r"error: +([\d.]+)", printed)[1]) < 0.02
    assert re.search(r"layer: +\d+ us, [\d.]+ GB/s\nmemory limit: \d+ us, [\d.]+ GB/s$", printed)


def test_the_page_runs():
    assert run(blocks_of(ROOT / "docs" / "experts.md"))["y"].shape == (5, 256)
