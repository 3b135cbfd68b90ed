"""The table of a run of `python -m bench models`."""

from __future__ import annotations

from bench.reports.tables import Results, Views, markdown


def _cell(number: float | None, form: str) -> str:
    return "" if number is None else format(number, form)


def table(results: Results) -> str:
    has_gpu, rows = any(result["gpu_gb"] for result in results.values()), []
    for (case, _), result in results.items():
        ours, peer = result["tokens_per_s"], result["bfloat16_tokens_per_s"]
        cells = [_cell(ours, ",.1f"), _cell(peer, ",.1f"), _cell(peer and ours / peer, ".2f")]
        memory = [_cell(result["gpu_gb"], ".1f")] * has_gpu
        rows.append([case, *cells, _cell(result["target"], "g"), *memory])
    titles = ["Work", "Q4_K, tokens/s", "bfloat16, tokens/s", "Ratio", "Target"]
    return markdown(titles + ["Q4_K's GPU memory, GB"] * has_gpu, rows)


VIEWS: Views = {"speeds": table}
