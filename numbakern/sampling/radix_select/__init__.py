"""Radix select: a budget's exact cut, without sorting.

A histogram of counts or fixed-point weights covers a window of keys. The bin in which the budget
runs out becomes the next window.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Lanes, f32, i32, i64, u32
from numbakern.sampling.ordering import (
    INDEX_BITS,
    LAST_INDEX,
    Budget,
    cut_above,
    index_of,
    key_at_ordinal,
    ordinal_in,
    value_of,
)
from numbakern.sampling.rows import Row
from numbakern.sampling.steps import BIN_BITS, BINS
from numbakern.sampling.weighting import Weighting

U32_MAX, _WIDEST_WITH_MARGIN = 0xFFFFFFFF, 0xF0000000
#: 2**16 over the golden ratio, whose multiples spread evenly.
_FIBONACCI_HASH_16 = 40503


class Window(NamedTuple):
    """The tokens whose *distance* from the window's first is at most `width`.

    A distance counts ordinals, or in a window of ties, indices. It is unsigned, so that tokens
    ahead of the window are far away too. Bin 0 has distance 0 alone, so one histogram tells a
    constant row.
    """

    low: i64  # a cut. A window of several ordinals also takes in the ties that it drops.
    top: i32  # an ordinal
    of_ties: bool
    first: i32  # an index, in a window of ties
    width: u32
    shift: u32  # the other bins each have ``1 << shift`` distances


@nl.device_function
def _window_over(row: Row, low: i64, high: i64) -> Window:
    top, first, width = ordinal_in(high), i32(0), u32(ordinal_in(high) - ordinal_in(low))
    of_ties = width == 0
    if of_ties:
        first = index_of(high)
        width = u32(max(min(index_of(low), i32(row.length - 1)) - first, 0))
    # The margin is for bin 0. The widest window, between the infinities, fits without it.
    roomy = u32(min(width, u32(_WIDEST_WITH_MARGIN)) + (width >> BIN_BITS - 1) | BINS - 1)
    return Window(low, top, of_ties, first, width, u32(32 - BIN_BITS - nl.leading_zeros(roomy)))


@nl.device_function
def distance_in(window: Window, ordinal: i32, index: i32) -> u32:
    """Arithmetic serves both kinds of window, where a choice would take longer on a GPU."""
    most, stride = (u32(1), u32(2 << INDEX_BITS)) if window.of_ties else (u32(U32_MAX), u32(1))
    return u32(
        min(u32(window.top - ordinal), most) * stride + index * window.of_ties - window.first
    )


@nl.device_function
def bin_of(window: Window, distance: u32) -> i32:
    return i32(u32(distance + (u32(1) << window.shift) - 1) >> window.shift)


@nl.device_function
def _edges_of(window: Window, number: i32) -> tuple[i64, i64]:
    """The lowest and highest key of a bin."""
    near = u32(u32(number - 1 << window.shift) + 1) if number else u32(0)
    far = min(u32(number << window.shift), window.width)
    if window.of_ties:
        first = key_at_ordinal(window.top, window.first)
        return first - far, first - near
    low = key_at_ordinal(i32(window.top - far), LAST_INDEX)
    return max(low, window.low), key_at_ordinal(i32(window.top - near), 0)


@nl.device_function
def dithered(scaled_weight: Lanes, index: Lanes) -> Lanes:
    """Plus a fraction by the index, so that cutting many equal weights to integers is unbiased."""
    return nl.fma(nl.to_float(index * _FIBONACCI_HASH_16 & 0xFFFF), f32(2.0**-16), scaled_weight)


@nl.device_function
def _all_from(row: Row, work: Any, row_max: f32, low: i64, budget: Budget) -> tuple[i64, i64, i32]:
    return low, cut_above(row_max) - 1, i32(0)


def make_radix_select(
    weighting: Weighting,
    histogram: Callable[..., Any],
    locate: Callable[..., Any],
    bracket: Callable[..., Any] = _all_from,
) -> Any:
    """Make ``radix_select(row, work, row_max, low, budget, slack)``.

    It gives a cut at or above `low`, and the amount that the cut keeps. That reaches the budget if
    `low` does, and would not without its last token and `slack` more.

    ``histogram(row, work, row_max, budget, window)`` adds up each bin. ``locate(work, wanted)``
    gives the sum of all bins, the first at which the running sum reaches `wanted`, and the running
    sum before and after that bin. ``bracket(row, work, row_max, low, budget)`` gives the first
    window's lowest and highest key, and the amount ahead of it.
    """
    weight = weighting.weight

    @nl.device_function
    def radix_select(
        row: Row, work: Any, row_max: f32, low: i64, budget: Budget, slack: i32
    ) -> tuple[i64, i32]:
        (low, high, ahead), kept = bracket(row, work, row_max, low, budget), i32(0)
        while low <= high:
            window = _window_over(row, low, high)
            histogram(row, work, row_max, budget, window)
            whole, found, before, after = locate(work, i32(budget.wanted - ahead))
            if i32(ahead + whole - slack) <= budget.wanted:
                return low, i32(ahead + whole)
            low, high = _edges_of(window, found)
            ahead, kept = i32(ahead + before), i32(ahead + after)
            lightest = weight(value_of(low), row_max, row.scale) if budget.multiplier else f32(0)
            spare = i32(slack + max(i32(lightest * budget.multiplier), i32(1)))
            if low == high or i32(kept - spare) < budget.wanted:
                break
        return low, kept

    return radix_select
