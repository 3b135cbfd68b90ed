"""The tables and the plot of a GPU run with 16-bit activations, by the number of tokens."""

from __future__ import annotations

import re
import statistics
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from bench.reports.tables import Results, Views, batches_of, markdown, microseconds, ratio_table

_CASE = re.compile(r"(\w+)(?:, (\d+x\d+))?, b?float16")
_MAIN_SHAPE = "16384x5120"
#: Numbers of tokens that fill no tile, and the next that does.
UNEVEN = {33: 64, 100: 128, 400: 512, 1800: 2048}
_RANGES = {
    "1 token": (1,),
    "2 to 16 tokens": (2, 8, 16),
    "32 to 128 tokens": (32, 64, 128),
    "512 and 2,048 tokens": (512, 2048),
}
_SEVERAL = (2, 8, 16, 32, 64, 128, 512, 2048)
#: Each result by its type, its shape and its tokens.
_Layers = dict[tuple[str, str, int], dict[str, Any]]


def _layers(results: Results) -> _Layers:
    matches = ((_CASE.fullmatch(case), tokens, r) for (case, tokens), r in results.items())
    return {(m[1], m[2] or _MAIN_SHAPE, tokens): r for m, tokens, r in matches if m}


def _times(result: dict[str, Any]) -> dict[str, float]:
    """Ours and the peers', by the first words of their names."""
    peers = {name.split()[0]: us for name, us in result["peers"].items()}
    return {"numbakern": result["us"], **peers}


def _speed_ups(layers: _Layers, peer: str, counts: Container[int]) -> list[float]:
    chosen = (_times(result) for (*_, tokens), result in layers.items() if tokens in counts)
    return [times[peer] / times["numbakern"] for times in chosen if peer in times]


def _ratios(layers: _Layers) -> Iterator[tuple[str, list[float]]]:
    for title, counts in _RANGES.items():
        yield f"Speed-up over Humming, {title}", _speed_ups(layers, "Humming", counts)
    for title, counts in (*_RANGES.items(), ("2 to 2,048 tokens", _SEVERAL)):
        yield f"Speed-up over cuBLAS, {title}", _speed_ups(layers, "cuBLAS", counts)
    yield "Speed-up over Marlin, 32 tokens and more", _speed_ups(layers, "Marlin", _SEVERAL[3:])
    shares = [
        result["us"] / even["us"]
        for (qtype, shape, tokens), result in layers.items()
        if (even := layers.get((qtype, shape, UNEVEN.get(tokens, 0))))
    ]
    yield "Time of 33, 100, 400 or 1,800 tokens over that of the next power of two", shares


def summary(results: Results) -> str:
    return ratio_table(_ratios(_layers(results)))


def times(results: Results) -> str:
    """A row for each layer and contestant."""
    counts, rows = batches_of(results), {}
    for (qtype, shape, tokens), result in _layers(results).items():
        for name, us in _times(result).items():
            rows.setdefault((f"{qtype}, {shape}", name), {})[tokens] = microseconds(us)
    cells = ([*row, *(own.get(tokens, "") for tokens in counts)] for row, own in rows.items())
    return markdown(["Case", "Kernel", *(f"{tokens:,}" for tokens in counts)], cells)


def against_q4_0(results: Results) -> str:
    layers, shares = _layers(results), {}
    for (qtype, shape, tokens), result in layers.items():
        if qtype != "q4_0" and (model := layers.get(("q4_0", shape, tokens))):
            shares.setdefault(qtype, []).append(result["us"] / model["us"])
    ordered = sorted(shares.items(), key=lambda row: statistics.geometric_mean(row[1]))
    return ratio_table((f"Time of {qtype.upper()} over Q4_0's", own) for qtype, own in ordered)


def plot(results: Results, hardware: str, file: Path) -> None:
    from matplotlib.figure import Figure

    layers = _layers(results)
    shapes = list(dict.fromkeys(shape for _, shape, _ in layers))
    figure = Figure(figsize=(1 + 3.4 * len(shapes), 4), layout="constrained")
    figure.suptitle(f"Products on {hardware}: lower is better")
    grid = figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0]
    colours: dict[str, str] = {}
    for axes, shape in zip(grid, shapes, strict=True):
        lines: dict[str, list[tuple[int, float]]] = {}
        for (qtype, own, tokens), result in layers.items():
            for name, us in _times(result).items() if own == shape else ():
                lines.setdefault(f"{name}, {qtype.upper()}", []).append((tokens, us))
        for label, points in lines.items():
            if len(points) > 1:
                style = colours.setdefault(label, f"C{len(colours)}")
                style += ".-" if label.startswith("numbakern") else "--"
                axes.loglog(*zip(*sorted(points), strict=True), style, label=label)
        axes.set(title=shape, xlabel="tokens")
        axes.grid(alpha=0.3, which="both")
    grid[0].set_ylabel("microseconds")
    entries = grid[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(file, dpi=90)


VIEWS: Views = {"peers": summary, "by-tokens": times, "against-q4_0": against_q4_0}
