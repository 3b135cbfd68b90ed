"""Rewrite the manual's tables and plots from the runs that are kept in docs/results.

A block runs from ``<!-- VIEW RUN -->`` to ``<!-- end -->``. RUN names a file of ``--json``, which
holds one family on one device. VIEW is ``setup``, ``plot``, or one of that family's `VIEWS`. A
block stays empty until its run is there. ``<!-- headlines -->`` opens the README's table.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
from pathlib import Path

from bench import (
    cache_report,
    contention,
    generate,
    linear_report,
    sampling_agreement,
    sampling_report,
    startup,
)
from bench.calls import tables as call_tables
from bench.experts import tables as expert_tables
from bench.linear import quantizing
from bench.models import tables as model_tables
from bench.reports import headlines
from bench.reports.runs import KeptRun

_ROOT = Path(__file__).parents[1]
RESULTS = _ROOT / "docs" / "results"
PAGES = [_ROOT / "README.md", _ROOT / "docs/benchmarks.md", *_ROOT.glob("docs/benchmarks/*.md")]
_REPORTS = {
    "sampling": sampling_report,
    "agreement": sampling_agreement,
    "linear": linear_report,
    "experts": expert_tables,
    "quantizing": quantizing,
    "cache": cache_report,
    "calls": call_tables,
    "contention": contention,
    "generate": generate,
    "models": model_tables,
    "startup": startup,
}
_MARK = re.compile(r"^<!-- (.*) -->$", re.MULTILINE)


def _text(run: KeptRun, view: str, page: Path) -> str:
    report = _REPORTS[run.family]
    views = {"setup": lambda _: run.setup, **report.VIEWS}
    if hasattr(report, "plot"):
        image = Path(os.path.relpath(run.image, page.parent)).as_posix()
        views["plot"] = lambda _: f"![Plot of the {run.family} times]({image})"
    if view not in views:
        raise ValueError(f"{run.family} has no view {view!r}; choose from {', '.join(views)}")
    if not (text := views[view](run.results)):
        raise ValueError(f"{run.file} has no cases for the view {view!r}")
    return text


def regenerate(page: Path, results: Path = RESULTS) -> tuple[str, list[KeptRun], set[str]]:
    """The page with its blocks filled in, the runs that it plots, and those that are missing."""
    text, *parts = _MARK.split(page.read_text(encoding="utf-8"))
    plotted, missing = [], set()
    while parts:
        mark, _, *parts = parts
        if (mark != "headlines" and len(mark.split()) != 2) or parts[:1] != ["end"]:
            raise ValueError(f"{page} has {mark!r}; expected a view and a run, and then 'end'")
        (view, _, name), (_, prose, *parts) = mark.partition(" "), parts
        if view == "headlines":
            block = headlines.table(results) + "\n"
        elif run := KeptRun.find(results, name):
            block = _text(run, view, page) + "\n"
            plotted += [run] * (view == "plot")
        else:
            block = ""
            missing.add(name)
        text += f"<!-- {mark} -->\n{block}<!-- end -->{prose}"
    return text, plotted, missing


def main() -> None:
    argparse.ArgumentParser(prog="python -m bench.page", description=__doc__).parse_args()
    try:
        pages = {page: regenerate(page) for page in PAGES}
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    for page, (text, plotted, missing) in pages.items():
        for run in plotted:
            _REPORTS[run.family].plot(run.results, run.hardware["name"], run.image)
        for name in sorted(missing):
            print(f"There is no {name}.json, so its blocks in {page.name} are empty.")
        page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
