"""Count the draws in which the CPU and the GPU give different tokens for the same seed."""

from __future__ import annotations

import numpy as np

from bench.sampling_jobs import JOBS, Sampler
from bench.sampling_rows import DISTINCT_ROWS, RANDOM_KINDS, VOCABULARY, rows_of

DRAWS = 25_000  # for each job and kind of rows


def main() -> None:
    import cupy

    indices = np.arange(DRAWS) % DISTINCT_ROWS
    for name, job in JOBS.items():
        if type(job) is Sampler:
            differing = 0
            for seed, kind in enumerate(RANDOM_KINDS):
                rows = rows_of(kind, VOCABULARY, job.form, job.dtype)
                on_cpu, on_gpu = (
                    job.function(
                        xp.asarray(rows), indices=xp.asarray(indices), seed=seed, **job.settings
                    )
                    for xp in (np, cupy)
                )
                differing += np.count_nonzero(on_cpu != on_gpu.get())
            print(f"{name}: {differing} of {DRAWS * len(RANDOM_KINDS):,}")


if __name__ == "__main__":
    main()
