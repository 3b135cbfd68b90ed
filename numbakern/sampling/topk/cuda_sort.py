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
_HELD_KEYS, _HELD_BINS = nl.ceil_div(MAX_GATHERED, THREADS), SORTING_BINS // THREADS
_held_keys, _held_bins = nl.local_array(i64, _HELD_KEYS), nl.local_array(u32, _HELD_BINS)
_held_integers = nl.local_array(i32, _HELD_KEYS)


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
def _clear_bins() -> None:
    zeros = u32(0), u32(0), u32(0), u32(0)
    for four in nl.unroll(_HELD_BINS // 4):
        nl.store_4_words(_bins() + (four * THREADS + nl.thread_index()) * 4, zeros)


@nl.device_function
def _scan_bins() -> None:
    """Replace each count with the sum of those before it."""
    mine, counts, total = _bins() + nl.thread_index() * _HELD_BINS, _held_bins(), u32(0)
    for four in nl.unroll(_HELD_BINS // 4):
        words = nl.load_4_words(mine + 4 * four)
        for i in nl.unroll(4):
            counts[4 * four + i], total = total, u32(total + words[i])
    before = u32(nl.block_prefix_count(total, WARPS)[0] - total)
    for four in nl.unroll(_HELD_BINS // 4):
        at = counts + 4 * four
        a, b = u32(before + at[0]), u32(before + at[1])
        nl.store_4_words(mine + 4 * four, (a, b, u32(before + at[2]), u32(before + at[3])))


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
    def put_in_bins(row: Row, count: i32, sorting: Sorting) -> None:
        bits, indices = _held_integers(), _held_integers()
        keys, places_in_bins = _held_keys(), _held_integers()
        for held in nl.unroll(_HELD_KEYS):  # nothing waits for a load until all have been issued
            at = i32(held * THREADS + nl.thread_index())
            bits[held], indices[held] = load_token(row, at, count)
            keys[held] = places_in_bins[held] = 0  # unset, they would hold registers from the start
        _clear_bins()
        nl.sync_block()
        for held in nl.unroll(_HELD_KEYS):
            if held * THREADS + nl.thread_index() >= count:
                break
            keys[held] = key_from(row, bits[held], indices[held])
            places_in_bins[held] = nl.atomic_add(_bins() + sorting_bin(sorting, keys[held]), 1)
        nl.sync_block()
        _scan_bins()
        if nl.thread_index() < 4:
            _keys()[count + nl.thread_index()] = -1
        nl.sync_block()
        for held in nl.unroll(_HELD_KEYS):
            if held * THREADS + nl.thread_index() >= count:
                break
            start = _bins()[sorting_bin(sorting, keys[held])]
            _keys()[i32(start + places_in_bins[held])] = keys[held]
        nl.sync_block()

    @nl.device_function
    def sort(row: Row, work: Work, count: i32, sorting: Sorting) -> Pointer[i64]:
        if count <= _FEW:
            sort_few(row, count)
        else:
            put_in_bins(row, count, sorting)
            for at in nl.span(nl.thread_index(), count, THREADS):
                number = sorting_bin(sorting, _keys()[at])
                end = _bins()[number + 1] if number < SORTING_BINS - 1 else count
                _rank(_keys()[at], _bins()[number], end)
        nl.sync_block()
        return _candidates()

    return sort
