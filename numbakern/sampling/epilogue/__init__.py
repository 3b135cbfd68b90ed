"""The softmax epilogue: writing a row out again, as softmax, log-softmax, masked or renormalized.

Each is a cut, and then a transform of what is left.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Lanes, Pointer, f32, i32, i64
from numbakern.sampling.ordering import (
    PRECISE_AMOUNT,
    Budget,
    cut_above,
    cut_at,
    key_of,
    top_p_budget,
)
from numbakern.sampling.reduce import BROADCAST, BUCKET_MAXIMA, SKIPPING, SUMS
from numbakern.sampling.rows import Batch, Row, make_read_token, make_row_at
from numbakern.sampling.settings import LOG2_E, Filters, first_in_row, limits_of, scale_of
from numbakern.sampling.steps import MAX_CANDIDATES, Steps
from numbakern.sampling.weighting import LOGITS, Weighting, probability_factor

#: The forms in which a token is written.
AS_VALUE, AS_PROBABILITY, AS_LOG_PROBABILITY = range(3)
WHOLE_ROWS = -1


class Epilogue(NamedTuple):
    """Tokens that `cut` drops become `nothing`, and then all are written in `form`."""

    cut: i64
    form: i32
    row_max: f32
    inverse_sum: f32
    log_sum: f32


@nl.device_function
def epilogue_for(cut: i64, form: i32, row_max: f32, total: f32) -> Epilogue:
    if not total > f32(0):  # under any real maximum, `nothing` is written as probability 0
        row_max, total = f32(1), f32(1)
    return Epilogue(cut, i32(form), row_max, f32(1) / total, f32(math.log(total)))


@functools.cache
def make_transform(weighting: Weighting) -> Callable[..., Any]:
    """Make ``transform(value, epilogue, scale)``, for a value that is not below `nothing`."""
    weight = weighting.weight

    @nl.device_function
    def transform(value: Lanes, epilogue: Epilogue, scale: f32) -> Lanes:
        if epilogue.form == AS_PROBABILITY:
            return weight(value, epilogue.row_max, scale) * epilogue.inverse_sum
        if epilogue.form == AS_LOG_PROBABILITY:
            scaled = (value - epilogue.row_max) * (scale * f32(1 / LOG2_E))
            return nl.at_most(scaled, f32(0)) - epilogue.log_sum
        return value

    return transform


class ChosenIds(NamedTuple):
    """ids: [rows, width]. log_sums: [rows], if not null."""

    ids: nl.Integers
    width: i64  # `WHOLE_ROWS` without ids
    log_sums: Pointer[f32]  # gets the log-sum-exp of each row over its temperature


def make_softmax_row(dtype: np.dtype, steps: Steps, threads: nl.ThreadGroup) -> Callable[..., Any]:
    """Make ``softmax_row(batch, number, work, temperature, form, chosen, target)``, for logits."""
    reduce_row, total_weight = steps.reduce_row, steps.total_weight
    draw, write_row = steps.draw, steps.write_row
    row_at, read_token = make_row_at(dtype), make_read_token(LOGITS, dtype)
    transform, nothing, leads = make_transform(LOGITS), LOGITS.nothing, steps.leads
    thread_rank, thread_count = threads.rank, threads.size

    @nl.device_function
    def softmax_row(
        batch: Batch,
        number: i64,
        work: Any,
        temperature: nl.Setting,
        form: i32,
        chosen: ChosenIds,
        target: nl.Floats,
    ) -> None:
        row = row_at(batch, number, scale_of(nl.read_setting(temperature, number)))
        row_max = reduce_row(row, work, i32(SUMS | BROADCAST))
        cut = cut_above(f32(nothing))
        total = f32(0)
        if row_max > f32(nothing):
            total = total_weight(row, work)
            if row.scale == f32(math.inf):
                cut, total = draw(row, work, row_max, cut, first_in_row()), f32(1)
        epilogue = epilogue_for(cut, form, row_max, total)
        if chosen.width == WHOLE_ROWS:
            write_row(row, work, epilogue, target, number * row.length)
        elif leads():
            if nl.address_of(chosen.log_sums) and thread_rank() == 0:
                scaled_max = row_max * (row.scale * f32(1 / LOG2_E)) if row_max else row_max
                chosen.log_sums[number] = scaled_max + epilogue.log_sum
            for at in range(
                number * chosen.width + thread_rank(), (number + 1) * chosen.width, thread_count
            ):
                index, result = nl.read_integer(chosen.ids, at), f32(math.nan)
                if 0 <= index < row.length:
                    value = read_token(row, i32(index))
                    value = value if key_of(value, index) >= cut else f32(nothing)
                    result = transform(value, epilogue, row.scale)
                nl.write_float(target, at, result)

    return softmax_row


@nl.device_function
def _lowest_in_top_p(row: Row, row_max: f32, total: f32, top_p: f32) -> f32:
    """Probabilities below this hold under half of what top-p drops, even if the row is all such."""
    factor = probability_factor(row_max)
    if factor == f32(0):
        return row_max
    return nl.at_most((f32(1) - top_p) * total / f32(2 * row.length) / factor, row_max)


def make_filter_row(weighting: Weighting, dtype: np.dtype, steps: Steps) -> Callable[..., Any]:
    """Make ``filter_row(batch, number, work, filters, target)``.

    It masks logits by top-k, and renormalizes probabilities by either top-k or top-p.
    """
    reduce_row, sum_kept = steps.reduce_row, steps.sum_kept
    total_weight, exact_cut = steps.total_weight, steps.exact_cut
    find_candidates, candidates_cut = steps.find_candidates, steps.candidates_cut
    leads = steps.leads
    write_row, row_at, nothing = steps.write_row, make_row_at(dtype), weighting.nothing
    renormalizes = weighting is not LOGITS

    @nl.device_function
    def filter_row(
        batch: Batch, number: i64, work: Any, filters: Filters, target: nl.Floats
    ) -> None:
        row = row_at(batch, number, f32(1))
        k, top_p = limits_of(filters, number, row.length)
        is_short, cut, total = 0 < k <= MAX_CANDIDATES, cut_above(f32(nothing)), f32(0)
        needs = BUCKET_MAXIMA if is_short else SKIPPING | SUMS * renormalizes
        row_max = reduce_row(row, work, i32(needs | BROADCAST))
        if row_max > f32(nothing) and is_short:
            candidates, count = nl.cast(0, i64), i32(0)
            if leads():
                candidates, count = find_candidates(row, work, row_max, cut, k)
            cut, total = candidates_cut(row, work, candidates, count)
        elif row_max > f32(nothing):
            budget, total = Budget(k, f32(0)), total_weight(row, work)
            if renormalizes and top_p < f32(1):
                lowest = nl.at_least(_lowest_in_top_p(row, row_max, total, top_p), f32(nothing))
                budget, cut = top_p_budget(total, top_p), max(cut, cut_at(lowest))
            if budget.wanted:
                cut, kept = exact_cut(row, work, row_max, cut, budget)
                if renormalizes and kept >= PRECISE_AMOUNT:
                    total = f32(kept) / budget.multiplier
                elif renormalizes:
                    sum_kept(row, work, row_max, cut)
                    total = total_weight(row, work)
        form = AS_PROBABILITY if renormalizes else AS_VALUE
        write_row(row, work, epilogue_for(cut, form, row_max, total), target, number * row.length)

    return filter_row
