"""The tables and the plot of a run of the experts benchmark."""

from __future__ import annotations

import functools
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any

from bench.reports.tables import (
    Results,
    Views,
    batches_of,
    markdown,
    microseconds,
    peer_time,
    ratio_table,
    speed_up,
)


def _libraries(results: Results) -> list[str]:
    names = (name for result in results.values() for name in result["peers"])
    return list(dict.fromkeys(name.split()[0].rstrip(",") for name in names))


def summary(results: Results) -> str:
    groups = []
    for batch in batches_of(results):
        some = [result for (_, tokens), result in results.items() if tokens == batch]
        for library in _libraries(results):
            ratios = [ratio for result in some if (ratio := speed_up(result, library))]
            groups.append((f"Speed-up over {library}, batch {batch}", ratios))
        over_reads = [result["us"] / result["limit_us"] for result in some]
        groups.append((f"Time over a bare read's, batch {batch}", over_reads))
    return ratio_table(groups)


def times(results: Results) -> str:
    rows = []
    for (case, batch), result in results.items():
        ratio = speed_up(result)
        peer = [microseconds(result["peer_us"]), f"{ratio:.2f}"] if ratio else ["", ""]
        rows.append(
            [case, str(batch), *map(microseconds, (result["us"], result["limit_us"])), *peer]
        )
    return markdown(["Case", "Batch", "numbakern", "Bare read", "Peer", "Speed-up"], rows)


def by_peer(results: Results) -> str:
    """With each peer's time, and our speed-up over it in brackets."""
    peers, rows = list(dict.fromkeys(p for r in results.values() for p in r["peers"])), []
    for (case, batch), result in results.items():
        us, limit, own = result["us"], result["limit_us"], result["peers"]
        cells = [f"{microseconds(own[p])} ({own[p] / us:.2f}x)" if p in own else "" for p in peers]
        rows.append([case, str(batch), microseconds(us), f"{us / limit:.2f}", *cells])
    return markdown(["Case", "Batch", "numbakern", "Over a bare read", *peers], rows)


def plot(results: Results, hardware: str, file: Path) -> None:
    from matplotlib.figure import Figure

    batches, cases = batches_of(results), list(dict.fromkeys(case for case, _ in results))
    figure = Figure(figsize=(2.5 + 2.7 * len(batches), 3.8), layout="constrained")
    figure.suptitle(f"A layer of experts on {hardware}: lower is better")
    grid = figure.subplots(1, len(batches), sharey=True, squeeze=False)[0]
    bars: list[tuple[Callable[[Any], Any], str, str]] = [
        (functools.partial(peer_time, library=library), library, f"C{1 + number}")
        for number, library in enumerate(_libraries(results))
    ]
    bars += [(itemgetter("us"), "numbakern", "C0"), (itemgetter("limit_us"), "a bare read", "C7")]
    height = 0.8 / len(bars)
    for axes, batch in zip(grid, batches, strict=True):
        for number, (time_in, label, colour) in enumerate(bars):
            found = [results.get((case, batch)) for case in cases]
            widths = [((result and time_in(result)) or 0) / 1e3 for result in found]
            places = [at + height * (number + 0.5) - 0.4 for at in range(len(cases))]
            axes.barh(places, widths, height, label=label, color=colour)
        axes.set(title=f"batch {batch}", xlabel="milliseconds")
        axes.grid(axis="x", alpha=0.3)
    grid[0].set_yticks(range(len(cases)), cases)
    grid[0].invert_yaxis()
    figure.legend(
        *grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    figure.savefig(file, dpi=90)


VIEWS: Views = {"summary": summary, "times": times, "by-peer": by_peer}
