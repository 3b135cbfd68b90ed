"""Sum up the linear results of `python -m bench --json`, and plot them."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.reports import Results, main
from tests.linear.reference import QTYPES, QUANTIZED

#: The quantized types that have recorded GPU times, and over which means are taken.
RECORDED = ("q8_0", "q6_k", "q5_k", "q4_k", "q3_k", "q2_k", "iq3_s", "iq2_xxs")
GROUPS = {
    "eight types": RECORDED,
    "the other quantized types": [qtype for qtype in QUANTIZED if qtype not in RECORDED],
    "floats": [qtype for qtype in QTYPES if qtype not in QUANTIZED],
}


def _speed_up(result: dict[str, Any] | None) -> float | None:
    return result["peer_us"] / result["us"] if result and result["peer_us"] else None


def _batches(results: Results) -> list[int]:
    return sorted({batch for _, batch in results})


def _ratios(results: Results) -> Iterator[tuple[str, list[float | None]]]:
    for dtype in ("", ", bfloat16"):
        for title, qtypes in GROUPS.items():
            for batch in _batches(results):
                found = [_speed_up(results.get((qtype + dtype, batch))) for qtype in qtypes]
                yield f"Speed-up: {title}{dtype}, batch {batch}", found
    shares = []
    for qtype in GROUPS["the other quantized types"]:
        model = results.get(("iq3_s" if qtype == "iq3_xxs" else "q4_k", 1))
        if model and (qtype, 1) in results:
            shares.append(results[qtype, 1]["gb_per_s"] / model["gb_per_s"])
    yield "GB/s of the other quantized types over Q4_K's (IQ3_XXS: IQ3_S's), batch 1", shares


def summary(results: Results) -> str:
    lines = ["| Ratio | Geometric mean | Lowest | Highest |", "|---|---|---|---|"]
    for title, found in _ratios(results):
        if ratios := [ratio for ratio in found if ratio]:
            figures = statistics.geometric_mean(ratios), min(ratios), max(ratios)
            lines.append(f"| {title} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")
    return "\n".join(lines)


def table(results: Results) -> str:
    """Each case's limit and GB/s at its smallest batch, then its time and speed-up at each."""
    batches = _batches(results)
    lines = [f"| Case | Limit | GB/s | {' | '.join(map(str, batches))} |"]
    lines.append("|---" * (3 + len(batches)) + "|")
    for case in dict.fromkeys(case for case, _ in results):
        row = [results.get((case, batch)) for batch in batches]
        first = next(filter(None, row))
        cells = [case, f"{first['limit_us']:,.0f}", f"{first['gb_per_s']:.0f}"]
        for result in row:
            ratio = f" ({_speed_up(result):.2f}x)" if _speed_up(result) else ""
            cells.append(f"{result['us']:,.1f}{ratio}" if result else "")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(results: Results, hardware: str, file: Path) -> None:
    from matplotlib.figure import Figure

    batches = _batches(results)
    figure = Figure(figsize=(10, 0.8 + 1.8 * len(batches)), layout="constrained")
    figure.suptitle(f"16,384 inputs by 5,120 outputs on {hardware}: lower is better")
    grid = figure.subplots(len(batches), sharex=True, squeeze=False)[:, 0]
    for axes, batch in zip(grid, batches, strict=True):
        present = [(at, results[q, batch]) for at, q in enumerate(QTYPES) if (q, batch) in results]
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
    grid[-1].set_xticks(range(len(QTYPES)), map(str.upper, QTYPES), rotation=45)
    grid[0].legend(frameon=False, ncols=3)
    figure.supylabel("microseconds")
    figure.savefig(file, dpi=90)


if __name__ == "__main__":
    main("linear", lambda results: f"{summary(results)}\n\n{table(results)}", plot)
