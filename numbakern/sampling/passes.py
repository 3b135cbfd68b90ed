"""What each device provides, so that the rules can be written once for both.

Every function takes a row and `work`, the device's own state, which holds a mass for each segment.
On a GPU many threads call a pass together, and they all get its result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import f32, i32

#: The result for a row with nothing to draw.
NO_TOKEN = -1

#: What the passes after a survey need of it: the segments' masses, for `mass` and the draws; the
#: classes' peaks, for `shortlist`; or peaks that let `weigh`, `attempt` and `exact_cut` skip
#: tokens. The last two exclude each other.
MASSES, CLASS_PEAKS, SKIPPING = 1, 2, 4
#: Without this need, the threads that have no more to do are told that the row is empty.
EVERYONE = 8

#: A random draw passes over an entry with less than this share, whose tokens might all underflow.
NEGLIGIBLE = 2.0**-33
#: `attempt` draws at most this many candidates.
MOST_CANDIDATES = 32


class Budget(NamedTuple):
    """A filter keeps tokens while those ahead of them add up to less than `wanted`.

    A token adds its weight times `scale`, in whole numbers so that sums have no order. With a scale
    of 0 it adds 1, which makes the filter top-k.
    """

    wanted: i32
    scale: f32


@nl.device_function
def share_of(mass: f32, top_p: f32) -> Budget:
    """The scale is a power of two, which is exact, and brings `mass` just below 2**30."""
    scale = nl.bits_to_float((2 * 127 + 29 - (nl.float_bits(mass) >> 23)) << 23)
    exact = top_p * mass * scale
    whole = i32(exact)
    return Budget(max(i32(whole + (f32(whole) < exact)), i32(1)), scale)


class Passes(NamedTuple):
    #: ``survey(row, work, needs)`` reads every token, and gives the row's peak.
    survey: Callable[..., Any]
    #: ``weigh(row, work, peak, cut)`` replaces the masses with those of what `cut` keeps.
    weigh: Callable[..., Any]
    #: ``mass(row, work)`` is the sum of the masses.
    mass: Callable[..., Any]
    #: ``draw(row, work, peak, cut, uniforms)`` gives the key of a token, by the masses.
    draw: Callable[..., Any]
    #: ``seek(row, work, peak, target)`` gives the key of the last token with weight that has at
    #: most `target` of the mass before it in the row.
    seek: Callable[..., Any]
    #: ``attempt(row, work, peak, cut, floor, budget, draws, output, numbers)`` draws a candidate
    #: for each of `numbers`, and gives the index of the first that reaches the value `floor` and
    #: fits the budget, if it is not 0. Failing that, it gives `NO_TOKEN` and a cut that drops all
    #: the candidates, which it has weighed.
    attempt: Callable[..., Any]
    #: ``exact_cut(row, work, peak, low, budget)`` gives the budget's cut, if that is above `low`,
    #: and the amount that it keeps. For logits, the budget must count.
    exact_cut: Callable[..., Any]
    #: See `shortlist.shortlister`.
    shortlist: Callable[..., Any]
    #: ``pick_listed(row, listed, count, floor, top_p, whole, uniforms)`` draws an index from sorted
    #: keys. Top-p measures the mass `whole`, or the list's own if that is 0.
    pick_listed: Callable[..., Any]
    #: ``listed_cut(row, work, listed, count)`` gives everyone the last key of a shortlist and the
    #: list's mass. Only the threads that lead need to pass the list.
    listed_cut: Callable[..., Any]
    #: ``leads()`` tells whether this thread is among those that finish a row, and make shortlists.
    leads: Callable[..., Any]
    #: ``rewrite(row, work, rule, target, start)`` writes the row at `start`: see `rewriting.Rule`.
    rewrite: Callable[..., Any]
