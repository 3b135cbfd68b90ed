"""From a row and its settings to a token: the same steps, and uniforms, on both devices.

Top-k is an exact cut. Top-p and min-p are applied by rejection: draw from a prefix of the ordering
that contains the kept tokens, and if the token fails a filter, draw again from a shorter prefix.
Each accepted token is then in proportion to its weight among those kept. Top-p takes about
``1 + ln(1 / p)`` draws, with one pass over the surviving segments for each.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakern.runtime.language import (
    Pointer,
    address_of,
    at_least,
    at_most,
    f32,
    helper,
    i32,
    i64,
    u8,
    u32,
)
from numbakern.runtime.operands import Integers, Setting, read_index, read_integer, read_setting
from numbakern.sampling.ordering import cut_above, cut_at, key_of
from numbakern.sampling.philox import uniforms
from numbakern.sampling.rows import Row, scalar_reader
from numbakern.sampling.weighting import LOGITS, Weighting

#: The result for a row with nothing to draw.
NO_TOKEN = -1
_GREEDY_BELOW = 1e-5
_LOG2_E = math.log2(math.e)


class Batch(NamedTuple):
    """values: [rows, vocabulary]. allowed: [rows, mask_words], if not null."""

    values: Pointer[u8]
    allowed: Pointer[u32]
    rows: i64
    mask_words: i64
    vocabulary: i32
    length: i32  # the vocabulary, or the mask's width if that is less
    segments: i32
    strips: i32


class Filters(NamedTuple):
    """Each has an entry for each row."""

    temperature: Setting
    top_k: Integers
    top_p: Setting
    min_p: Setting
    joint: i32  # whether top-p measures the whole row, and not what top-k keeps


class Draws(NamedTuple):
    """Each has an entry for each output. Without `rows`, output i is drawn from row i."""

    rows: Integers
    seed: Integers
    offset: Integers


class Passes(NamedTuple):
    """What a device provides. `work` is its own state, which holds a mass for each segment."""

    #: ``survey(row, work, is_filtered)`` weighs every token, and gives the row's peak. Where
    #: several share a row and no pass follows, all but one may be told that the row is empty.
    survey: Callable[..., Any]
    #: ``weigh(row, work, peak, cut, number)`` weighs what `cut` keeps. `number` counts from 1.
    weigh: Callable[..., Any]
    #: ``mass(row, work)`` is the sum of what was last weighed.
    mass: Callable[..., Any]
    #: ``draw(row, work, peak, cut, uniforms)`` gives the index of a token that was last weighed.
    draw: Callable[..., Any]
    #: See `top_k.top_k_cutter`.
    top_k_cut: Callable[..., Any]


@helper
def uniforms_for(draws: Draws, output: i64, number: i64, span: f32) -> tuple[f32, f32, f32, f32]:
    """A seed that several outputs share is told apart by the output's place. Its own is not."""
    seed, offset = read_integer(draws.seed, output), read_integer(draws.offset, output)
    return uniforms(seed, offset, 0 if draws.seed.step else output, number, span)


class Plan(NamedTuple):
    """One output's row, and its settings made valid."""

    row: Row  # of length 0 if there is none
    k: i32  # 0 when off
    top_p: f32  # 1 when off
    min_p: f32  # 0 when off
    first_uniforms: tuple[f32, f32, f32, f32]


@helper
def reads_arrays(filters: Filters, draws: Draws) -> bool:
    """Whether making a plan touches memory."""
    temperature, top_k, top_p, min_p, _ = filters
    addresses = address_of(temperature.data) | address_of(top_k.data) | address_of(top_p.data)
    addresses |= address_of(min_p.data) | address_of(draws.rows.data)
    return addresses | address_of(draws.seed.data) | address_of(draws.offset.data) != 0


def planner(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    """Make ``make_plan(batch, filters, draws, output)``."""
    value_bytes, has_temperature = dtype.itemsize, weighting is LOGITS

    @helper
    def make_plan(batch: Batch, filters: Filters, draws: Draws, output: i64) -> Plan:
        number, length = read_index(draws.rows, output), batch.length
        if not 0 <= number < batch.rows:
            number, length = 0, i32(0)
        temperature = read_setting(filters.temperature, number)
        top_p = at_most(read_setting(filters.top_p, number), f32(1))
        min_p = at_most(at_least(read_setting(filters.min_p, number), f32(0)), f32(1))
        k = read_integer(filters.top_k, number)
        if top_p <= f32(0):
            k, top_p = 1, f32(1)
        sharpness, span = at_least(f32(_LOG2_E) / temperature, f32(1e-37)), f32(1)
        if has_temperature and (k == 1 or not temperature >= f32(_GREEDY_BELOW)):
            # Only tokens at the peak then weigh anything, and uniforms of 0 pick the first.
            sharpness, span, k, top_p, min_p = f32(math.inf), f32(0), 0, f32(1), f32(0)
        values = batch.values + number * batch.vocabulary * value_bytes
        allowed = batch.allowed + number * batch.mask_words
        row = Row(values, allowed, length, batch.segments, batch.strips, sharpness)
        k = k if 0 < k < length else 0
        return Plan(row, i32(k), top_p, min_p, uniforms_for(draws, output, 0, span))

    return make_plan


def token_chooser(weighting: Weighting, dtype: np.dtype, passes: Passes) -> Callable[..., Any]:
    """Make ``choose_token(plan, work, joint, draws, output)``."""
    survey, weigh, weighed_mass, draw, top_k_cut = passes
    read_value = scalar_reader(weighting, dtype).value
    nothing, min_p_floor = weighting.nothing, weighting.min_p_floor

    @helper
    def choose_token(plan: Plan, work: Any, joint: i32, draws: Draws, output: i64) -> i32:
        row, k, top_p, min_p, first_uniforms = plan
        is_filtered = (k > 0) | (top_p < f32(1)) | (min_p > f32(0))
        peak = survey(row, work, is_filtered) if row.length else f32(nothing)
        if not peak > f32(nothing):
            return i32(NO_TOKEN)
        if not is_filtered:
            return draw(row, work, peak, cut_above(f32(nothing)), first_uniforms)

        floor = min_p_floor(min_p, peak, row.sharpness) if min_p > f32(0) else f32(nothing)
        budget = top_p * weighed_mass(row, work) if top_p < f32(1) else f32(0)
        cut = top_k_cut(row, work, peak, k) if k else cut_above(f32(nothing))
        candidate, weighings, must_weigh = i32(NO_TOKEN), i32(0), k > 0
        while True:
            if must_weigh:
                weighings = i32(weighings + 1)
                weigh(row, work, peak, cut, weighings)
                mass = weighed_mass(row, work)
                if candidate != NO_TOKEN and (mass < budget or mass == f32(0)):
                    return candidate
                if k and weighings == 1 and not joint:
                    budget = top_p * mass
            token = draw(row, work, peak, cut, uniforms_for(draws, output, weighings, f32(1)))
            value, must_weigh = read_value(row, token), True
            if key_of(value, token) < cut:  # the row is being overwritten; a loop might not end
                return i32(NO_TOKEN)
            if value < floor:
                cut, candidate = cut_at(floor), i32(NO_TOKEN)
            elif top_p < f32(1):  # the token stays if those ahead of it fit the budget
                cut, candidate = key_of(value, token) + 1, token
            else:
                return token

    return choose_token
