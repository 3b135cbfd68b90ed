"""Rewrite the benchmarks page's tables and plots from the runs that are kept beside it.

A block runs from ``<!-- VIEW RUN -->`` to ``<!-- end -->``. RUN names a file of ``python -m bench
--json`` in the folder ``results``, which holds one family on one device. VIEW is ``setup``,
``plot``, or one of the `VIEWS` of that family's report.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from pathlib import Path

from bench import cache_report, linear_report, quantizing, sampling_report, startup
from bench.reports import results_by_device

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
_REPORTS = {
    "sampling": sampling_report,
    "linear": linear_report,
    "quantizing": quantizing,
    "cache": cache_report,
    "startup": startup,
}
_MARK = re.compile(r"^<!-- (.*) -->$", re.MULTILINE)


class Run:
    def __init__(self, page: Path, name: str) -> None:
        self.file = page.parent / "results" / f"{name}.json"
        self._run = json.loads(self.file.read_text(encoding="utf-8"))
        parts = {(result["family"], result["device"]) for result in self._run["results"]}
        if len(parts) != 1:
            raise ValueError(f"{self.file} holds {sorted(parts)}; expected one family and device")
        ((self._family, device),) = parts
        self._report, self._hardware = _REPORTS[self._family], self._run["hardware"][device]
        self._results = results_by_device(self._run, self._family)[device]

    def _setup(self) -> str:
        versions = ", ".join(" ".join(pair) for pair in self._run["versions"].items())
        return f"{self._hardware['name']} ({self._hardware['code_path']}), with {versions}."

    def text(self, view: str) -> str:
        views = {"setup": lambda _: self._setup(), **self._report.VIEWS}
        if hasattr(self._report, "plot"):
            image = f"![Plot of the {self._family} times](results/{self.file.stem}.png)"
            views["plot"] = lambda _: image
        if view not in views:
            raise ValueError(f"{self._family} has no view {view!r}; choose from {', '.join(views)}")
        if not (text := views[view](self._results)):
            raise ValueError(f"{self.file} has no cases for the view {view!r}")
        return text

    def draw(self) -> None:
        self._report.plot(self._results, self._hardware["name"], self.file.with_suffix(".png"))


def regenerate(page: Path) -> tuple[str, list[Run]]:
    """The page's text with every block filled in, and the runs whose plots it shows."""
    text, *parts = _MARK.split(page.read_text(encoding="utf-8"))
    plotted = []
    while parts:
        mark, _, *parts = parts
        if len(mark.split()) != 2 or parts[:1] != ["end"]:
            raise ValueError(f"{page} has {mark!r}; expected a view and a run, and then 'end'")
        (view, name), (_, prose, *parts) = mark.split(), parts
        run = Run(page, name)
        text += f"<!-- {mark} -->\n{run.text(view)}\n<!-- end -->{prose}"
        plotted += [run] * (view == "plot")
    return text, plotted


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m bench.page", description=__doc__).parse_args()
    try:
        new_text, plotted_runs = regenerate(PAGE)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    for plotted_run in plotted_runs:
        plotted_run.draw()
    PAGE.write_text(new_text, encoding="utf-8")
