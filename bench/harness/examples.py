"""Importing the examples, which are scripts that import their neighbours, and no package."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from types import ModuleType

_FOLDER = str(Path(__file__).resolve().parents[2] / "examples")


def import_example(name: str) -> ModuleType:
    if _FOLDER not in sys.path:
        sys.path.insert(0, _FOLDER)
    return importlib.import_module(name)
