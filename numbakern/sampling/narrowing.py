"""Finding a budget's cut, by narrowing a window of keys with histograms."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Lanes, f32, i32, i64, u32
from numbakern.sampling.ordering import (
    INDEX_BITS,
    LAST_INDEX,
    cut_above,
    index_of,
    key_at_level,
    level_in,
    value_of,
)
from numbakern.sampling.passes import Budget
from numbakern.sampling.rows import Row
from numbakern.sampling.weighting import Weighting

_BIN_BITS = 8
BINS = 1 << _BIN_BITS


class Window(NamedTuple):
    """The tokens whose *distance* from the window's first is at most `width`.

    A distance counts levels, or in a window of ties, indices. It is unsigned, so that tokens ahead
    of the window are far away too. Bin 0 has distance 0 alone, so one tally tells a constant row.
    """

    low: i64  # a cut. A window of several levels also takes in the ties that it drops.
    top: i32  # a level
    of_ties: bool
    first: i32  # an index, in a window of ties
    width: u32
    shift: u32  # the other bins each have ``1 << shift`` distances


@nl.device_function
def _window_over(row: Row, low: i64, high: i64) -> Window:
    top, first, width = level_in(high), i32(0), u32(level_in(high) - level_in(low))
    of_ties = width == 0
    if of_ties:
        first = index_of(high)
        width = u32(max(min(index_of(low), i32(row.length - 1)) - first, 0))
    # The margin is for bin 0. The widest window, between the infinities, fits without it.
    roomy = u32(min(width, u32(0xF0000000)) + (width >> _BIN_BITS - 1) | BINS - 1)
    return Window(low, top, of_ties, first, width, u32(32 - _BIN_BITS - nl.leading_zeros(roomy)))


@nl.device_function
def distance_in(window: Window, level: i32, index: i32) -> u32:
    """Arithmetic serves both kinds of window, where a choice would take longer on a GPU."""
    most, stride = (u32(1), u32(2 << INDEX_BITS)) if window.of_ties else (u32(0xFFFFFFFF), u32(1))
    return u32(min(u32(window.top - level), most) * stride + index * window.of_ties - window.first)


@nl.device_function
def bin_of(window: Window, distance: u32) -> i32:
    return i32(u32(distance + (u32(1) << window.shift) - 1) >> window.shift)


@nl.device_function
def _edges_of(window: Window, number: i32) -> tuple[i64, i64]:
    """The lowest and highest key of a bin."""
    near = u32(u32(number - 1 << window.shift) + 1) if number else u32(0)
    far = min(u32(number << window.shift), window.width)
    if window.of_ties:
        first = key_at_level(window.top, window.first)
        return first - far, first - near
    low = key_at_level(i32(window.top - far), LAST_INDEX)
    return max(low, window.low), key_at_level(i32(window.top - near), 0)


@nl.device_function
def dithered(scaled_weight: Lanes, index: Lanes) -> Lanes:
    """Plus a fraction by the index, so that cutting many equal weights to integers is unbiased."""
    return nl.fma(nl.to_float(index * 40503 & 0xFFFF), f32(2.0**-16), scaled_weight)


def narrower(weighting: Weighting, tally: Callable[..., Any], locate: Callable[..., Any]) -> Any:
    """Make ``narrow(row, work, peak, low, budget, slack)``.

    It gives a cut at or above `low`, and the amount that the cut keeps. That reaches the budget if
    `low` does, and would not without its last token and `slack` more.

    ``tally(row, work, peak, budget, window)`` adds up each bin. ``locate(work, wanted)`` gives
    the sum of all bins, the first at which the running sum reaches `wanted`, and the running sum
    before and after that bin.
    """
    weight = weighting.weight

    @nl.device_function
    def narrow(
        row: Row, work: Any, peak: f32, low: i64, budget: Budget, slack: i32
    ) -> tuple[i64, i32]:
        high, ahead, kept = cut_above(peak) - 1, i32(0), i32(0)
        while low <= high:
            window = _window_over(row, low, high)
            tally(row, work, peak, budget, window)
            whole, found, before, after = locate(work, i32(budget.wanted - ahead))
            if i32(ahead + whole - slack) <= budget.wanted:
                return low, i32(ahead + whole)
            low, high = _edges_of(window, found)
            ahead, kept = i32(ahead + before), i32(ahead + after)
            lightest = weight(value_of(low), peak, row.sharpness) if budget.scale else f32(0)
            spare = i32(slack + max(i32(lightest * budget.scale), i32(1)))
            if low == high or i32(kept - spare) < budget.wanted:
                break
        return low, kept

    return narrow
