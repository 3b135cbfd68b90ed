"""What tests do differently under `tests.sanitize`, which names its tool in the environment."""

import os

import pytest

TOOL = os.environ.get("NUMBAKERN_SANITIZER")


def unless_sanitized(reason):
    return pytest.mark.skipif(bool(TOOL), reason=f"under {TOOL}, {reason}")


def repeats(usual, for_racecheck=600):
    """racecheck is slow, and sees nothing new in more blocks or launches of the same kind.

    The default is enough rows for a GPU to share them out as it does thousands.
    """
    return for_racecheck if TOOL == "racecheck" else usual
