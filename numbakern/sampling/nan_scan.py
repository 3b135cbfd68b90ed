"""Looking for NaN, on both devices."""

from collections.abc import Callable
from typing import Any

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i64, u32

#: The values that one task reads.
SCAN_CHUNK = 8192


def make_nan_scan(threads: nl.ThreadGroup) -> Callable[..., Any]:
    """Make ``scan(values, count, found, task)``, which sets `found` if it sees a NaN."""
    thread_rank, thread_count = threads.rank, threads.size

    @nl.device_function
    def scan(values: nl.Floats, count: i64, found: Pointer[u32], task: i64) -> None:
        has_nan = False
        for at in range(
            task * SCAN_CHUNK + thread_rank(), min((task + 1) * SCAN_CHUNK, count), thread_count
        ):
            value = nl.read_float(values, at)
            has_nan |= value != value
        if has_nan:
            found[0] = 1

    return scan
