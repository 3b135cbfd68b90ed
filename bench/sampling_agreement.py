"""Count the draws in which the CPU and the GPU give different tokens for the same seed."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import sys
from typing import Any

import numpy as np

from bench.harness.options import add_json_option
from bench.reports.runs import as_json
from bench.reports.tables import Results, Views, markdown
from bench.sampling.jobs import JOBS, Sampler
from bench.sampling.rows import DISTINCT_ROWS, RANDOM_KINDS, VOCABULARY, rows_of
from numbakern import CudaUnavailableError
from numbakern.runtime.host import hardware

DRAWS = 25_000  # for each job and kind of rows


@dataclasses.dataclass
class Agreement:
    case: str
    #: How many draws.
    batch: int
    differing: int
    family: str = "agreement"
    device: str = "cuda"


def count_differences(name: str, other_library: Any, draws: int) -> Agreement:
    """Between NumPy's arrays and `other_library`'s."""
    job, indices, differing = JOBS[name], np.arange(draws) % DISTINCT_ROWS, 0
    for seed, kind in enumerate(RANDOM_KINDS):
        rows = rows_of(kind, VOCABULARY, job.form, job.dtype)
        first, second = (
            job.function(xp.asarray(rows), indices=xp.asarray(indices), seed=seed, **job.settings)
            for xp in (np, other_library)
        )
        differing += int(np.count_nonzero(first != second.tolist()))
    return Agreement(name, draws * len(RANDOM_KINDS), differing)


def table(results: Results) -> str:
    counts = [result["differing"] for result in results.values()]
    cells = len(counts), sum(draws for _, draws in results), sum(counts), max(counts)
    titles = ["Samplers", "Draws", "Different tokens", "Most for one sampler"]
    return markdown(titles, [[f"{cell:,}" for cell in cells]])


VIEWS: Views = {"counts": table}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sampling_agreement", description=__doc__)
    add_json_option(parser)
    options = parser.parse_args()
    try:
        described = {"cuda": hardware.describe("cuda")._asdict()}
    except CudaUnavailableError as error:
        sys.exit(f"error: {error}")
    cupy, results = importlib.import_module("cupy"), []
    for name, job in JOBS.items():
        if type(job) is Sampler:
            results.append(result := count_differences(name, cupy, DRAWS))
            print(f"{name}: {result.differing} of {result.batch:,}")
    if options.json:
        options.json.write_text(as_json(described, results), encoding="utf-8")


if __name__ == "__main__":
    main()
