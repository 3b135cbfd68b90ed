"""Top-k candidates on the CPU. A bucket is one lane of a split's groups."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u16
from numbakern.sampling.draw import NEGLIGIBLE
from numbakern.sampling.ordering import Budget, index_of, key_of, lowest_kept, value_of
from numbakern.sampling.philox import Uniforms
from numbakern.sampling.radix_select import Window
from numbakern.sampling.radix_select.cpu import (
    clear_bins,
    histogram_group,
    locate,
    make_token_histogram,
)
from numbakern.sampling.reduce.cpu import sum_of
from numbakern.sampling.rows import BUCKETS, GROUP, TILE, Row, residual, split_last, tiles_of
from numbakern.sampling.rows.cpu import Indices, Values, Work, make_tile_reader, reaches
from numbakern.sampling.settings import NO_TOKEN
from numbakern.sampling.steps import MAX_CANDIDATES, MAX_GATHERED
from numbakern.sampling.topk import (
    SORTING_BINS,
    Sorting,
    TopKSteps,
    make_find_candidates,
    pick_of_four,
    sorting_between,
    sorting_bin,
)
from numbakern.sampling.weighting import Weighting

#: More bins would take longer to clear and add up than they save in ranking.
_BINS_PER_KEY = 2
_candidate_weights = nl.local_array(f32, MAX_CANDIDATES)
_Keys = nl.Vec(i64, 4)
_bin_ends, _binned_keys = nl.local_array(u16, SORTING_BINS), nl.local_array(i64, MAX_GATHERED + 4)
_found_groups, _found_hits = nl.local_array(i32, TILE // GROUP), nl.local_array(i64, TILE // GROUP)


@nl.device_function
def _histogram_buckets(row: Row, work: Work, row_max: f32, budget: Budget, window: Window) -> None:
    clear_bins(work)
    for split in nl.span(0, row.splits, 1):
        if reaches(row, work, split, window.low):
            maxima = nl.load(Values, work.bucket_maxima + split * BUCKETS)
            last = split_last(row, split)
            histogram_group(work, window, maxima, nl.splat(Indices, last), nl.splat(Indices, 1))


@nl.device_function
def _select_no_buckets(row: Row, work: Work, cut: i64) -> None:
    """A bucket has a token in every group, so splits are all that a step can skip."""


@nl.device_function
def _rank(work: Work, keys: Pointer[i64], key: i64, start: i64, end: i64) -> None:
    """No key from `end` on is ahead, so reading past it is harmless."""
    place = start
    for first in nl.span(start, end, 4):
        place += nl.popcount(nl.lanes_to_bits(nl.load(_Keys, keys + first) > key))
    work.gathered[place] = key


@nl.device_function
def _sort(row: Row, work: Work, count: i32, sorting: Sorting) -> Pointer[i64]:
    """The bins span only what was gathered: a short row's bound is -inf, far below its values."""
    ends, binned, start, lowest = _bin_ends(), _binned_keys(), 0, sorting.top
    for at in nl.span(0, count, 1):
        lowest = min(lowest, work.gathered[at])
    sorting, bins = sorting_between(lowest, sorting.top), SORTING_BINS
    while bins > 2 * _BINS_PER_KEY * max(count, 1):
        sorting, bins = Sorting(sorting.top, i32(sorting.shift + 1)), bins >> 1
    for number in range(bins):
        ends[number] = 0
    for at in nl.span(0, count, 1):
        ends[min(sorting_bin(sorting, work.gathered[at]), bins - 1)] += 1
    for number in range(bins):
        ends[number], start = start, start + ends[number]
    for at in nl.span(0, count, 1):
        number = min(sorting_bin(sorting, work.gathered[at]), bins - 1)
        binned[ends[number]] = work.gathered[at]
        ends[number] += 1
    for at in range(count, count + 4):
        binned[at] = -1
    for at in nl.span(0, count, 1):
        number = min(sorting_bin(sorting, binned[at]), bins - 1)
        _rank(work, binned, binned[at], ends[number - 1] if number else 0, ends[number])
    return work.gathered


