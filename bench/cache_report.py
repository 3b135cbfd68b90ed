"""Sum up the cache results of `python -m bench --json`, and plot them."""

from __future__ import annotations

from pathlib import Path

from bench.reports import Results, main


def table(results: Results) -> str:
    """A row for each case, with the time of its varied bags beside it."""
    lines = ["| Case | Limit | Time | Varied bags | GB/s | Miss rate |", "|---" * 6 + "|"]
    for (case, batch), result in results.items():
        if case.endswith(", varied") and (case.removesuffix(", varied"), batch) in results:
            continue
        cells = [case, f"{result['limit_us']:,.0f}"]
        for some in (result, results.get((f"{case}, varied", batch))):
            ratio = f" ({some['peer_us'] / some['us']:.2f}x)" if some and some["peer_us"] else ""
            tail = some and some["details"].get("99th percentile")
            cells.append(
                f"{some['us']:,.0f}{ratio}" + (f"; {tail:,.0f}" if tail else "") if some else ""
            )
        rate = result["details"].get("miss rate")
        cells += [f"{result['gb_per_s']:.1f}", "" if rate is None else f"{rate:.1%}"]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(results: Results, hardware: str, file: Path) -> None:
    from matplotlib.figure import Figure

    raced = {case: result for (case, _), result in results.items() if result["peers"]}
    traces = {case: result for (case, _), result in results.items() if case.startswith("trace")}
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
        for policy in ("lru", "lfu"):
            own = {case.split()[-1]: result for case, result in traces.items() if policy in case}
            rates = [100 - 100 * result["details"]["miss rate"] for result in own.values()]
            axes.plot(list(own), rates, "o-", label=policy.upper())
        axes.set(xlabel="the share of rows that is cached", ylabel="hit rate on the trace, %")
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
    figure.savefig(file, dpi=90)


if __name__ == "__main__":
    main("cache", table, plot)
