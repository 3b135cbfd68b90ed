"""Rows written out whole, on both devices: softmax and its logarithm, masking and renormalizing."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Lanes, f32, i32, i64
from numbakern.sampling.ordering import cut_above, cut_at, key_of
from numbakern.sampling.passes import (
    CLASS_PEAKS,
    EVERYONE,
    MASSES,
    SKIPPING,
    Budget,
    Passes,
    share_of,
)
from numbakern.sampling.plan import LOG2_E, Filters, first_in_row, limits_of, sharpness_of
from numbakern.sampling.rows import Batch, Row, row_finder, token_reader
from numbakern.sampling.shortlist import LONGEST_SHORTLIST
from numbakern.sampling.weighting import LOGITS, Weighting, probability_scale

#: The forms in which a token is written.
AS_IT_IS, AS_SHARE, AS_LOG_SHARE = range(3)
#: An amount this large, which is beyond any count, is as precise as a float32 sum.
_PRECISE_AMOUNT = 2**27


class Rule(NamedTuple):
    """Tokens that `cut` drops become `nothing`, and then all are written in `form`."""

    cut: i64
    form: i32
    peak: f32
    inverse_mass: f32
    log_mass: f32


@nl.device_function
def _rule(cut: i64, form: i32, peak: f32, mass: f32) -> Rule:
    if not mass > f32(0):  # under any real peak, `nothing` is written as a share of 0
        peak, mass = f32(1), f32(1)
    return Rule(cut, i32(form), peak, f32(1) / mass, f32(math.log(mass)))


@functools.cache
def transformer(weighting: Weighting) -> Callable[..., Any]:
    """Make ``transform(value, rule, sharpness)``, for a value that is not below `nothing`."""
    weight = weighting.weight

    @nl.device_function
    def transform(value: Lanes, rule: Rule, sharpness: f32) -> Lanes:
        if rule.form == AS_SHARE:
            return weight(value, rule.peak, sharpness) * rule.inverse_mass
        if rule.form == AS_LOG_SHARE:
            scaled = (value - rule.peak) * (sharpness * f32(1 / LOG2_E))
            return nl.at_most(scaled, f32(0)) - rule.log_mass
        return value

    return transform


class Chosen(NamedTuple):
    """ids: [rows, width]. A width of 0 stands for whole rows."""

    ids: nl.Integers
    width: i64


def normalizer(dtype: np.dtype, passes: Passes, team: nl.ThreadGroup) -> Callable[..., Any]:
    """Make ``normalize(batch, number, work, temperature, form, chosen, target)``, for logits."""
    survey, mass_of, draw, rewrite = passes.survey, passes.mass, passes.draw, passes.rewrite
    row_at, read_token = row_finder(dtype), token_reader(LOGITS, dtype)
    transform, nothing, leads = transformer(LOGITS), LOGITS.nothing, passes.leads
    member, team_size = team.rank, team.size

    @nl.device_function
    def normalize(
        batch: Batch,
        number: i64,
        work: Any,
        temperature: nl.Setting,
        form: i32,
        chosen: Chosen,
        target: nl.Floats,
    ) -> None:
        row = row_at(batch, number, sharpness_of(nl.read_setting(temperature, number)))
        peak, cut, mass = survey(row, work, i32(MASSES | EVERYONE)), cut_above(f32(nothing)), f32(0)
        if peak > f32(nothing):
            mass = mass_of(row, work)
            if row.sharpness == f32(math.inf):
                cut, mass = draw(row, work, peak, cut, first_in_row()), f32(1)
        rule = _rule(cut, form, peak, mass)
        if chosen.width == 0:
            rewrite(row, work, rule, target, number * row.length)
        elif leads():
            for at in range(
                number * chosen.width + member(), (number + 1) * chosen.width, team_size
            ):
                index, result = nl.read_integer(chosen.ids, at), f32(math.nan)
                if 0 <= index < row.length:
                    value = read_token(row, i32(index))
                    value = value if key_of(value, index) >= cut else f32(nothing)
                    result = transform(value, rule, row.sharpness)
                nl.write_float(target, at, result)

    return normalize


@nl.device_function
def _lowest_in_top_p(row: Row, peak: f32, mass: f32, top_p: f32) -> f32:
    """Probabilities below this hold under half of what top-p drops, even if the row is all such."""
    scale = probability_scale(peak)
    if scale == f32(0):
        return peak
    return nl.at_most((f32(1) - top_p) * mass / f32(2 * row.length) / scale, peak)


def keeper(weighting: Weighting, dtype: np.dtype, passes: Passes) -> Callable[..., Any]:
    """Make ``keep(batch, number, work, filters, target)``.

    It masks logits by top-k, and renormalizes probabilities by either top-k or top-p.
    """
    survey, weigh, mass_of, exact_cut = passes.survey, passes.weigh, passes.mass, passes.exact_cut
    shortlist, listed_cut, leads = passes.shortlist, passes.listed_cut, passes.leads
    rewrite, row_at, nothing = passes.rewrite, row_finder(dtype), weighting.nothing
    renormalizes = weighting is not LOGITS

    @nl.device_function
    def keep(batch: Batch, number: i64, work: Any, filters: Filters, target: nl.Floats) -> None:
        row = row_at(batch, number, f32(1))
        k, top_p = limits_of(filters, number, row.length)
        is_short, cut, mass = 0 < k <= LONGEST_SHORTLIST, cut_above(f32(nothing)), f32(0)
        needs = CLASS_PEAKS if is_short else SKIPPING | MASSES * renormalizes
        peak = survey(row, work, i32(needs | EVERYONE))
        if peak > f32(nothing) and is_short:
            listed, count = nl.cast(0, i64), i32(0)
            if leads():
                listed, count = shortlist(row, work, peak, cut, k)
            cut, mass = listed_cut(row, work, listed, count)
        elif peak > f32(nothing):
            budget, mass = Budget(k, f32(0)), mass_of(row, work)
            if renormalizes and top_p < f32(1):
                lowest = nl.at_least(_lowest_in_top_p(row, peak, mass, top_p), f32(nothing))
                budget, cut = share_of(mass, top_p), max(cut, cut_at(lowest))
            if budget.wanted:
                cut, kept = exact_cut(row, work, peak, cut, budget)
                if renormalizes and kept >= _PRECISE_AMOUNT:
                    mass = f32(kept) / budget.scale
                elif renormalizes:
                    weigh(row, work, peak, cut)
                    mass = mass_of(row, work)
        form = AS_SHARE if renormalizes else AS_IT_IS
        rewrite(row, work, _rule(cut, form, peak, mass), target, number * row.length)

    return keep
