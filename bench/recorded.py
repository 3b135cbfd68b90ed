"""The peers' GPU times, as recorded in peer-times.csv. docs/benchmarks.md gives their method."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from pathlib import Path

#: The name that the driver gives each recorded card, and its column.
_COLUMNS = {"NVIDIA H200": "h200_us", "NVIDIA H100 80GB HBM3": "h100_us"}


def peer_times(family: str, steps: Sequence[str], batch: int, hardware: str) -> dict[str, float]:
    """Each peer's total for `steps`, if it was recorded for all of them on this very card."""
    if hardware not in _COLUMNS or not steps:
        return {}
    times: dict[str, list[float]] = {}
    with Path(__file__).with_name("peer-times.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            is_wanted = (
                row["family"] == family and row["case"] in steps and int(row["batch"]) == batch
            )
            if is_wanted and row[_COLUMNS[hardware]]:
                times.setdefault(row["peer"], []).append(float(row[_COLUMNS[hardware]]))
    return {peer: sum(found) for peer, found in times.items() if len(found) == len(steps)}
