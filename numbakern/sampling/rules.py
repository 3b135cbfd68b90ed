"""From a row and its settings to a token: the same steps, and uniforms, on both devices.

With a small top-k, the kept tokens are listed and sorted, and the other filters read the list.
Everything else is rejection: draw a few candidates from a prefix of the ordering that contains the
kept tokens, and take the first that passes every filter. It is then in proportion to its weight
among those kept. One pass over the row judges all the candidates, and if they all fail, the prefix
shrinks to the tokens ahead of them.
"""

from collections.abc import Callable
from typing import Any

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import f32, i32, i64
from numbakern.sampling.ordering import cut_above, index_of
from numbakern.sampling.passes import (
    CLASS_PEAKS,
    EVERYONE,
    MASSES,
    MOST_CANDIDATES,
    NO_TOKEN,
    SKIPPING,
    Budget,
    Passes,
    share_of,
)
from numbakern.sampling.plan import Draws, Plan
from numbakern.sampling.shortlist import LONGEST_SHORTLIST
from numbakern.sampling.weighting import Weighting

#: A failed attempt about halves the mass, or better. Only a row being overwritten lasts this long.
_MOST_ATTEMPTS = 100


@nl.device_function
def _candidates_for(top_p: f32) -> i32:
    """Enough that about one attempt in a hundred fails. Other filters keep an unknown share."""
    if top_p < f32(1):
        return i32(nl.at_most(f32(4.5) / top_p - f32(2), f32(MOST_CANDIDATES)))
    return i32(16)


def token_chooser(weighting: Weighting, passes: Passes) -> Callable[..., Any]:
    """Make ``choose_token(plan, work, draws, output)``."""
    survey, weigh, mass, draw = passes.survey, passes.weigh, passes.mass, passes.draw
    attempt, exact_cut = passes.attempt, passes.exact_cut
    shortlist, pick_listed = passes.shortlist, passes.pick_listed
    nothing, min_p_floor = weighting.nothing, weighting.min_p_floor

    @nl.device_function
    def choose_token(plan: Plan, work: Any, draws: Draws, output: i64) -> i32:
        row, k, top_p, min_p, joint, first_uniforms = plan
        needs, cut = MASSES, cut_above(f32(nothing))
        if 0 < k <= LONGEST_SHORTLIST:
            needs = CLASS_PEAKS | (MASSES if joint else 0)
        elif (k > 0) | (top_p < f32(1)) | (min_p > f32(0)):
            needs = MASSES | SKIPPING | EVERYONE
        peak = survey(row, work, i32(needs)) if row.length else f32(nothing)
        if not peak > f32(nothing):
            return i32(NO_TOKEN)
        if needs == MASSES:
            return index_of(draw(row, work, peak, cut, first_uniforms))

        floor = min_p_floor(min_p, peak, row.sharpness) if min_p > f32(0) else f32(nothing)
        whole, budget = mass(row, work) if joint else f32(0), Budget(k, f32(0))
        if needs & CLASS_PEAKS:
            listed, count = shortlist(row, work, peak, cut, k)
            return pick_listed(row, listed, count, floor, top_p, whole, first_uniforms)

        if top_p < f32(1):
            if k:  # an attempt takes one budget
                cut = exact_cut(row, work, peak, cut, budget)[0]
                weigh(row, work, peak, cut)
            budget = share_of(whole if joint else mass(row, work), top_p)
        for first in nl.span(0, _MOST_ATTEMPTS * MOST_CANDIDATES, MOST_CANDIDATES):
            numbers = i32(first), i32(first + _candidates_for(top_p))
            token, cut = attempt(row, work, peak, cut, floor, budget, draws, output, numbers)
            if token != NO_TOKEN:
                break
        return token

    return choose_token
