"""The sanitizer's runner, with a stand-in for the tool, which needs a GPU."""

import os
import sys

import pytest

from tests.runtime.subprocesses import run_python

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")

TOOL = """#!/bin/sh
while [ "$1" != "{python}" ]; do shift; done
"$@" || exit
exit {status}
"""
TESTS = """
import pathlib, pytest

@pytest.mark.gpu
@pytest.mark.parametrize("number", range(10))
def test_leaves_a_mark(number):
    pathlib.Path(__file__).with_name(f"{{number}}.ran").touch(exist_ok=False)
    assert number != {failing}
"""


def sanitize(folder, status=0, failing=None):
    tool, tests = folder / "compute-sanitizer", folder / "test_marks.py"
    tool.write_text(TOOL.format(python=sys.executable, status=status))
    tool.chmod(0o755)
    tests.write_text(TESTS.format(failing=failing))
    options = "--jobs=2", f"--logs={folder}", "-c", "setup.cfg", "-p", "tests.conftest"
    path = f"{folder}{os.pathsep}{os.environ['PATH']}"
    return run_python("-m", "tests.sanitize", "racecheck", *options, tests, PATH=path)


def test_each_test_runs_in_one_job(tmp_path):
    assert sanitize(tmp_path) == "racecheck found no fault; 10 tests passed or were skipped"
    assert len(list(tmp_path.glob("*.ran"))) == 10


@pytest.mark.parametrize("fault", [{"status": 1}, {"failing": 7}], ids=["report", "test"])
def test_a_report_or_a_failed_test_fails_the_run(tmp_path, fault):
    with pytest.raises(AssertionError, match="a test failed or racecheck found a fault"):
        sanitize(tmp_path, **fault)
    assert len(list(tmp_path.glob("*.ran"))) == 10
