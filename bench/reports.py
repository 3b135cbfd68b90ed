"""What the families' reports share: a run's JSON, and the command line."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.tables import Results

#: A family's tables, by name. One is empty if the run has none of its cases.
Views = dict[str, Callable[[Results], str]]
_LIBRARIES = ("numbakern", "numba", "numpy", "numba_cuda", "cupy", "torch")


def add_json_option(parser: argparse.ArgumentParser) -> None:
    """A missing folder is refused at once, before a long run could be lost to it."""

    def file_in_a_folder(text: str) -> Path:
        file = Path(text)
        if not file.parent.is_dir():
            raise argparse.ArgumentTypeError(f"there is no folder {file.parent}")
        return file

    parser.add_argument(
        "--json", type=file_in_a_folder, metavar="FILE", help="also write the results here"
    )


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


def main(family: str, views: Views, plot: Callable[[Results, str, Path], None]) -> None:
    parser = argparse.ArgumentParser(
        prog=f"python -m bench.{family}_report",
        description=f"Sum up the {family} results of `python -m bench --json`, and plot them.",
    )
    parser.add_argument("json", type=argparse.FileType(encoding="utf-8"), help="the results")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the last device's here")
    options = parser.parse_args()
    run = json.load(options.json)
    if not (by_device := results_by_device(run, family)):
        parser.error(f"{options.json.name} has no {family} results")
    for device, results in by_device.items():
        name = run["hardware"][device]["name"]
        print(name, *filter(None, (view(results) for view in views.values())), "", sep="\n\n")
    if options.plot:
        plot(results, name, options.plot)
