"""The `top_k` function's body, on both devices: a row's first k tokens in order, for any k."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8
from numbakern.sampling.ordering import Budget, index_of, key_of
from numbakern.sampling.reduce import BROADCAST, BUCKET_MAXIMA, SKIPPING
from numbakern.sampling.rows import Batch, Row, make_read_token, make_row_at, storage
from numbakern.sampling.steps import MAX_CANDIDATES, Steps
from numbakern.sampling.weighting import LOGITS


def _make_sort(threads: nl.ThreadGroup) -> Callable[..., Any]:
    """Make ``sort(keys, count)``, descending. Batcher's bitonic network needs no memory."""
    thread_rank, thread_count, sync = threads.rank, threads.size, threads.sync

    @nl.device_function
    def sort(keys: Pointer[i64], count: i32) -> None:
        run = 1
        while run < count:
            distance, flip = run, 2 * run - 1
            while distance:
                for pair in range(thread_rank(), count, thread_count):
                    first = 2 * pair - (pair & distance - 1)
                    if first >= count:
                        break
                    if first ^ flip < count:
                        a, b = keys[first], keys[first ^ flip]
                        keys[first], keys[first ^ flip] = max(a, b), min(a, b)
                sync()
                distance = flip = distance >> 1
            run *= 2

    return sort


def make_top_k_row(dtype: np.dtype, steps: Steps, threads: nl.ThreadGroup) -> Callable[..., Any]:
    """Make ``top_k_row(batch, number, work, k, values, indices)``, whose outputs are [rows, k].

    `values` may be null. Beyond `MAX_CANDIDATES`, `threads` must have the row to itself.
    """
    reduce_row, find_candidates = steps.reduce_row, steps.find_candidates
    exact_cut = steps.exact_cut
    row_at, read_token = make_row_at(dtype), make_read_token(LOGITS, dtype)
    thread_rank, thread_count, sync = threads.rank, threads.size, threads.sync
    counter, sort, stored = threads.memory(i32, 1), _make_sort(threads), storage(dtype)[0]
    nothing, leads = LOGITS.nothing, steps.leads

    @nl.device_function
    def gather_kept(row: Row, cut: i64, keys: Pointer[i64], k: i32) -> None:
        count = counter()
        if thread_rank() == 0:
            count[0] = 0
        sync()
        for index in range(thread_rank(), row.length, thread_count):
            key = key_of(read_token(row, i32(index)), index)
            if key >= cut:
                position = nl.atomic_add(count, 1)
                if position < k:
                    keys[position] = key
        sync()

    @nl.device_function
    def top_k_row(
        batch: Batch, number: i64, work: Any, k: i32, values: Pointer[u8], indices: Pointer[i64]
    ) -> None:
        row, indices = row_at(batch, number, f32(1)), indices + number * k
        is_short, everything = k <= MAX_CANDIDATES, key_of(f32(nothing), row.length - 1)
        row_max = reduce_row(row, work, i32(BROADCAST | (BUCKET_MAXIMA if is_short else SKIPPING)))
        if not leads():
            return
        if is_short:
            keys = find_candidates(row, work, row_max, everything, k)[0]
        else:
            keys = indices
            cut = exact_cut(row, work, row_max, everything, Budget(k, f32(0)))[0]
            gather_kept(row, cut, keys, k)
            sort(keys, k)
        for at in range(thread_rank(), k, thread_count):
            indices[at] = index = min(index_of(keys[at]), row.length - 1)
            if nl.address_of(values):
                nl.cast(values, stored)[number * k + at] = nl.cast(row.values, stored)[index]

    return top_k_row
