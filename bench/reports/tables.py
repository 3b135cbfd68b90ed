"""The Markdown tables that the families' reports share."""

from __future__ import annotations

import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

#: A result, by its case and batch.
Results = dict[tuple[str, int], dict[str, Any]]
#: A family's tables, by name. One is empty if the run has none of its cases.
Views = dict[str, Callable[[Results], str]]


def markdown(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Empty if there are no rows."""
    head, *body = (f"| {' | '.join(cells)} |" for cells in (titles, *rows))
    return "\n".join([head, "|---" * len(titles) + "|", *body]) if body else ""


def batches_of(results: Results) -> list[int]:
    return sorted({batch for _, batch in results})


def peer_time(result: dict[str, Any], library: str) -> float | None:
    """Of the fastest peer whose name has `library` in it."""
    return min((us for name, us in result["peers"].items() if library in name), default=None)


def speed_up(result: dict[str, Any] | None, library: str = "") -> float | None:
    """Over the fastest peer, or the fastest of a `library`."""
    if not result:
        return None
    peer_us = peer_time(result, library) if library else result["peer_us"]
    return peer_us / result["us"] if peer_us else None


def microseconds(us: float) -> str:
    return f"{us:.1f}" if us < 99.95 else f"{us:,.0f}"


def time_cell(result: dict[str, Any] | None) -> str:
    """The time, with any speed-up in brackets."""
    ratio = speed_up(result)
    return microseconds(result["us"]) + (f" ({ratio:.2f}x)" if ratio else "") if result else ""


def ratio_table(groups: Iterable[tuple[str, Sequence[float]]]) -> str:
    """A row for each group that has ratios."""
    return markdown(
        ["Ratio", "Geometric mean", "Lowest", "Highest"],
        (
            [title, *(f"{of(ratios):.2f}" for of in (statistics.geometric_mean, min, max))]
            for title, ratios in groups
            if ratios
        ),
    )


def time_table(results: Results, cases: str, rates_at: int) -> str:
    """A row for each case that matches: its limit and GB/s at batch `rates_at`, then its times."""
    results = {key: result for key, result in results.items() if re.fullmatch(cases, key[0])}
    batches, rows = batches_of(results), []
    for case in dict.fromkeys(case for case, _ in results):
        rated = results.get((case, rates_at))
        rates = (
            [microseconds(rated["limit_us"]), f"{rated['gb_per_s']:,.0f}"] if rated else [""] * 2
        )
        rows.append([case, *rates, *(time_cell(results.get((case, batch))) for batch in batches)])
    titles = [f"Limit at {rates_at}", f"GB/s at {rates_at}", *(f"Batch {n}" for n in batches)]
    return markdown(["Case", *titles], rows)
