"""A row's first k tokens in order, on both devices."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8
from numbakern.sampling.ordering import index_of, key_of
from numbakern.sampling.passes import CLASS_PEAKS, EVERYONE, SKIPPING, Budget, Passes
from numbakern.sampling.rows import Batch, Row, row_finder, storage, token_reader
from numbakern.sampling.shortlist import LONGEST_SHORTLIST
from numbakern.sampling.weighting import LOGITS


def _sorter(team: nl.ThreadGroup) -> Callable[..., Any]:
    """Make ``sort(keys, count)``, descending. Batcher's bitonic network needs no memory."""
    member, team_size, sync = team.rank, team.size, team.sync

    @nl.device_function
    def sort(keys: Pointer[i64], count: i32) -> None:
        run = 1
        while run < count:
            distance, flip = run, 2 * run - 1
            while distance:
                for pair in range(member(), count, team_size):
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


def ranker(dtype: np.dtype, passes: Passes, team: nl.ThreadGroup) -> Callable[..., Any]:
    """Make ``rank(batch, number, work, k, values, indices)``, whose outputs are [rows, k].

    `values` may be null. Beyond a shortlist's length, one team must have the row to itself.
    """
    survey, shortlist, exact_cut = passes.survey, passes.shortlist, passes.exact_cut
    row_at, read_token = row_finder(dtype), token_reader(LOGITS, dtype)
    member, team_size, sync = team.rank, team.size, team.sync
    counter, sort, stored = team.memory(i32, 1), _sorter(team), storage(dtype)[0]
    nothing, leads = LOGITS.nothing, passes.leads

    @nl.device_function
    def list_kept(row: Row, cut: i64, keys: Pointer[i64], k: i32) -> None:
        count = counter()
        if member() == 0:
            count[0] = 0
        sync()
        for index in range(member(), row.length, team_size):
            key = key_of(read_token(row, i32(index)), index)
            if key >= cut:
                position = nl.atomic_add(count, 1)
                if position < k:
                    keys[position] = key
        sync()

    @nl.device_function
    def rank(
        batch: Batch, number: i64, work: Any, k: i32, values: Pointer[u8], indices: Pointer[i64]
    ) -> None:
        row, indices = row_at(batch, number, f32(1)), indices + number * k
        is_short, everything = k <= LONGEST_SHORTLIST, key_of(f32(nothing), row.length - 1)
        peak = survey(row, work, i32(EVERYONE | (CLASS_PEAKS if is_short else SKIPPING)))
        if not leads():
            return
        if is_short:
            keys = shortlist(row, work, peak, everything, k)[0]
        else:
            keys = indices
            list_kept(row, exact_cut(row, work, peak, everything, Budget(k, f32(0)))[0], keys, k)
            sort(keys, k)
        for at in range(member(), k, team_size):
            indices[at] = index = min(index_of(keys[at]), row.length - 1)
            if nl.address_of(values):
                nl.cast(values, stored)[number * k + at] = nl.cast(row.values, stored)[index]

    return rank
