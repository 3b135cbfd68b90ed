"""The tables of a run of the sampling benchmark."""

from __future__ import annotations

import re
from collections.abc import Iterator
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
    time_table,
)
from bench.sampling.step import LARGER, MEGABYTES, OVER, PREFIX

_LARGEST_BATCH = 512
#: Each kind of work, with the cases that it covers.
GROUPS = {
    "Unfiltered": r"from_(probs|logits)",
    "Top-k, top-p and min-p": r"(top_k|top_p|min_p)=[^,]*",
    "- top-k, with or without top-p": r"top_k=[^,]*",
    "- top-p": r"top_p=[^,]*",
    "- min-p": r"min_p=[^,]*",
    "bfloat16 logits with filters": r"bf16[^,]*",
    "Softmax": r"softmax",
    "Softmax, then sampling": r"softmax then from_probs",
    "Masking and renormalizing": r"top_._(mask|renorm)[^,]*",
    "All": r"[^,]*",
}


def speed_ups(results: Results, cases: str, peers: str = "") -> list[float]:
    """Over the fastest peer whose name has `peers` in it."""
    return [
        peer / result["us"]
        for (case, _), result in results.items()
        if re.fullmatch(cases, case) and (peer := peer_time(result, peers))
    ]


def slow_downs(results: Results, cases: str, baseline: str) -> list[float]:
    """Over the case that `baseline` names, in which ``\\1`` stands for the pattern's group."""
    return [
        result["us"] / results[other]["us"]
        for (case, batch), result in results.items()
        if (match := re.fullmatch(cases, case))
        and (other := (match.expand(baseline), batch)) in results
    ]


def _ratios(results: Results) -> Iterator[tuple[str, list[float]]]:
    for title, cases in GROUPS.items():
        yield f"Speed-up: {title}", speed_ups(results, cases)
    yield "Speed-up: All, over the usual code", speed_ups(results, GROUPS["All"], "usual")
    for case in ("multinomial_from_uniform", "get_sample_index"):
        yield f"Time of {case} over from_probs", slow_downs(results, case, "from_probs")
    for (case, batch), result in results.items():
        if batch == _LARGEST_BATCH and re.fullmatch(GROUPS["bfloat16 logits with filters"], case):
            yield (
                f"Time of {case} over a bare read, batch {batch}",
                [result["us"] / result["limit_us"]],
            )
    for rows, baseline in (("sorted", ""), ("constant", ""), ("real", ", random like real")):
        yield (
            f"Time of {rows} over random rows",
            slow_downs(results, f"(.*), {rows}", rf"\1{baseline}"),
        )


def summary(results: Results) -> str:
    return ratio_table(_ratios(results))


def table(results: Results) -> str:
    """The cases on random rows. The summary covers the others."""
    return time_table(results, GROUPS["All"], rates_at=max(batches_of(results)))


def _comparison(result: dict[str, Any]) -> tuple[str, float | None]:
    for name, ratio in result["details"].items():
        if name.startswith(OVER):
            return name.capitalize(), ratio
    return "Speed-up over torch", speed_up(result)


def step_table(results: Results) -> str:
    """Each time, with its ratio in brackets."""
    results = {key: result for key, result in results.items() if key[0].startswith(PREFIX)}
    batches, rows = batches_of(results), {}
    for (case, batch), result in results.items():
        if not case.endswith(LARGER):
            title, ratio = _comparison(result)
            row = rows.setdefault(case, [case.removeprefix(PREFIX), title, *[""] * len(batches)])
            cell = microseconds(result["us"]) + (f" ({ratio:.2f})" if ratio else "")
            row[2 + batches.index(batch)] = cell
    return markdown(["Case", "Ratio", *(f"Batch {batch}" for batch in batches)], rows.values())


def growth_table(results: Results) -> str:
    """At ten times the vocabulary and the history, over the usual size."""
    rows = []
    for (case, batch), large in results.items():
        name = case.removesuffix(LARGER)
        if name != case and (usual := results.get((name, batch))):
            memory = [some["details"].get(MEGABYTES) for some in (usual, large)]
            megabytes = [f"{size:.1f}" for size in memory if size is not None]
            rows.append([name.removeprefix(PREFIX), f"{large['us'] / usual['us']:.1f}", *megabytes])
    titles = ["Case", "Time grows by", "MB allocated", "MB at ten times"]
    return markdown(titles[: max(map(len, rows), default=None)], rows)


VIEWS: Views = {"summary": summary, "times": table, "step": step_table, "growth": growth_table}
