"""Sum up the linear results of `python -m bench --json`, and plot them."""

from __future__ import annotations

from pathlib import Path

from bench.linear import by_tokens
from bench.linear.reference import QTYPES
from bench.linear.tables import VIEWS
from bench.reports.command import main
from bench.reports.tables import Results, batches_of


def plot(results: Results, hardware: str, file: Path) -> None:
    from matplotlib.figure import Figure

    if not any(case in QTYPES for case, _ in results):
        by_tokens.plot(results, hardware, file)
        return
    batches = batches_of(results)
    figure = Figure(figsize=(10, 0.8 + 1.8 * len(batches)), layout="constrained")
    figure.suptitle(f"16,384 inputs by 5,120 outputs on {hardware}: lower is better")
    grid = figure.subplots(len(batches), sharex=True, squeeze=False)[:, 0]
    qtypes = [q for q in QTYPES if any((q, batch) in results for batch in batches)]
    for axes, batch in zip(grid, batches, strict=True):
        present = [(at, results[q, batch]) for at, q in enumerate(qtypes) if (q, batch) in results]
        for key, label, colour, shift in (
            ("peer_us", "ggml", "C1", -0.27),
            ("us", "numbakern", "C0", 0),
            ("limit_us", "reading the weights once", "C7", 0.27),
        ):
            bars = [(at + shift, result[key]) for at, result in present if result[key]]
            places, times = [at for at, _ in bars], [us for _, us in bars]
            axes.bar(places, times, 0.27, label=label, color=colour)
        axes.set_title(f"batch {batch}", fontsize=10)
        axes.grid(axis="y", alpha=0.3)
    grid[-1].set_xticks(range(len(qtypes)), map(str.upper, qtypes), rotation=45)
    grid[0].legend(frameon=False, ncols=3)
    figure.supylabel("microseconds")
    figure.savefig(file, dpi=90)


if __name__ == "__main__":
    main("linear", VIEWS, plot)
