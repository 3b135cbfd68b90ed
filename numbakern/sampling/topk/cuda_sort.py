"""Sorting the tokens that the leading block has gathered.

The buckets' maxima are no longer needed, and their memory holds the lists. Its lower half has the
gathered tokens: first their indices, then their keys. The upper half has the bins and the result.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32
from numbakern.sampling.ordering import key_of
from numbakern.sampling.rows import Row, adjusted, storage
from numbakern.sampling.rows.cuda import THREADS, WARPS, Work, shared_maxima
from numbakern.sampling.steps import MAX_CANDIDATES, MAX_GATHERED
from numbakern.sampling.topk import SORTING_BINS, Sorting, sorting_bin
from numbakern.sampling.weighting import Weighting

#: A list this short is ranked without bins.
_FEW = 32
#: The most keys that a thread has. It has as many of the `SORTING_BINS`.
_HELD_KEYS = nl.ceil_div(MAX_GATHERED, THREADS)
_held_keys, _held_integers = nl.local_array(i64, _HELD_KEYS), nl.local_array(i32, _HELD_KEYS)


@nl.device_function
def gathered_indices() -> Pointer[i32]:
    return nl.cast(shared_maxima(), i32)


@nl.device_function
def _keys() -> Pointer[i64]:
    return nl.cast(shared_maxima(), i64)


@nl.device_function
def _bins() -> Pointer[i32]:
    return nl.cast(_keys() + _HELD_KEYS * THREADS, i32)


@nl.device_function
def _candidates() -> Pointer[i64]:
    return nl.cast(_bins() + SORTING_BINS, i64)


@nl.device_function
def _scan_bins(each: i64) -> None:
    """Replace each count with the sum of those before it. A thread has `each` of them."""
    mine, counts, total = _bins() + i32(nl.thread_index() * each), _held_integers(), i32(0)
    for held in nl.unroll(each):
        counts[held], total = total, i32(total + mine[held])
    before = i32(nl.block_prefix_count(total, WARPS)[0] - total)
    for held in nl.unroll(each):
        mine[held] = before + counts[held]


@nl.device_function
def _rank(key: i64, start: i32, end: i32) -> None:
    """Keys before `start` are all ahead, and none from `end` on is, so reading past is harmless."""
    place = i32(start & -4)
    for first in nl.span(place, end, 4):
        for two in nl.unroll(2):
            a, b, c, d = nl.load_4_words(_keys() + (first + 2 * two))
            place = i32(place + (i64(b) << 32 | a > key) + (i64(d) << 32 | c > key))
    if place < MAX_CANDIDATES:
        _candidates()[place] = key


def make_sort(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    (stored, widen), nothing = storage(dtype), weighting.nothing

    @nl.device_function
    def load_token(row: Row, at: i32, count: i32) -> tuple[Any, i32]:
        """Its stored bits, and its index."""
        index = gathered_indices()[at] if at < count else i32(0)
        return nl.cast(row.values, stored)[index], index

    @nl.device_function
    def key_from(row: Row, bits: Any, index: i32) -> i64:
        return key_of(nl.at_least(adjusted(row, widen(bits), index), f32(nothing)), index)

    @nl.device_function
    def sort_few(row: Row, count: i32) -> None:
        bits, index = load_token(row, nl.thread_index(), count)
        key = key_from(row, bits, index)
        nl.sync_block()
        _keys()[nl.thread_index()] = key if nl.thread_index() < count else -1
        nl.sync_block()
        if nl.thread_index() < count:
            _rank(key, i32(0), count)

    @nl.device_function
    def sort_by_bins(row: Row, count: i32, sorting: Sorting, each: i64) -> None:
        """A thread has up to `each` keys, and as many bins, which are merged to suit."""
        bits, indices, merged = _held_integers(), _held_integers(), u32(_HELD_KEYS // each)
        keys, places_in_bins = _held_keys(), _held_integers()
        for held in nl.unroll(each):  # nothing waits for a load until all have been issued
            at = i32(held * THREADS + nl.thread_index())
            bits[held], indices[held] = load_token(row, at, count)
            keys[held] = places_in_bins[held] = 0  # unset, they would hold registers from the start
        for held in nl.unroll(each):
            _bins()[held * THREADS + nl.thread_index()] = 0
        nl.sync_block()
        for held in nl.unroll(each):
            if i32(held * THREADS + nl.thread_index()) >= count:
                break
            keys[held] = key_from(row, bits[held], indices[held])
            number = u32(sorting_bin(sorting, keys[held])) // merged
            places_in_bins[held] = nl.atomic_add(_bins() + number, 1)
        nl.sync_block()
        _scan_bins(each)
        if nl.thread_index() < 4:
            _keys()[count + nl.thread_index()] = -1
        nl.sync_block()
        for held in nl.unroll(each):
            if i32(held * THREADS + nl.thread_index()) >= count:
                break
            start = _bins()[u32(sorting_bin(sorting, keys[held])) // merged]
            _keys()[i32(start + places_in_bins[held])] = keys[held]
        nl.sync_block()
        for at in nl.span(nl.thread_index(), count, THREADS):
            key = _keys()[at]
            number = u32(u32(sorting_bin(sorting, key)) // merged)
            end = _bins()[number + 1] if number < u32(each * THREADS - 1) else count
            _rank(key, _bins()[number], end)

    @nl.device_function
    def sort(row: Row, work: Work, count: i32, sorting: Sorting) -> Pointer[i64]:
        if count <= _FEW:
            sort_few(row, count)
        elif count <= THREADS:
            sort_by_bins(row, count, sorting, 1)
        else:
            sort_by_bins(row, count, sorting, _HELD_KEYS)
        nl.sync_block()
        return _candidates()

    return sort
