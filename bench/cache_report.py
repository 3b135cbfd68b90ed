"""Sum up the cache results of `python -m bench --json`, and plot them."""

from __future__ import annotations

from pathlib import Path

from bench.reports import Views, main
from bench.tables import Results, markdown, microseconds, time_cell


def table(results: Results) -> str:
    """A row for each case but the trace's, with the time of its varied bags beside it."""
    rows = []
    for (case, batch), result in results.items():
        is_beside = case.endswith(", varied") and (case.removesuffix(", varied"), batch) in results
        if is_beside or case.startswith("trace"):
            continue
        cells = [case, microseconds(result["limit_us"])]
        for some in (result, results.get((f"{case}, varied", batch))):
            tail = some and some["details"].get("99th percentile")
            cells.append(time_cell(some) + (f"; {microseconds(tail)}" if tail else ""))
        rate = result["details"].get("miss rate")
        rows.append([*cells, f"{result['gb_per_s']:.1f}", "" if rate is None else f"{rate:.1%}"])
    return markdown(["Case", "Limit", "Time", "Varied bags", "GB/s", "Miss rate"], rows)


def _hit_rates(results: Results) -> dict[str, dict[str, float]]:
    """On the trace, by policy and then by the share of rows that is cached."""
    rates: dict[str, dict[str, float]] = {}
    for (case, _), result in results.items():
        if case.startswith("trace"):
            _, policy, share = case.split(", ")
            rates.setdefault(policy.upper(), {})[share] = 1 - result["details"]["miss rate"]
    return rates


def hit_rate_table(results: Results) -> str:
    rates = _hit_rates(results)
    shares = list(dict.fromkeys(share for own in rates.values() for share in own))
    rows = (
        [policy, *(f"{own[share]:.1%}" if share in own else "" for share in shares)]
        for policy, own in rates.items()
    )
    return markdown(["Rows cached", *shares], rows)


VIEWS: Views = {"times": table, "hit-rates": hit_rate_table}


def plot(results: Results, hardware: str, file: Path) -> None:
    from matplotlib.figure import Figure

    raced = {case: result for (case, _), result in results.items() if result["peers"]}
    traces = _hit_rates(results)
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
