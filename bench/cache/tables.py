"""The tables of a run of the cache benchmark."""

from __future__ import annotations

from bench.cache import against_torch, disk, lopsided
from bench.reports.tables import Results, Views, markdown, microseconds, time_cell

#: These cases have shapes of their own.
_OTHER_CASES = {*lopsided.CASES, *against_torch.CASES, *disk.CASES}


def table(results: Results) -> str:
    """A row for each case of the common shape, with the time of its varied bags beside it."""
    rows = []
    for (case, batch), result in results.items():
        is_beside = case.endswith(", varied") and (case.removesuffix(", varied"), batch) in results
        if is_beside or case in _OTHER_CASES or case.startswith("trace"):
            continue
        cells = [case, microseconds(result["limit_us"])]
        for some in (result, results.get((f"{case}, varied", batch))):
            tail = some and some["details"].get("99th percentile")
            cells.append(time_cell(some) + (f"; {microseconds(tail)}" if tail else ""))
        rate = result["details"].get("miss rate")
        rows.append([*cells, f"{result['gb_per_s']:.1f}", "" if rate is None else f"{rate:.1%}"])
    return markdown(["Case", "Limit", "Time", "Varied bags", "GB/s", "Miss rate"], rows)


def comparison_table(results: Results) -> str:
    rows = []
    for (case, _), result in results.items():
        if case in _OTHER_CASES:
            other = (
                [result["peer"], microseconds(result["peer_us"])] if result["peer"] else [""] * 2
            )
            rows.append([case, microseconds(result["limit_us"]), time_cell(result), *other])
    return markdown(["Case", "Limit", "Time", "Compared with", "Its time"], rows)


def disk_table(results: Results) -> str:
    rows = (
        [case, name, f"{value:.1%}" if name == "miss rate" else f"{value:,.1f}"]
        for (case, _), result in results.items()
        if case in disk.CASES
        for name, value in result["details"].items()
    )
    return markdown(["Case", "Figure", "Value"], rows)


def hit_rates(results: Results) -> dict[str, dict[str, float]]:
    """On the trace, by policy and then by the share of rows that is cached."""
    rates: dict[str, dict[str, float]] = {}
    for (case, _), result in results.items():
        if case.startswith("trace"):
            _, policy, share = case.split(", ")
            rates.setdefault(policy.upper(), {})[share] = 1 - result["details"]["miss rate"]
    return rates


def hit_rate_table(results: Results) -> str:
    rates = hit_rates(results)
    shares = list(dict.fromkeys(share for own in rates.values() for share in own))
    rows = (
        [policy, *(f"{own[share]:.1%}" if share in own else "" for share in shares)]
        for policy, own in rates.items()
    )
    return markdown(["Rows cached", *shares], rows)


VIEWS: Views = {
    "times": table,
    "comparisons": comparison_table,
    "disk": disk_table,
    "hit-rates": hit_rate_table,
}
