import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.sanitized import TOOL

ROOT = Path(__file__).parents[2]


def run_python(*arguments, **environment):
    """What a fresh interpreter prints. It must succeed."""
    if TOOL:
        pytest.skip(f"under {TOOL}, a child process would not be checked")
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def run_code(code, **environment):
    return run_python("-c", textwrap.dedent(code), **environment)