def make_top_k(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    read_whole, nothing = make_tile_reader(weighting, dtype).whole, weighting.nothing

    @nl.device_function
    def lowest_max(row: Row, work: Work, k: i32) -> f32:
        lowest, of_splits, weighed = nl.splat(Values, math.inf), f32(math.inf), 0
        for split in nl.span(0, row.splits, 1):
            maxima = nl.load(Values, work.bucket_maxima + split * BUCKETS)
            lowest = nl.at_most(nl.select(maxima > nothing, maxima, lowest), lowest)
            if work.split_maxima[split] > nothing:
                of_splits, weighed = nl.at_most(work.split_maxima[split], of_splits), weighed + 1
        return of_splits if weighed >= k else -nl.reduce_max(0 - lowest)

    @nl.device_function
    def gather_tile(row: Row, work: Work, tile: i64, cut: i64, count: i64) -> i64:
        """Groups with a hit are noted first, since a branch on each would often be mispredicted."""
        source, length = read_whole(row, work, tile)
        lowest = lowest_kept(cut, tile * TILE)
        groups = _found_groups()
        all_hits = _found_hits()
        found = 0
        for at in nl.span(0, length, GROUP):
            hits = nl.lanes_to_bits(
                nl.at_least(nl.load(Values, source + at), f32(nothing)) >= lowest
            )
            groups[found], all_hits[found] = at, hits
            found += hits != 0
        for number in nl.span(0, found, 1):
            hits = all_hits[number]
            while hits and count <= MAX_GATHERED:
                at, hits = groups[number] + nl.trailing_zeros(hits), hits & hits - 1
                key = key_of(nl.at_least(source[at], f32(nothing)), tile * TILE + at)
                work.gathered[count], count = key, count + (key >= cut)
        return count

    @nl.device_function
    def gather(row: Row, work: Work, cut: i64) -> i32:
        count = 0
        for split in nl.span(0, row.splits, 1):
            for tile in tiles_of(row, split):
                if count <= MAX_GATHERED and reaches(row, work, split, cut):
                    count = gather_tile(row, work, tile, cut, count)
        return i32(count)

    histogram_tokens = make_token_histogram(weighting, dtype)
    never_guess = nl.device_function(lambda row, work, low, k: 0)
    steps = TopKSteps(
        never_guess,
        lowest_max,
        _histogram_buckets,
        histogram_tokens,
        locate,
        _select_no_buckets,
        gather,
        _sort,
    )
    return make_find_candidates(weighting, steps)


@functools.cache
def make_candidate_steps(weighting: Weighting) -> tuple[Any, Any, Any]:
    """Make `draw_candidate`, `filter_candidates` and `candidates_cut`."""
    weight = weighting.weight

    @nl.device_function
    def weigh_candidates(row: Row, keys: Pointer[i64], count: i64, weights: Pointer[f32]) -> float:
        for rank in nl.span(0, count, 1):
            weights[rank] = value_of(keys[rank])
        row_max = weights[0]
        for at in nl.span(0, count, GROUP):
            nl.store(weights + at, weight(nl.load(Values, weights + at), row_max, row.scale))
        return sum_of(weights, count)

    @nl.device_function
    def keep(
        row: Row,
        keys: Pointer[i64],
        count: i32,
        floor: f32,
        top_p: f32,
        whole: f32,
        weights: Pointer[f32],
    ) -> tuple[i64, float]:
        """Give how many the filters keep, and their weight."""
        candidates_sum = f32(weigh_candidates(row, keys, count, weights))
        budget = top_p * (whole if whole else candidates_sum) if top_p < f32(1) else f32(math.inf)
        kept, total = 0, 0.0
        while kept < count and value_of(keys[kept]) >= floor and (kept == 0 or total < budget):
            kept, total = kept + 1, total + weights[kept]
        return kept, total

    @nl.device_function
    def filter_candidates(
        row: Row, keys: Pointer[i64], count: i32, floor: f32, top_p: f32, whole: f32
    ) -> tuple[i64, f32]:
        kept, total = keep(row, keys, count, floor, top_p, whole, _candidate_weights())
        return keys[max(kept - 1, 0)], f32(total)

    @nl.device_function
    def draw_candidate(
        row: Row,
        keys: Pointer[i64],
        count: i32,
        floor: f32,
        top_p: f32,
        whole: f32,
        uniforms: Uniforms,
        draft: nl.Floats,
    ) -> i32:
        weights = _candidate_weights()
        kept, total = keep(row, keys, count, floor, top_p, whole, weights)
        if nl.address_of(draft.data):
            inverse_sum = f32(1) / f32(total)
            for rank in nl.span(0, kept, 1):
                weights[rank] = residual(weights[rank], inverse_sum, draft, index_of(keys[rank]))
            total = sum_of(weights, kept)
        for rank in range(kept, kept + 3 & -4):
            weights[rank] = f32(0)
        before, first = 0.0, 0
        for rank in nl.span(0, kept, 4):
            four = sum_of(weights + rank, 4)
            if four > NEGLIGIBLE * total and before <= uniforms[0] * total:
                first = rank
            before += four
        at = weights + first
        chosen = first + pick_of_four(at[0], at[1], at[2], at[3], uniforms[1])
        return index_of(keys[chosen]) if total > 0 else i32(NO_TOKEN)

    @nl.device_function
    def candidates_cut(row: Row, work: Work, keys: Pointer[i64], count: i32) -> tuple[i64, f32]:
        return keys[max(count - 1, 0)], f32(
            weigh_candidates(row, keys, count, _candidate_weights())
        )

    return draw_candidate, filter_candidates, candidates_cut
