"""The exact distribution that a row is drawn from, which the draw itself never needs."""

import math
from collections.abc import Callable
from typing import Any

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import f32, i32, i64
from numbakern.sampling.epilogue import AS_LOG_PROBABILITY, Epilogue, epilogue_for
from numbakern.sampling.ordering import PRECISE_AMOUNT, cut_above, cut_at
from numbakern.sampling.reduce import BUCKET_MAXIMA, SUMS
from numbakern.sampling.sampler import Reduced
from numbakern.sampling.settings import Request
from numbakern.sampling.steps import Steps
from numbakern.sampling.weighting import LOGITS


@nl.device_function
def with_candidates_if_greedy(request: Request) -> Request:
    """The first candidate is the same token, and needs no sums at the row's temperature."""
    row, k, top_p, min_p, joint, uniforms = request
    return Request(row, i32(1) if row.scale == f32(math.inf) else k, top_p, min_p, joint, uniforms)


def make_find_kept(steps: Steps) -> Callable[..., Any]:
    """Make ``find_kept(request, reduced, highest_cut, work)``, for logits.

    It keeps what `highest_cut` does, whatever rounding says. Only the threads that lead are sure
    to get it.
    """
    sum_kept, total_weight, weighed_cut = steps.sum_kept, steps.total_weight, steps.weighed_cut
    filter_candidates, sync = steps.filter_candidates, steps.sync
    nothing, min_p_floor = LOGITS.nothing, LOGITS.min_p_floor

    @nl.device_function
    def find_kept(request: Request, reduced: Reduced, highest_cut: i64, work: Any) -> Epilogue:
        row, top_p = request.row, request.top_p
        needs, row_max, (cut, floor, whole, budget), keys, count = reduced
        total, amount = f32(0), i32(0)
        if not row_max > f32(nothing):
            cut = cut_above(f32(math.inf))
        elif needs & BUCKET_MAXIMA:
            cut, total = filter_candidates(row, keys, count, floor, top_p, whole)
        elif needs == SUMS:
            total = total_weight(row, work)
        else:
            sync()
            if top_p < f32(1):  # lighter tokens hold under half of what it drops
                lightest = (f32(1) - top_p) * whole / f32(2 * row.length)
                floor = nl.at_least(min_p_floor(lightest, row_max, row.scale), floor)
            cut = max(cut, cut_at(floor))
            if budget.wanted:
                cut, amount = weighed_cut(row, work, row_max, cut, budget)
            # The amount may include ties that a top-k drops.
            if amount >= PRECISE_AMOUNT and cut <= highest_cut and not request.k:
                total = f32(amount) / budget.multiplier
            else:
                sum_kept(row, work, row_max, min(cut, highest_cut))
                total = total_weight(row, work)
        return epilogue_for(min(cut, highest_cut), AS_LOG_PROBABILITY, row_max, total)

    return find_kept
