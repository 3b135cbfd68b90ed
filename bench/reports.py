"""The command line that the families' reports share."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

#: A result, by its case and batch.
Results = dict[tuple[str, int], dict[str, Any]]


def main(
    family: str, describe: Callable[[Results], str], plot: Callable[[Results, str, Path], None]
) -> None:
    parser = argparse.ArgumentParser(
        prog=f"python -m bench.{family}_report",
        description=f"Sum up the {family} results of `python -m bench --json`, and plot them.",
    )
    parser.add_argument("json", type=argparse.FileType(encoding="utf-8"), help="the results")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the last device's here")
    options = parser.parse_args()
    report, by_device = json.load(options.json), {}
    for result in report["results"]:
        if result["family"] == family:
            by_device.setdefault(result["device"], {})[result["case"], result["batch"]] = result
    if not by_device:
        parser.error(f"{options.json.name} has no {family} results")
    for device, results in by_device.items():
        name = report["hardware"][device]["name"]
        print(f"{name}\n\n{describe(results)}\n")
    if options.plot:
        plot(results, name, options.plot)
