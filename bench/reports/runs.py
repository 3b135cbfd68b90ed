"""A run's JSON."""

from __future__ import annotations

import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

from bench.reports.tables import Results

_LIBRARIES = ("numbakern", "numba", "numpy", "numba_cuda", "cupy", "torch")


def as_json(described: dict[str, Any], results: list[Any]) -> str:
    """A line for each result, so that a kept run is short and its changes are readable."""
    used = [name for name in _LIBRARIES if name in sys.modules]
    head = {
        "versions": {name: sys.modules[name].__version__ for name in used},
        "hardware": described,
    }
    lines = ",\n".join(json.dumps(dataclasses.asdict(result)) for result in results)
    return f'{json.dumps(head).removesuffix("}")}, "results": [\n{lines}\n]}}\n'


def results_by_device(run: dict[str, Any], family: str) -> dict[str, Results]:
    by_device: dict[str, Results] = {}
    for result in run["results"]:
        if result["family"] == family:
            by_device.setdefault(result["device"], {})[result["case"], result["batch"]] = result
    return by_device


class KeptRun:
    """A file of one family on one device."""

    def __init__(self, file: Path) -> None:
        run = json.loads(file.read_text(encoding="utf-8"))
        parts = {(result["family"], result["device"]) for result in run["results"]}
        if len(parts) != 1:
            raise ValueError(f"{file} holds {sorted(parts)}; expected one family and device")
        ((self.family, self.device),) = parts
        self.file, self.image = file, file.with_suffix(".png")
        self.hardware: dict[str, str] = run["hardware"][self.device]
        self.results = results_by_device(run, self.family)[self.device]
        versions = ", ".join(" ".join(pair) for pair in run["versions"].items())
        self.setup = f"{self.hardware['name']} ({self.hardware['code_path']}), with {versions}."

    @classmethod
    def find(cls, folder: Path, name: str) -> KeptRun | None:
        file = folder / f"{name}.json"
        return cls(file) if file.exists() else None
