"""Sharing a row among several tasks, when there are fewer rows than threads.

The tasks claim *parts* of the row to survey, and pool what they find. Then either the first goes on
alone, or all do and each writes its own part. Segments are surveyed apart in any case, so the
result does not depend on the number of parts.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from numbakern.runtime.cpu.threads import threads_for
from numbakern.runtime.language import Pointer, address_of, cast, f32, helper, i32, i64
from numbakern.runtime.operands import ABSENT
from numbakern.runtime.unrolling import span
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


UNSHARED = Sharing(ABSENT, 0, 1)


def sharing_for(rows: int, segments: int, nanoseconds: float) -> Sharing:
    parts = threads_for(rows * (segments // _FEWEST_SEGMENTS), nanoseconds) // rows
    if parts < 2 or nanoseconds / rows * (1 - 1 / parts) < _COST_NANOSECONDS:
        return UNSHARED
    words = _COUNTER_WORDS + segments * (2 + CLASSES)
    pools: Any = np.zeros((rows, words), np.float32)
    return Sharing(pools, words, parts)


@helper
def join(work: Work, sharing: Sharing, task: i64, all_go_on: bool) -> i64:
    """Give the task's row."""
    number, part = divmod(task, sharing.parts)
    work.part[0], work.parts[0], work.goes_on[0] = part, sharing.parts, all_go_on or part == 0
    work.pool[0] = address_of(sharing.pools + number * sharing.pool_words)
    return number


@helper
def segments_in(row: Row, work: Work, part: i32) -> Iterable[i32]:
    return span(row.segments * part // work.parts[0], row.segments * (part + 1) // work.parts[0], 1)


class Pool(NamedTuple):
    claimed: Pointer[i32]
    surveyed: Pointer[i32]
    peaks: Pointer[f32]
    masses: Pointer[f32]
    class_peaks: Pointer[f32]


@helper
def pool_of(row: Row, work: Work) -> Pool:
    counters, peaks = cast(work.pool[0], i32), cast(work.pool[0], f32) + _COUNTER_WORDS
    return Pool(counters, counters + 1, peaks, peaks + row.segments, peaks + 2 * row.segments)
