"""Listing a row's first k tokens, in order, while reading little of it again.

If the peaks of k groups of tokens reach a value, so do k tokens, and for a small k few others do.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32
from numbakern.sampling.narrowing import narrower
from numbakern.sampling.ordering import cut_above, cut_at
from numbakern.sampling.passes import Budget
from numbakern.sampling.rows import Row
from numbakern.sampling.weighting import Weighting

LONGEST_SHORTLIST = 1024
#: Room for the tokens that reach the bound. A list has a few spare slots after them.
MOST_GATHERED = 2 * LONGEST_SHORTLIST - 4
SORTING_BINS = 2048


class Listing(NamedTuple):
    """What a device provides. A group is one or more classes, as suits k, and its key is that of
    its peak at the last index of the peak's segment.
    """

    #: ``lowest_peak(row, work, k)`` among the groups with weight, or any that k groups reach.
    lowest_peak: Callable[..., Any]
    #: Tallies, as `narrower` takes them. Tokens come from the classes that were selected.
    tally_groups: Callable[..., Any]
    tally_tokens: Callable[..., Any]
    locate: Callable[..., Any]
    #: ``select(row, work, cut)`` notes the classes in which `cut` may keep a token.
    select: Callable[..., Any]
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
def _sorting_over(low: i64, peak: f32) -> Sorting:
    top, last_bin = cut_above(peak) - 1, i64(SORTING_BINS - 1)
    return Sorting(top, i32(nl.leading_zeros(last_bin) - nl.leading_zeros(top - low | last_bin)))


@nl.device_function
def sorting_bin(sorting: Sorting, key: i64) -> i32:
    return i32(min(u32(sorting.top - key >> sorting.shift), u32(SORTING_BINS - 1)))


@nl.device_function
def pick_of_four(a: f32, b: f32, c: f32, d: f32, uniform: f32) -> i32:
    """A list is drawn from four tokens at a time, and then among them. The choice has weight."""
    target, chosen = uniform * (a + b + c + d), i32(0)
    if (a <= target) & (b > f32(0)):
        chosen = i32(1)
    if (a + b <= target) & (c > f32(0)):
        chosen = i32(2)
    if (a + b + c <= target) & (d > f32(0)):
        chosen = i32(3)
    return chosen


def shortlister(weighting: Weighting, listing: Listing) -> Callable[..., Any]:
    """Make ``shortlist(row, work, peak, low, k)``.

    It points to the keys of the first k tokens that the cut `low` keeps, and gives their count.
    """
    lowest_peak, tally_groups, tally_tokens, locate, select, gather, sort = listing
    narrow_groups = narrower(weighting, tally_groups, locate)
    narrow_tokens = narrower(weighting, tally_tokens, locate)

    @nl.device_function
    def shortlist(row: Row, work: Any, peak: f32, low: i64, k: i32) -> tuple[Pointer[i64], i32]:
        budget, slack = Budget(k, f32(0)), i32(16 + (k >> 2))
        lowest = cut_at(lowest_peak(row, work, k))
        bound, groups = narrow_groups(row, work, peak, lowest, budget, slack)
        bound = max(bound, low) if groups >= k else low
        select(row, work, bound)
        is_narrowed = False
        while True:
            count = gather(row, work, bound)
            if count <= MOST_GATHERED or is_narrowed:
                break
            # The first tokens are crowded into few classes, as in a sorted or constant row.
            bound, is_narrowed = narrow_tokens(row, work, peak, bound, budget, slack)[0], True
        count = count if count <= MOST_GATHERED else i32(0)  # 0 if the row is being overwritten
        return sort(row, work, count, _sorting_over(bound, peak)), min(count, k)

    return shortlist
