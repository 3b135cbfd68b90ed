"""The peers' GPU times in peer-times.csv. docs/benchmarks.md gives their method."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from pathlib import Path

FILE = Path(__file__).parents[1] / "peer-times.csv"
#: The name that the driver gives each recorded card, and its column.
COLUMNS = {"NVIDIA H200": "h200_us", "NVIDIA H100 80GB HBM3": "h100_us"}
_KEY = "family", "peer", "case", "batch"


def _rows(file: Path) -> list[dict[str, str]]:
    with file.open(newline="") as lines:
        return list(csv.DictReader(lines))


def without_version(peer: str) -> str:
    return re.sub(r" \d\S*", "", peer)


def peer_times(family: str, steps: Sequence[str], batch: int, hardware: str) -> dict[str, float]:
    """Each peer's total for `steps`, if it was recorded for all of them on this very card."""
    if hardware not in COLUMNS or not steps:
        return {}
    times: dict[str, list[float]] = {}
    for row in _rows(FILE):
        is_wanted = row["family"] == family and row["case"] in steps and int(row["batch"]) == batch
        if is_wanted and row[COLUMNS[hardware]]:
            times.setdefault(row["peer"], []).append(float(row[COLUMNS[hardware]]))
    return {peer: sum(found) for peer, found in times.items() if len(found) == len(steps)}


def record(
    file: Path, family: str, case: str, batch: int, hardware: str, times: dict[str, float]
) -> None:
    """Put each peer's time in this card's column, in place of any for another of its versions."""
    rows, column = _rows(file) if file.exists() else [], COLUMNS[hardware]
    for peer, us in times.items():
        same_work = [
            row
            for row in rows
            if (row["family"], row["case"], int(row["batch"])) == (family, case, batch)
            and without_version(row["peer"]) == without_version(peer)
        ]
        for row in same_work:
            row[column] = ""
        own = next((row for row in same_work if row["peer"] == peer), None)
        if own is None:
            rows.append(own := dict(zip(_KEY, (family, peer, case, str(batch)), strict=True)))
        own[column] = f"{us:.1f}"
    with file.open("w", newline="") as lines:
        writer = csv.DictWriter(lines, [*_KEY, *COLUMNS.values()], lineterminator="\n")
        writer.writeheader()
        writer.writerows(row for row in rows if any(map(row.get, COLUMNS.values())))
