"""Sharing a row among several tasks, when there are fewer rows than threads.

The tasks claim *parts* of the row to survey, and pool what they find. Then either the first goes on
alone, or all do and each writes its own part. Segments are surveyed apart in any case, so the
result does not depend on the number of parts.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOAT32
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.host.tracing import fixed
from numbakern.runtime.lang import Pointer, f32, i32, i64
from numbakern.sampling.cpu_strips import Work
from numbakern.sampling.rows import CLASSES, Row

#: A smaller part would not repay waking its thread.
_FEWEST_SEGMENTS = 15
#: What sharing adds to a call, mostly in waking threads and waiting for the last.
_COST_NANOSECONDS = 20_000
#: A pool's counters get a cache line to themselves.
_COUNTER_WORDS = 16


class Sharing(NamedTuple):
    """pools: [rows, pool_words], zeroed, unless there is one part."""

    pools: Pointer[f32]
    pool_words: i64
    parts: i32


UNSHARED = Sharing(nl.ABSENT, 0, 1)


def sharing_for(context: CpuContext, rows: int, segments: int, row_nanoseconds: int) -> Sharing:
    if row_nanoseconds <= _COST_NANOSECONDS or 2 * rows > context.threads:
        return UNSHARED
    parts = min(context.threads // fixed(rows), segments // _FEWEST_SEGMENTS)
    if parts < 2 or row_nanoseconds * (1 - 1 / parts) < _COST_NANOSECONDS:
        return UNSHARED
    words = _COUNTER_WORDS + segments * (2 + CLASSES)
    pools: Any = context.temporary((rows, words), FLOAT32)
    context.fill_bytes(pools, 0)
    return Sharing(pools, words, parts)


@nl.device_function
def join(work: Work, sharing: Sharing, task: i64, all_go_on: bool) -> i64:
    """Give the task's row."""
    number, part = divmod(task, sharing.parts)
    work.part[0], work.parts[0], work.goes_on[0] = part, sharing.parts, all_go_on or part == 0
    work.pool[0] = nl.address_of(sharing.pools + number * sharing.pool_words)
    return number


@nl.device_function
def segments_in(row: Row, work: Work, part: i32) -> Iterable[i32]:
    return nl.span(
        row.segments * part // work.parts[0], row.segments * (part + 1) // work.parts[0], 1
    )


class Pool(NamedTuple):
    claimed: Pointer[i32]
    surveyed: Pointer[i32]
    peaks: Pointer[f32]
    masses: Pointer[f32]
    class_peaks: Pointer[f32]


@nl.device_function
def pool_of(row: Row, work: Work) -> Pool:
    counters, peaks = nl.cast(work.pool[0], i32), nl.cast(work.pool[0], f32) + _COUNTER_WORDS
    return Pool(counters, counters + 1, peaks, peaks + row.segments, peaks + 2 * row.segments)
