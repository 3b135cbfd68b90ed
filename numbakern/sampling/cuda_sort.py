"""Sorting the tokens that the leading block has gathered.

The survey's peaks are no longer needed, and their memory holds the lists. Its lower half has the
gathered tokens: first their indices, then their keys. The upper half has the bins and the result.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime.cuda.collectives import running_count
from numbakern.runtime.cuda.ptx import load_4_words, store_4_words, sync_block, thread_number
from numbakern.runtime.language import (
    Pointer,
    at_least,
    atomic_add,
    cast,
    f32,
    helper,
    i32,
    i64,
    local_array,
    u32,
)
from numbakern.runtime.unrolling import span, unroll
from numbakern.sampling.cuda_strips import THREADS, WARPS, Work, survey_peaks
from numbakern.sampling.ordering import key_of
from numbakern.sampling.rows import Row, storage
from numbakern.sampling.shortlist import (
    LONGEST_SHORTLIST,
    MOST_GATHERED,
    SORTING_BINS,
    Sorting,
    sorting_bin,
)
from numbakern.sampling.weighting import Weighting

#: A list this short is ranked without bins.
_FEW = 32
_HELD_KEYS, _HELD_BINS = -(-MOST_GATHERED // THREADS), SORTING_BINS // THREADS
_held_keys, _held_bins = local_array(i64, _HELD_KEYS), local_array(u32, _HELD_BINS)
_held_integers = local_array(i32, _HELD_KEYS)


@helper
def gathered_indices() -> Pointer[i32]:
    return cast(survey_peaks(), i32)


@helper
def _keys() -> Pointer[i64]:
    return cast(survey_peaks(), i64)


@helper
def _bins() -> Pointer[i32]:
    return cast(_keys() + _HELD_KEYS * THREADS, i32)


@helper
def _shortlist() -> Pointer[i64]:
    return cast(_bins() + SORTING_BINS, i64)


@helper
def _clear_bins() -> None:
    zeros = u32(0), u32(0), u32(0), u32(0)
    for four in unroll(_HELD_BINS // 4):
        store_4_words(_bins() + (four * THREADS + thread_number()) * 4, zeros)


@helper
def _scan_bins() -> None:
    """Replace each count with the sum of those before it."""
    mine, counts, total = _bins() + thread_number() * _HELD_BINS, _held_bins(), u32(0)
    for four in unroll(_HELD_BINS // 4):
        words = load_4_words(mine + 4 * four)
        for i in unroll(4):
            counts[4 * four + i], total = total, u32(total + words[i])
    before = u32(running_count(total, WARPS)[0] - total)
    for four in unroll(_HELD_BINS // 4):
        at = counts + 4 * four
        a, b = u32(before + at[0]), u32(before + at[1])
        store_4_words(mine + 4 * four, (a, b, u32(before + at[2]), u32(before + at[3])))


@helper
def _rank(key: i64, start: i32, end: i32) -> None:
    """Keys before `start` are all ahead, and none from `end` on is, so reading past is harmless."""
    place = i32(start & -4)
    for first in span(place, end, 4):
        for two in unroll(2):
            a, b, c, d = load_4_words(_keys() + (first + 2 * two))
            place = i32(place + (i64(b) << 32 | a > key) + (i64(d) << 32 | c > key))
    if place < LONGEST_SHORTLIST:
        _shortlist()[place] = key


def sorter(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    (stored, widen), nothing = storage(dtype), weighting.nothing

    @helper
    def load_token(row: Row, at: i32, count: i32) -> tuple[Any, i32]:
        """Its stored bits, and its index."""
        index = gathered_indices()[at] if at < count else i32(0)
        return cast(row.values, stored)[index], index

    @helper
    def key_from(bits: Any, index: i32) -> i64:
        return key_of(at_least(widen(bits), f32(nothing)), index)

    @helper
    def sort_few(row: Row, count: i32) -> None:
        key = key_from(*load_token(row, thread_number(), count))
        sync_block()
        _keys()[thread_number()] = key if thread_number() < count else -1
        sync_block()
        if thread_number() < count:
            _rank(key, i32(0), count)

    @helper
    def put_in_bins(row: Row, count: i32, sorting: Sorting) -> None:
        bits, indices = _held_integers(), _held_integers()
        keys, places_in_bins = _held_keys(), _held_integers()
        for held in unroll(_HELD_KEYS):  # nothing waits for a load until all have been issued
            at = i32(held * THREADS + thread_number())
            bits[held], indices[held] = load_token(row, at, count)
            keys[held] = places_in_bins[held] = 0  # unset, they would hold registers from the start
        _clear_bins()
        sync_block()
        for held in unroll(_HELD_KEYS):
            if held * THREADS + thread_number() >= count:
                break
            keys[held] = key_from(bits[held], indices[held])
            places_in_bins[held] = atomic_add(_bins() + sorting_bin(sorting, keys[held]), 1)
        sync_block()
        _scan_bins()
        if thread_number() < 4:
            _keys()[count + thread_number()] = -1
        sync_block()
        for held in unroll(_HELD_KEYS):
            if held * THREADS + thread_number() >= count:
                break
            start = _bins()[sorting_bin(sorting, keys[held])]
            _keys()[i32(start + places_in_bins[held])] = keys[held]
        sync_block()

    @helper
    def sort(row: Row, work: Work, count: i32, sorting: Sorting) -> Pointer[i64]:
        if count <= _FEW:
            sort_few(row, count)
        else:
            put_in_bins(row, count, sorting)
            for at in span(thread_number(), count, THREADS):
                number = sorting_bin(sorting, _keys()[at])
                end = _bins()[number + 1] if number < SORTING_BINS - 1 else count
                _rank(_keys()[at], _bins()[number], end)
        sync_block()
        return _shortlist()

    return sort
