"""The tables of a run of the linear benchmark."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from bench.linear import by_tokens
from bench.linear.reference import QTYPES, QUANTIZED
from bench.reports.tables import Results, Views, batches_of, ratio_table, speed_up, time_table

#: The quantized types that have recorded GPU times, and over which means are taken.
RECORDED = ("q8_0", "q6_k", "q5_k", "q4_k", "q3_k", "q2_k", "iq3_s", "iq2_xxs")
LOW_BITS = ("iq2_s", "iq2_xs", "iq1_m", "iq1_s", "q2_0", "tq2_0", "tq1_0", "q1_0")
_APART = (*LOW_BITS, "nvfp4", "f8_e4m3")
GROUPS = {
    "eight types": RECORDED,
    "the other quantized types": [q for q in QUANTIZED if q not in (*RECORDED, *_APART)],
    "floats": [q for q in QTYPES if q not in (*QUANTIZED, *_APART)],
    "low-bit and E4M3 types": _APART,
}


def _ratios(results: Results) -> Iterator[tuple[str, list[float]]]:
    for dtype in ("", ", bfloat16"):
        for title, qtypes in GROUPS.items():
            for batch in batches_of(results):
                found = (speed_up(results.get((qtype + dtype, batch))) for qtype in qtypes)
                yield f"Speed-up: {title}{dtype}, batch {batch}", list(filter(None, found))
        if {4, 8, 16} <= set(batches_of(results)):
            few = [results.get((qtype + dtype, n)) for qtype in RECORDED for n in (4, 8, 16)]
            title = f"Speed-up: eight types{dtype}, batches 4 to 16"
            yield title, list(filter(None, map(speed_up, few)))
    shares = []
    for qtype in GROUPS["the other quantized types"]:
        model = results.get(("iq3_s" if qtype == "iq3_xxs" else "q4_k", 1))
        if model and (qtype, 1) in results:
            shares.append(results[qtype, 1]["gb_per_s"] / model["gb_per_s"])
    yield "GB/s of the other quantized types over Q4_K's (IQ3_XXS: IQ3_S's), batch 1", shares
    for title, qtypes, model in (
        ("Time of the low-bit types and NVFP4 over IQ3_S's", (*LOW_BITS, "nvfp4"), "iq3_s"),
        ("Time of F8_E4M3 over Q8_0's", ("f8_e4m3",), "q8_0"),
    ):
        present = [q for q in qtypes if {(q, 1), (model, 1)} <= results.keys()]
        yield f"{title}, batch 1", [results[q, 1]["us"] / results[model, 1]["us"] for q in present]


def summary(results: Results) -> str:
    return ratio_table(_ratios(results))


def table(results: Results, cases: str) -> str:
    return time_table(results, cases, rates_at=min(batches_of(results)))


VIEWS: Views = {
    "summary": summary,
    "types": functools.partial(table, cases=r"\w+"),
    "16-bit": functools.partial(table, cases=r"\w+, b?float16"),
    "shapes": functools.partial(table, cases=r"\w+, \d+x\d+.*"),
    **by_tokens.VIEWS,
}
