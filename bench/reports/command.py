"""The command line of the families' reports."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from pathlib import Path

from bench.reports.runs import results_by_device
from bench.reports.tables import Results, Views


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
