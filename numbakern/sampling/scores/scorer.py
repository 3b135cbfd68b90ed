"""Drawing and scoring in the same passes, on both devices.

Scores are those of the *scored* row: the logits as given, or else the row that is drawn from. One
reduction serves both if they have the same values and need sums at one temperature only. Its
candidates then hold the first n tokens, the top-k draw and that token's rank. Otherwise the draw
makes its own pass, over a row that is now in the cache.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32
from numbakern.sampling.adjustments import Adjustments, Place, make_read_adjusted, place_of
from numbakern.sampling.epilogue import AS_LOG_PROBABILITY, Epilogue, epilogue_for, make_transform
from numbakern.sampling.ordering import cut_above, index_of, key_of
from numbakern.sampling.reduce import BROADCAST, BUCKET_MAXIMA, SKIPPING, SUMS
from numbakern.sampling.rows import Batch, Kept, Row, is_plain, make_read_token
from numbakern.sampling.sampler import Reduced, make_sampler, needs_of
from numbakern.sampling.scores.kept import make_find_kept, with_candidates_if_greedy
from numbakern.sampling.scores.summary import NO_VERDICT, Summary, write_summary
from numbakern.sampling.settings import (
    LOG2_E,
    NO_TOKEN,
    Draws,
    Filters,
    Request,
    Tokens,
    scale_of,
    write_token,
)
from numbakern.sampling.steps import Steps
from numbakern.sampling.weighting import LOGITS

_NOTHING = LOGITS.nothing


class Scores(NamedTuple):
    """What to find out. The arrays have an entry, or n, for each output, if they are not null."""

    is_raw: i32 = False  # whether the scored row is the logits as given
    log_probs: Pointer[f32] = nl.ABSENT  # in the whole scored row
    kept_log_probs: Pointer[f32] = nl.ABSENT  # among what the filters keep; not if `is_raw`
    ranks: Pointer[i32] = nl.ABSENT
    n: i32 = 0
    top_tokens: Pointer[i32] = nl.ABSENT
    top_log_probs: Pointer[f32] = nl.ABSENT  # as `log_probs` if `is_raw`, else as `kept_log_probs`
    given: nl.Integers = nl.IN_ORDER  # tokens to score in place of a draw
    was_drawn: i32 = True  # whether the filters must keep the token, whatever rounding says
    summaries: Pointer[i64] = nl.ABSENT  # not if `is_raw`


class ScoringSteps(NamedTuple):
    """What a device provides besides `Steps`. All the threads that share a row call them."""

    #: ``count_kept(row, work, cut)`` reads the whole row, and gives the tokens that `cut` keeps.
    count_kept: Callable[..., Any]
    #: ``from_leaders(value)`` gives everyone the int32 that the threads that lead pass.
    from_leaders: Callable[..., Any]


@nl.device_function
def _scored_row(batch: Batch, filters: Filters, place: Place, row: Row, is_raw: i32) -> Row:
    values, allowed, length, splits, tiles, _, softcap, patches = row
    if is_raw:
        length = batch.vocabulary if 0 <= place.row < batch.rows else i32(0)
        absent = nl.cast(0, u32)
        return Row(values, absent, length, splits, tiles, f32(LOG2_E), f32(0), absent)
    scale = scale_of(nl.read_setting(filters.temperature, place.settings))
    return Row(values, allowed, length, splits, tiles, scale, softcap, patches)


@nl.device_function
def _rank_among(keys: Pointer[i64], count: i32, key: i64) -> i32:
    """From 1, or 0 if it comes after them all."""
    low, high = i32(0), count
    while low < high:
        middle = i32(low + high >> 1)
        low, high = (i32(middle + 1), high) if keys[middle] > key else (low, middle)
    return i32(low + 1 if low < count else 0)


def make_score_row(
    dtype: np.dtype, steps: Steps, scoring: ScoringSteps, threads: nl.ThreadGroup
) -> Callable[..., Any]:
    """Make ``score_row(batch, filters, draws, tokens, adjustments, scores, output, work)``."""
    reduce_row, total_weight = steps.reduce_row, steps.total_weight
    find_candidates, find_kept = steps.find_candidates, make_find_kept(steps)
    leads, goes_on, end_pass = steps.leads, steps.goes_on, steps.end_pass
    thread_rank, thread_count, (count_kept, from_leaders) = threads.rank, threads.size, scoring
    limits_for, _, choose = make_sampler(LOGITS, steps)
    read_adjusted, read_token = make_read_adjusted(LOGITS, dtype), make_read_token(LOGITS, dtype)
    transform = make_transform(LOGITS)

    @nl.device_function
    def list_first(row: Row, keys: Pointer[i64], count: i32, n: i32, ids: Pointer[i32]) -> None:
        """If under n tokens have weight, the lowest of the others follow."""
        for at in nl.span(thread_rank(), min(count, n), thread_count):
            ids[at] = index_of(keys[at])
        at, index = count, i32(0)
        while at < n:
            if index - (at - count) >= count or not read_token(row, index) > f32(_NOTHING):
                if at % thread_count == thread_rank():
                    ids[at] = index
                at = i32(at + 1)
            index = i32(index + 1)

    @nl.device_function
    def reduce_both(
        request: Request, scored: Row, is_shared: bool, scores: Scores, output: i64, work: Any
    ) -> tuple[Reduced, i32, Epilogue]:
        """For the draw; the count of the scored row's candidates that remain; and its softmax."""
        needs = needs_of(request)
        k = request.k if needs & BUCKET_MAXIMA else i32(0)
        row, wanted = scored, max(scores.n, k) if is_shared else scores.n
        asks = (needs if is_shared else 0) | (BUCKET_MAXIMA if wanted else 0)
        asks |= (SUMS if nl.address_of(scores.log_probs) else 0) | (0 if is_shared else BROADCAST)
        is_first, scored_max, scored_sum = True, f32(_NOTHING), f32(0)
        while True:  # so that one copy of the steps serves both passes
            row_max = reduce_row(row, work, i32(asks)) if row.length else f32(_NOTHING)
            keys, count = nl.cast(0, i64), i32(0)
            if wanted and row_max > f32(_NOTHING) and leads():
                keys, count = find_candidates(row, work, row_max, cut_above(f32(_NOTHING)), wanted)
            if is_first and asks & SUMS and row_max > f32(_NOTHING):
                scored_max = row_max
                scored_sum = total_weight(row, work) if row.scale < f32(math.inf) else f32(1)
            if is_first and leads() and goes_on(work):
                list_first(row, keys, count, scores.n, scores.top_tokens + output * scores.n)
            if is_shared or not is_first or not goes_on(work):
                break
            row, wanted, asks, is_first = request.row, k, needs, False
            end_pass(work)
        limits = limits_for(request, work, needs, row_max)
        softmax = epilogue_for(i64(0), AS_LOG_PROBABILITY, scored_max, scored_sum)
        reduced = Reduced(needs, row_max, limits, keys, min(count, k))
        return reduced, count if is_shared else i32(0), softmax

    @nl.device_function
    def log_prob_in(row: Row, softmax: Epilogue, token: i64) -> f32:
        value = read_token(row, i32(token))
        value = value if key_of(value, token) >= softmax.cut else f32(_NOTHING)
        return transform(value, softmax, row.scale)

    @nl.device_function
    def score_row(
        batch: Batch,
        filters: Filters,
        draws: Draws,
        tokens: Tokens,
        adjustments: Adjustments,
        scores: Scores,
        output: i64,
        work: Any,
    ) -> None:
        place = place_of(batch, draws, adjustments, output)
        request = read_adjusted(batch, filters, adjustments, place, output)
        request = with_candidates_if_greedy(request)
        row, needs = request.row, needs_of(request)
        scored = _scored_row(batch, filters, place, row, scores.is_raw)
        is_shared = not scores.is_raw or (is_plain(row) and row.length == scored.length)
        is_shared &= (row.scale == scored.scale) | (needs & SUMS == 0)
        is_shared &= (scores.n == 0) | (needs & SKIPPING == 0)
        reduced, count, softmax = reduce_both(request, scored, is_shared, scores, output, work)
        if not goes_on(work):
            return

        is_given = nl.address_of(scores.given.data) != 0
        if is_given:
            given = nl.read_integer(scores.given, output)
            token = i32(given if 0 <= given < batch.vocabulary else NO_TOKEN)
        else:
            token = choose(request, work, reduced, place.draws, output)[0]
        key = cut_above(f32(math.inf))
        if token != NO_TOKEN:
            key = key_of(read_token(scored, token), token)

        kept = softmax
        if nl.address_of(scores.kept_log_probs) or nl.address_of(scores.summaries):
            highest_cut = key if scores.was_drawn else cut_above(f32(math.inf))
            kept = find_kept(request, reduced, highest_cut, work)
        rank = _rank_among(reduced.candidates, count, key) if token != NO_TOKEN else i32(0)
        is_candidate = is_shared & (needs & BUCKET_MAXIMA != 0) & ~is_given
        if nl.address_of(scores.ranks) and not is_candidate:
            unranked = from_leaders(i32(NO_TOKEN) if rank else token)
            if unranked != NO_TOKEN:
                rank = count_kept(scored, work, key_of(read_token(scored, unranked), unranked))
        if not leads():
            return

        if nl.address_of(scores.top_log_probs):
            for at in range(
                output * scores.n + thread_rank(), (output + 1) * scores.n, thread_count
            ):
                listed = scores.top_tokens[at]
                scores.top_log_probs[at] = log_prob_in(
                    scored if scores.is_raw else row, kept, listed
                )
        if thread_rank() > 0:
            return
        if not is_given:
            write_token(tokens, output, token)
        if nl.address_of(scores.ranks):
            scores.ranks[output] = rank
        if nl.address_of(scores.log_probs):
            found = f32(math.nan) if token == NO_TOKEN else log_prob_in(scored, softmax, token)
            scores.log_probs[output] = found
        if nl.address_of(scores.kept_log_probs):
            found = f32(math.nan) if token == NO_TOKEN else log_prob_in(row, kept, token)
            scores.kept_log_probs[output] = found
        if nl.address_of(scores.summaries):
            distribution = Kept(kept.cut, kept.row_max, kept.inverse_sum)
            summary = Summary(distribution, row.scale, row.softcap, token, i32(NO_VERDICT))
            write_summary(scores.summaries, output, summary)

    return score_row
