"""Judging a draft token against a row of logits, on both devices. Each row leaves a `Summary`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32
from numbakern.sampling.adjustments import Adjustments, Place, make_read_adjusted, place_of
from numbakern.sampling.ordering import cut_above, key_of
from numbakern.sampling.reduce import BUCKET_MAXIMA, SKIPPING
from numbakern.sampling.rows import Batch, Kept, make_read_token
from numbakern.sampling.sampler import Reduced, make_sampler
from numbakern.sampling.scores.kept import make_find_kept, with_candidates_if_greedy
from numbakern.sampling.scores.summary import (
    ACCEPTED,
    NO_VERDICT,
    REJECTED,
    REPLACED,
    Summary,
    write_summary,
)
from numbakern.sampling.settings import NO_TOKEN, VERIFYING, Draws, Filters, Request, uniforms_for
from numbakern.sampling.speculative import DraftProbabilities, chance_to_beat, draft_row
from numbakern.sampling.steps import Steps
from numbakern.sampling.weighting import LOGITS

#: More than two sums of the same weights do, in proportion.
_SUMS_DIFFER_BY = 2.0**-12


@nl.device_function
def _draft_token(batch: Batch, adjustments: Adjustments, place: Place, output: i64) -> i32:
    """The one that the row judges, or `NO_TOKEN`."""
    if output + 1 == (place.settings + 1) * adjustments.positions:
        return i32(NO_TOKEN)
    token = nl.read_integer(adjustments.draft_ids, output - place.settings)
    return i32(token if 0 <= token < batch.vocabulary else NO_TOKEN)


def make_judge_row(dtype: np.dtype, steps: Steps, threads: nl.ThreadGroup) -> Callable[..., Any]:
    """Make ``judge_row(batch, filters, draws, adjustments, drafts, summaries, output, work)``."""
    total_weight, fits, draw_candidate = steps.total_weight, steps.fits, steps.draw_candidate
    leads, goes_on, thread_rank = steps.leads, steps.goes_on, threads.rank
    (_, prepare, choose), find_kept = make_sampler(LOGITS, steps), make_find_kept(steps)
    read_adjusted, read_token = make_read_adjusted(LOGITS, dtype), make_read_token(LOGITS, dtype)
    nothing, weight = LOGITS.nothing, LOGITS.weight

    @nl.device_function
    def surely_accepts(
        request: Request, reduced: Reduced, value: f32, token: i32, to_beat: f32, work: Any
    ) -> bool:
        """Without finding the cut. Top-p passes its share by at most a kept token's weight."""
        needs, row_max, (cut, floor, _, budget), _, _ = reduced
        row, key = request.row, key_of(value, token)
        if not (needs & SKIPPING and row_max > f32(nothing) and value >= floor and key >= cut):
            return False
        own, most = weight(value, row_max, row.scale), total_weight(row, work)
        if budget.multiplier:
            most = nl.at_most(f32(budget.wanted) / budget.multiplier + own, most)
        if not to_beat < own / (most * f32(1 + _SUMS_DIFFER_BY)):
            return False
        return fits(row, work, row_max, key + 1, budget)

    @nl.device_function
    def judge_row(
        batch: Batch,
        filters: Filters,
        draws: Draws,
        adjustments: Adjustments,
        drafts: DraftProbabilities,
        summaries: Pointer[i64],
        output: i64,
        work: Any,
    ) -> None:
        cap, _, _, ids, positions = adjustments  # a kernel then has no code for patches
        adjustments = Adjustments(cap, nl.cast(0, u32), 0, ids, positions)
        place = place_of(batch, draws, adjustments, output)
        request = read_adjusted(batch, filters, adjustments, place, output)
        request = with_candidates_if_greedy(request)
        row, token = request.row, _draft_token(batch, adjustments, place, output)
        reduced = prepare(request, work)
        if not goes_on(work):
            return
        needs, row_max, (_, floor, whole, _), keys, count = reduced
        kept, verdict = Kept(0, f32(0), f32(0)), NO_VERDICT
        if token != NO_TOKEN and row_max > f32(nothing):
            draft, value = draft_row(drafts, output - place.settings), read_token(row, token)
            to_beat = chance_to_beat(uniforms_for(place.draws, output, VERIFYING)[0], draft, token)
            verdict = ACCEPTED
            if not surely_accepts(request, reduced, value, token, to_beat, work):
                found = find_kept(request, reduced, cut_above(f32(math.inf)), work)
                kept = Kept(found.cut, found.row_max, found.inverse_sum)
                chance = weight(value, kept.row_max, row.scale) * kept.inverse_sum
                if not (key_of(value, token) >= kept.cut and to_beat < chance):
                    verdict = REJECTED
            if verdict == REJECTED and needs & BUCKET_MAXIMA:
                top_p, uniforms = request.top_p, request.first_uniforms
                token = draw_candidate(row, keys, count, floor, top_p, whole, uniforms, draft)
                verdict = REJECTED if token == NO_TOKEN else REPLACED
        else:
            token = choose(request, work, reduced, place.draws, output)[0]
        if leads() and thread_rank() == 0:
            summary = Summary(kept, row.scale, row.softcap, token, i32(verdict))
            write_summary(summaries, output, summary)

    return judge_row
