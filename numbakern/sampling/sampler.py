"""From a row and its settings to a token: the same steps, and uniforms, on both devices.

`reduce` reads the row once. With no filter, `draw` then picks a token. With a small top-k, `topk`
sorts the candidates, and the other filters read only those. Everything else goes to `rejection`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8
from numbakern.sampling.ordering import Budget, cut_above, index_of, top_p_budget
from numbakern.sampling.reduce import BROADCAST, BUCKET_MAXIMA, SKIPPING, SUMS
from numbakern.sampling.rejection import MAX_PROPOSALS, proposals_for
from numbakern.sampling.settings import NO_TOKEN, Draws, Request
from numbakern.sampling.steps import MAX_CANDIDATES, Steps
from numbakern.sampling.weighting import Weighting

#: A failed attempt about halves the weight, or better. Only a row being overwritten needs this.
_MAX_ATTEMPTS = 100


class Limits(NamedTuple):
    """What the filters keep of a reduced row: the tokens that pass all of these."""

    cut: i64
    floor: f32  # the lowest value
    whole: f32  # the weight that top-p measures, or 0 for that of the candidates
    budget: Budget


class Reduced(NamedTuple):
    """All that a draw needs of a row, besides `work`."""

    needs: i32
    row_max: f32  # `nothing` if this thread has nothing to draw
    limits: Limits
    candidates: Pointer[i64]
    candidate_count: i32


class Sampler(NamedTuple):
    #: ``limits_for(request, work, needs, row_max)``, after `reduce_row`.
    limits_for: Callable[..., Any]
    #: ``prepare(request, work)`` gives `Reduced`.
    prepare: Callable[..., Any]
    #: ``choose(request, work, reduced, draws, output)`` gives a token, and whether `work` is still
    #: fit for another draw.
    choose: Callable[..., Any]


@nl.device_function
def needs_of(request: Request) -> i32:
    if 0 < request.k <= MAX_CANDIDATES:
        return i32(BUCKET_MAXIMA | (SUMS if request.joint else 0))
    if (request.k > 0) | (request.top_p < f32(1)) | (request.min_p > f32(0)):
        return i32(SUMS | SKIPPING | BROADCAST)
    return i32(SUMS)


@functools.cache
def make_sampler(weighting: Weighting, steps: Steps) -> Sampler:
    reduce_row, sum_kept = steps.reduce_row, steps.sum_kept
    total_weight, draw = steps.total_weight, steps.draw
    attempt, exact_cut = steps.attempt, steps.exact_cut
    find_candidates, draw_candidate = steps.find_candidates, steps.draw_candidate
    nothing, min_p_floor = weighting.nothing, weighting.min_p_floor

    @nl.device_function
    def limits_for(request: Request, work: Any, needs: i32, row_max: f32) -> Limits:
        row, k, top_p, min_p, joint, _ = request
        cut, floor, whole, budget = cut_above(f32(nothing)), f32(nothing), f32(0), Budget(k, f32(0))
        if needs == SUMS or not row_max > f32(nothing):
            return Limits(cut, floor, whole, budget)
        if min_p > f32(0):
            floor = min_p_floor(min_p, row_max, row.scale)
        if joint:
            whole = total_weight(row, work)
        if needs & SKIPPING and top_p < f32(1):
            if k:  # an attempt takes one budget
                cut = exact_cut(row, work, row_max, cut, budget)[0]
                sum_kept(row, work, row_max, cut)
            whole = whole if joint else total_weight(row, work)
            budget = top_p_budget(whole, top_p)
        return Limits(cut, floor, whole, budget)

    @nl.device_function
    def prepare(request: Request, work: Any) -> Reduced:
        row, needs, candidates, count = request.row, needs_of(request), nl.cast(0, i64), i32(0)
        row_max = reduce_row(row, work, needs) if row.length else f32(nothing)
        limits = limits_for(request, work, needs, row_max)
        if needs & BUCKET_MAXIMA and row_max > f32(nothing):
            candidates, count = find_candidates(
                row, work, row_max, cut_above(f32(nothing)), request.k
            )
        return Reduced(needs, row_max, limits, candidates, count)

    @nl.device_function
    def choose(
        request: Request, work: Any, reduced: Reduced, draws: Draws, output: i64
    ) -> tuple[i32, bool]:
        needs, row_max, (cut, floor, whole, budget), candidates, count = reduced
        row, top_p, uniforms = request.row, request.top_p, request.first_uniforms
        if not row_max > f32(nothing):
            return i32(NO_TOKEN), True
        if needs == SUMS:
            return index_of(draw(row, work, row_max, cut_above(f32(nothing)), uniforms)), True
        if needs & BUCKET_MAXIMA:
            no_draft = nl.Floats(nl.cast(0, u8), i32(0))
            return draw_candidate(
                row, candidates, count, floor, top_p, whole, uniforms, no_draft
            ), True
        for first in nl.span(0, _MAX_ATTEMPTS * MAX_PROPOSALS, MAX_PROPOSALS):
            numbers = i32(first), i32(first + proposals_for(top_p))
            token, cut = attempt(row, work, row_max, cut, floor, budget, draws, output, numbers)
            if token != NO_TOKEN:
                return token, first == 0
        return i32(NO_TOKEN), False

    return Sampler(limits_for, prepare, choose)
