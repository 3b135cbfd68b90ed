"""Top-k candidates: a row's first k tokens in order, while reading little of it again.

If the maxima of k buckets reach a value, so do k tokens, and for a small k few others do. So radix
select bounds the k-th maximum, and the tokens that reach the bound are gathered and sorted.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32
from numbakern.sampling.ordering import Budget, cut_above, cut_at
from numbakern.sampling.radix_select import make_radix_select
from numbakern.sampling.rows import Row
from numbakern.sampling.steps import MAX_GATHERED
from numbakern.sampling.weighting import Weighting

#: The bound may let through this many tokens too many, and a quarter of k.
_LEAST_SLACK = 16
SORTING_BINS = 2048


class TopKSteps(NamedTuple):
    """What a device provides.

    A bucket's key is that of its maximum at the last index of the maximum's split.
    """

    #: ``select_by_guess(row, work, low, k)`` may save the radix select. It gives 0, or a cut that
    #: is `low` or that k buckets reach, for which it has done `select_buckets`.
    select_by_guess: Callable[..., Any]
    #: ``lowest_max(row, work, k)`` among the buckets with weight, or any that k buckets reach.
    lowest_max: Callable[..., Any]
    #: Histograms, as `make_radix_select` takes them. Tokens come from the buckets that were
    #: selected.
    histogram_buckets: Callable[..., Any]
    histogram_tokens: Callable[..., Any]
    locate: Callable[..., Any]
    #: ``select_buckets(row, work, cut)`` notes the buckets in which `cut` may keep a token.
    select_buckets: Callable[..., Any]
    #: ``gather(row, work, cut)`` lists what `cut` keeps, and perhaps a few ties more. It gives the
    #: count, or any that overflows.
    gather: Callable[..., Any]
    #: ``sort(row, work, count, sorting)`` points to the highest of the gathered keys, descending.
    #: Keys go into bins, and each then counts those ahead of it in its own.
    sort: Callable[..., Any]


class Sorting(NamedTuple):
    """Bins of ``1 << shift`` keys, counting down from `top`."""

    top: i64
    shift: i32


@nl.device_function
def sorting_between(low: i64, top: i64) -> Sorting:
    last_bin = i64(SORTING_BINS - 1)
    return Sorting(top, i32(nl.leading_zeros(last_bin) - nl.leading_zeros(top - low | last_bin)))


@nl.device_function
def sorting_bin(sorting: Sorting, key: i64) -> i32:
    return i32(min(u32(sorting.top - key >> sorting.shift), u32(SORTING_BINS - 1)))


@nl.device_function
def pick_of_four(a: f32, b: f32, c: f32, d: f32, uniform: f32) -> i32:
    """A draw picks four candidates, and then one of those. The choice has weight."""
    target, chosen = uniform * (a + b + c + d), i32(0)
    if (a <= target) & (b > f32(0)):
        chosen = i32(1)
    if (a + b <= target) & (c > f32(0)):
        chosen = i32(2)
    if (a + b + c <= target) & (d > f32(0)):
        chosen = i32(3)
    return chosen


def make_find_candidates(weighting: Weighting, steps: TopKSteps) -> Callable[..., Any]:
    """Make ``find_candidates(row, work, row_max, low, k)``.

    It points to the keys of the first k tokens that the cut `low` keeps, and gives their count.
    """
    select_by_guess, lowest_max, histogram_buckets, histogram_tokens, locate, *others = steps
    select_buckets, gather, sort = others
    bound_by_buckets = make_radix_select(weighting, histogram_buckets, locate)
    bound_by_tokens = make_radix_select(weighting, histogram_tokens, locate)

    @nl.device_function
    def find_candidates(
        row: Row, work: Any, row_max: f32, low: i64, k: i32
    ) -> tuple[Pointer[i64], i32]:
        budget, slack = Budget(k, f32(0)), i32(_LEAST_SLACK + (k >> 2))
        bound = select_by_guess(row, work, low, k)
        if not bound:
            lowest = cut_at(lowest_max(row, work, k))
            bound, buckets = bound_by_buckets(row, work, row_max, lowest, budget, slack)
            bound = max(bound, low) if buckets >= k else low
            select_buckets(row, work, bound)
        is_refined = False
        while True:
            count = gather(row, work, bound)
            if count <= MAX_GATHERED or is_refined:
                break
            # The first tokens are crowded into few buckets, as in a sorted or constant row.
            bound = bound_by_tokens(row, work, row_max, bound, budget, slack)[0]
            is_refined = True
        count = count if count <= MAX_GATHERED else i32(0)  # 0 if the row is being overwritten
        sorting = sorting_between(bound, cut_above(row_max) - 1)
        return sort(row, work, count, sorting), min(count, k)

    return find_candidates
