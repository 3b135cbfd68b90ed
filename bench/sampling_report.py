"""Sum up the sampling results of `python -m bench --json`, and plot them."""

from __future__ import annotations

from pathlib import Path

from bench.reports.command import main
from bench.reports.tables import Results
from bench.sampling.tables import VIEWS

_PLOTTED = {
    "Unfiltered, from logits": "from_logits",
    "Top-k 50, top-p 0.9": "top_k=50 top_p=0.9",
    "Top-p 0.9": "top_p=0.9",
    "bfloat16 logits, top-k 50, top-p 0.9": "bf16 logits temperature=0.8 top_k=50 top_p=0.9",
    "Softmax": "softmax",
    "Top-p 0.9, renormalized": "top_p_renorm_probs=0.9",
}


def plot(results: Results, hardware: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5.6), layout="constrained")
    figure.suptitle(f"Sampling at a vocabulary of 128,512 on {hardware}: lower is better")
    grid = figure.subplots(2, 3, sharex=True, sharey=True)
    for axes, (title, wanted) in zip(grid.flat, _PLOTTED.items(), strict=True):
        rows = [result for (case, _), result in results.items() if case == wanted]
        batches = [row["batch"] for row in rows]
        for key, label, style in (
            ("peer_us", "fastest peer", "s-C1"),
            ("us", "numbakern", "o-C0"),
            ("limit_us", "reading the input once", ":C7"),
        ):
            axes.loglog(batches, [row[key] for row in rows], style, label=label, markersize=4)
        axes.set_title(title, fontsize=10)
        axes.set_xticks(batches, map(str, batches))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    grid[0, 0].legend(frameon=False)
    figure.supxlabel("batch")
    figure.supylabel("microseconds")
    figure.savefig(file, dpi=90)


if __name__ == "__main__":
    main("sampling", VIEWS, plot)
