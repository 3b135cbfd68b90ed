"""The tables and the plot of a run of the experts benchmark."""

from __future__ import annotations

from pathlib import Path

from bench.reports.tables import (
    Results,
    Views,
    batches_of,
    markdown,
    microseconds,
    ratio_table,
    speed_up,
)


def summary(results: Results) -> str:
    groups = []
    for batch in batches_of(results):
        some = [result for (_, tokens), result in results.items() if tokens == batch]
        groups.append((f"Speed-up, batch {batch}", list(filter(None, map(speed_up, some)))))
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
    peer = next((result["peer"].split()[0] for result in results.values() if result["peer"]), "")
    bars = (
        ("peer_us", peer.rstrip(","), "C1"),
        ("us", "numbakern", "C0"),
        ("limit_us", "a bare read", "C7"),
    )
    for axes, batch in zip(grid, batches, strict=True):
        for number, (key, label, colour) in enumerate(bars):
            widths = [(results.get((case, batch), {}).get(key) or 0) / 1e3 for case in cases]
            places = [at + 0.27 * (number - 1) for at in range(len(cases))]
            axes.barh(places, widths, 0.27, label=label, color=colour)
        axes.set(title=f"batch {batch}", xlabel="milliseconds")
        axes.grid(axis="x", alpha=0.3)
    grid[0].set_yticks(range(len(cases)), cases)
    grid[0].invert_yaxis()
    figure.legend(
        *grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(file, dpi=90)


VIEWS: Views = {"summary": summary, "times": times, "by-peer": by_peer}
