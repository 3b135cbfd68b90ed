"""Filling the kernel cache ahead of time, as a container's build would."""

from __future__ import annotations

import functools
import multiprocessing
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

import numba
from tqdm import tqdm

from numbakern.inventory import every_kernel
from numbakern.runtime import jit
from numbakern.runtime.jit import disk_cache

#: What a GPU's code may use and what it must run on, or None for this CPU.
Target = tuple[jit.Capability, jit.Capability] | None
#: Each worker takes up to a gigabyte.
_MOST_WORKERS = 16


@functools.cache
def _kernels(is_gpu: bool) -> dict[str, Any]:
    return every_kernel(jit.CudaKernel if is_gpu else jit.CpuKernel)


def _compile(name: str, target: Target) -> None:
    _kernels(target is not None)[name].code(*target or ())


def default_workers() -> int:
    return min(numba.config.NUMBA_DEFAULT_NUM_THREADS, _MOST_WORKERS)


def precompile(targets: Sequence[Target], parts: Sequence[str], workers: int) -> int:
    """Store the kernels whose names contain one of `parts`, or all. Give their number."""
    jobs = [
        (name, target)
        for target in targets
        for name, kernel in _kernels(target is not None).items()
        if target is None or kernel.suits(target[0])
    ]
    for part in parts:
        if not any(part in name for name, _ in jobs):
            raise ValueError(f"no kernel's name contains {part!r}; expected a word such as 'q4_k'")
    jobs = [job for job in jobs if not parts or any(part in job[0] for part in parts)]
    try:
        disk_cache.folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=disk_cache.folder()).close()
    except OSError as error:
        raise ValueError(
            f"{disk_cache.folder()} cannot be written ({error.strerror}); "
            "set NUMBAKERN_CACHE_DIR to a folder that can"
        ) from None
    for function in every_kernel(jit.HostFunction).values():
        function.code()
    pool = ProcessPoolExecutor(min(workers, len(jobs)), multiprocessing.get_context("spawn"))
    try:
        done = as_completed([pool.submit(_compile, *job) for job in jobs])
        for future in tqdm(done, "Compiling", len(jobs), unit=" kernels", mininterval=1):
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
    return len(jobs)
