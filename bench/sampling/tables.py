"""The tables of a run of the sampling benchmark."""

from __future__ import annotations

import re
from collections.abc import Iterator

from bench.reports.tables import Results, Views, batches_of, ratio_table, time_table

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
        min(times) / result["us"]
        for (case, _), result in results.items()
        if re.fullmatch(cases, case)
        and (times := [us for name, us in result["peers"].items() if peers in name])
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


VIEWS: Views = {"summary": summary, "times": table}
