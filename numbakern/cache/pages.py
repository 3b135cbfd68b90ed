"""Reading the pages of memory-mapped tables from disk, before any lock is taken.

Left to itself, the system reads up to megabytes around each page that is missing, and waits for
one before it learns of the next. Asking it which pages it has would take longer than a lookup. So
rows are touched in turn, and only once that is slow are the next ones asked for together.
"""

import contextlib
import ctypes
import mmap
import os
import time
from typing import Any

import numpy as np

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import INT32, INT64
from numbakern.runtime.host.arrays import address_of
from numbakern.runtime.host.borrowing import owners_of
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, i32, i64, u8

_PAGE, _TAKES_ADVICE = mmap.PAGESIZE, hasattr(mmap, "MADV_WILLNEED")
#: Touching rows that are in memory never takes this long, and a disk never takes less.
_DISK_NANOSECONDS = 20_000
#: The most rows between two looks at the clock, and the rows that are asked for together.
_TOUCHED_AT_ONCE, _ASKED_AT_ONCE = 16, 1024
#: Linux may cut a longer request short.
_LONGEST_REQUEST = 128 << 10
_timespec = nl.local_array(i64, 2)

if _TAKES_ADVICE:
    _WILL_NEED, _CLOCK = mmap.MADV_WILLNEED, time.CLOCK_MONOTONIC
    _advise, _read_clock = nl.c_function("madvise", 3), nl.c_function("clock_gettime", 2)
else:  # Windows
    _WILL_NEED = _CLOCK = 0
    _advise, _read_clock = nl.device_function(lambda a, b, c: 0), nl.device_function(lambda a, b: 0)


def is_mapped(data: np.ndarray) -> bool:
    *views, owner = owners_of(data)
    if any(isinstance(some, mmap.mmap) for some in (*views, owner)):
        return True
    is_allocated = isinstance(owner, np.ndarray) and owner.flags.owndata
    return not is_allocated and _lies_in_a_file(address_of(data))


def _lies_in_a_file(address: int) -> bool:
    """Linux lists what libraries such as torch have mapped without Python's `mmap`.

    Pinned and shared memory are listed too, but under devices or deleted names.
    """
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as mappings:
        for line in mappings:
            span, *fields = line.rstrip(b"\n").split(maxsplit=5)
            start, end = (int(bound, 16) for bound in span.split(b"-"))
            if start <= address < end:
                return fields[-1].startswith(b"/") and os.path.isfile(fields[-1])
    return False


def _span_of(data: np.ndarray) -> tuple[int, int]:
    """The lowest address and the size of rows, whose bytes lie side by side."""
    reach = (len(data) - 1) * data.strides[0]
    return address_of(data) + min(reach, 0), abs(reach) + data.shape[1]


def expect_random_reads(data: np.ndarray) -> None:
    """From now on, touching a missing page of these mapped rows reads no other."""
    if _TAKES_ADVICE and data.size:
        start, size = _span_of(data)
        span = ctypes.c_void_p(start & -_PAGE), ctypes.c_size_t(start % _PAGE + size)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_RANDOM)


@nl.device_function
def _now() -> i64:
    moment = _timespec()
    moment[0] = moment[1] = 0
    _read_clock(_CLOCK, nl.address_of(moment))
    return moment[0] * 10**9 + moment[1]


@nl.device_function
def _ask_for(start: i64, size: i64) -> None:
    """Start reading, and do not wait."""
    for at in range(start & -_PAGE, start + size, _LONGEST_REQUEST):
        _advise(at, min(start + size - at, _LONGEST_REQUEST), _WILL_NEED)


@nl.device_function
def _touch(start: i64, size: i64) -> None:
    if size > _TOUCHED_AT_ONCE * _PAGE:
        _ask_for(start, size)
    at = start
    while at < start + size:
        nl.ordered_load(nl.cast(at, u8))
        at = (at & -_PAGE) + _PAGE
    nl.prefetch_bytes(nl.cast(start, u8), min(size, _PAGE))  # so that it is copied sooner


@jit.CpuKernel
def read_pages(
    task: i64, spans: Pointer[i64], count: Pointer[i32], if_slow: i32, result: Pointer[i32]
) -> None:
    """Wait until every span's pages are in memory, and empty the list.

    spans: [count, 2], an address and a size. result: [1], `if_slow` if that took a disk, or else 0.
    One task does it all, so that the thread pool stays free for other callers.
    """
    first, step, is_slow, result[0] = 0, 1, False, 0
    before = _now() if count[0] else 0
    while first < count[0]:
        end = min(first + (_ASKED_AT_ONCE if is_slow else step), count[0])
        for number in nl.span(first, end if is_slow else first, 1):
            _ask_for(spans[2 * number], spans[2 * number + 1])
        for number in range(end - 1, first - 1, -1):  # after the last, few are still to come
            _touch(spans[2 * number], spans[2 * number + 1])
        first, step, after = end, 1 if is_slow else min(2 * step, _TOUCHED_AT_ONCE), _now()
        before, is_slow = after, not is_slow and after - before > _DISK_NANOSECONDS
        if is_slow:
            result[0] = if_slow
    count[0] = 0


def read_spans(spans: Any) -> bool:
    """`read_pages` of a host array. Give whether it took a disk."""
    spans, was_slow = np.ascontiguousarray(spans, INT64), np.empty(1, INT32)
    with CpuContext() as context:
        context.launch(read_pages, 1, 0, spans, np.array([len(spans)], INT32), 1, was_slow)
    return bool(was_slow[0])


def read_rows(data: np.ndarray, rows: np.ndarray) -> None:
    """Bring these rows of a mapped array into memory."""
    starts = address_of(data) + rows * data.strides[0]
    read_spans(np.stack([starts, np.full_like(starts, data.shape[1])], axis=1))


def read_ahead(data: np.ndarray) -> None:
    """Bring a run of mapped rows into memory, which a copy would do a page at a time."""
    if data.size and abs(data.strides[0]) <= data.shape[1] + _PAGE:
        read_spans([_span_of(data)])
    else:
        read_rows(data, np.arange(len(data)))
