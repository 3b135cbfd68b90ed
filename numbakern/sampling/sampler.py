"""From a row and its settings to a token: the same steps, and uniforms, on both devices.

`reduce` reads the row once. With no filter, `draw` then picks a token. With a small top-k, `topk`
sorts the candidates, and the other filters read only those. Everything else goes to `rejection`.
"""

from collections.abc import Callable
from typing import Any

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import f32, i32, i64
from numbakern.sampling.ordering import Budget, cut_above, index_of, top_p_budget
from numbakern.sampling.reduce import BROADCAST, BUCKET_MAXIMA, SKIPPING, SUMS
from numbakern.sampling.rejection import MAX_PROPOSALS, proposals_for
from numbakern.sampling.settings import NO_TOKEN, Draws, Request
from numbakern.sampling.steps import MAX_CANDIDATES, Steps
from numbakern.sampling.weighting import Weighting

#: A failed attempt about halves the weight, or better. Only a row being overwritten needs this.
_MAX_ATTEMPTS = 100


def make_sample_row(weighting: Weighting, steps: Steps) -> Callable[..., Any]:
    """Make ``sample_row(request, work, draws, output)``."""
    reduce_row, sum_kept = steps.reduce_row, steps.sum_kept
    total_weight, draw = steps.total_weight, steps.draw
    attempt, exact_cut = steps.attempt, steps.exact_cut
    find_candidates, draw_candidate = steps.find_candidates, steps.draw_candidate
    nothing, min_p_floor = weighting.nothing, weighting.min_p_floor

    @nl.device_function
    def sample_row(request: Request, work: Any, draws: Draws, output: i64) -> i32:
        row, k, top_p, min_p, joint, first_uniforms = request
        needs, cut = SUMS, cut_above(f32(nothing))
        if 0 < k <= MAX_CANDIDATES:
            needs = BUCKET_MAXIMA | (SUMS if joint else 0)
        elif (k > 0) | (top_p < f32(1)) | (min_p > f32(0)):
            needs = SUMS | SKIPPING | BROADCAST
        row_max = reduce_row(row, work, i32(needs)) if row.length else f32(nothing)
        if not row_max > f32(nothing):
            return i32(NO_TOKEN)
        if needs == SUMS:
            return index_of(draw(row, work, row_max, cut, first_uniforms))

        floor = min_p_floor(min_p, row_max, row.scale) if min_p > f32(0) else f32(nothing)
        whole, budget = total_weight(row, work) if joint else f32(0), Budget(k, f32(0))
        if needs & BUCKET_MAXIMA:
            candidates, count = find_candidates(row, work, row_max, cut, k)
            return draw_candidate(row, candidates, count, floor, top_p, whole, first_uniforms)

        if top_p < f32(1):
            if k:  # an attempt takes one budget
                cut = exact_cut(row, work, row_max, cut, budget)[0]
                sum_kept(row, work, row_max, cut)
            budget = top_p_budget(whole if joint else total_weight(row, work), top_p)
        for first in nl.span(0, _MAX_ATTEMPTS * MAX_PROPOSALS, MAX_PROPOSALS):
            numbers = i32(first), i32(first + proposals_for(top_p))
            token, cut = attempt(row, work, row_max, cut, floor, budget, draws, output, numbers)
            if token != NO_TOKEN:
                break
        return token

    return sample_row
