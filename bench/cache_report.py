"""Sum up the cache results of `python -m bench --json`, and plot them."""

from __future__ import annotations

from pathlib import Path

from bench.cache.tables import VIEWS, hit_rates
from bench.reports.command import main
from bench.reports.tables import Results


def plot(results: Results, hardware: str, file: Path) -> None:
    from matplotlib.figure import Figure

    raced = {case: result for (case, _), result in results.items() if result["peers"]}
    traces = hit_rates(results)
    figure = Figure(figsize=(10, 1.5 + 0.5 * max(len(raced), 4)), layout="constrained")
    figure.suptitle(f"The embedding cache on {hardware}")
    times, *others = figure.subplots(1, 1 + bool(traces), squeeze=False)[0]
    names = ["numbakern", *sorted({peer for result in raced.values() for peer in result["peers"]})]
    for number, name in enumerate(names):
        heights = [
            result["peers"].get(name, 0) if number else result["us"] for result in raced.values()
        ]
        places = [at + number * 0.8 / len(names) for at in range(len(raced))]
        times.barh(places, heights, 0.8 / len(names), align="edge", label=name)
    times.set_yticks([at + 0.4 for at in range(len(raced))], raced)
    longest = [result["us"] for result in raced.values()]
    is_wide = longest and max(longest) > 20 * min(longest)
    times.set(xlabel="microseconds: lower is better", xscale="log" if is_wide else "linear")
    times.invert_yaxis()
    figure.legend(frameon=False, loc="outside lower left", ncols=len(names))
    for axes in others:
        for policy, own in traces.items():
            axes.plot(list(own), [100 * rate for rate in own.values()], "o-", label=policy)
        axes.set(xlabel="the share of rows that is cached", ylabel="hit rate on the trace, %")
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
    figure.savefig(file, dpi=90)


if __name__ == "__main__":
    main("cache", VIEWS, plot)
