"""The table of a run of `python -m bench calls`."""

from __future__ import annotations

from bench.reports.tables import Results, Views, markdown


def table(results: Results) -> str:
    arrays = "NumPy" if all(result["device"] == "cpu" for result in results.values()) else "CuPy"
    rows = (
        [
            case,
            *(f"{result[key]:.1f}" for key in ("unit_us", "us", "array_us")),
            *(f"{result[key] / result['unit_us']:.2f}" for key in ("us", "array_us")),
            f"{result['target']:g}",
        ]
        for (case, _), result in results.items()
    )
    times = ["T, us", "torch, us", f"{arrays}, us", "torch, in T", f"{arrays}, in T"]
    return markdown(["Call", *times, "Target, in T"], rows)


VIEWS: Views = {"times": table}
