"""A call's settings as kernels take them, and what they mean for one row."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8
from numbakern.sampling.philox import Uniforms, uniforms
from numbakern.sampling.rows import Batch, Row, make_row_at
from numbakern.sampling.weighting import LOGITS, Weighting

#: The result for a row with nothing to draw.
NO_TOKEN = -1

#: The samplers number their draws from 0, and verification from here. A draft that shared its
#: verifier's uniforms, as it would with the same seed and offset, would bias the result.
VERIFYING = 1 << 31

_GREEDY_BELOW, _LEAST_SCALE = 1e-5, 1e-37
LOG2_E = math.log2(math.e)


class Filters(NamedTuple):
    """Each has an entry for each row."""

    temperature: nl.Setting
    top_k: nl.Integers
    top_p: nl.Setting
    min_p: nl.Setting
    joint: i32  # whether top-p measures the whole row, and not what top-k keeps


class Draws(NamedTuple):
    """Each has an entry for each output. Without `rows`, output i is drawn from row i."""

    rows: nl.Integers
    seed: nl.Integers
    offset: nl.Integers


class Tokens(NamedTuple):
    """ids: [outputs]. valid: [outputs], if not null."""

    ids: Pointer[u8]
    valid: Pointer[u8]
    wide: i32  # whether ids are int64
    missing: i32  # the id for a row with nothing to draw


@nl.device_function
def write_token(tokens: Tokens, output: i64, token: i32) -> None:
    if nl.address_of(tokens.valid):
        tokens.valid[output] = token != NO_TOKEN
    if tokens.wide:
        nl.cast(tokens.ids, i64)[output] = tokens.missing if token == NO_TOKEN else token
    else:
        nl.cast(tokens.ids, i32)[output] = tokens.missing if token == NO_TOKEN else token


@nl.device_function
def uniforms_for(draws: Draws, output: i64, number: i64) -> Uniforms:
    """A seed that several outputs share is told apart by the output's place. Its own is not."""
    seed, offset = nl.read_integer(draws.seed, output), nl.read_integer(draws.offset, output)
    return uniforms(seed, offset, 0 if draws.seed.step else output, number)


@nl.device_function
def scale_of(temperature: f32) -> f32:
    """log2(e) / temperature. Infinite for a greedy row, where only the maximum has weight."""
    if not temperature >= f32(_GREEDY_BELOW):
        return f32(math.inf)
    return nl.warp_uniform(nl.at_least(f32(LOG2_E) / temperature, f32(_LEAST_SCALE)))


@nl.device_function
def first_in_row() -> Uniforms:
    """The uniforms that draw a greedy row's first token with weight."""
    return f32(0), f32(0), f32(0), f32(0)


@nl.device_function
def limits_of(filters: Filters, number: i64, length: i32) -> tuple[i32, f32]:
    """A row's top-k, which is 0 when off, and its top-p, which is 1 when off."""
    top_p = nl.at_most(nl.read_setting(filters.top_p, number), f32(1))
    k = nl.read_integer(filters.top_k, number)
    if top_p <= f32(0):
        k, top_p = 1, f32(1)
    return i32(k if 0 < k < length else 0), top_p


class Request(NamedTuple):
    """One output's row, and its settings made valid."""

    row: Row
    k: i32
    top_p: f32
    min_p: f32  # 0 when off
    joint: bool
    first_uniforms: Uniforms


@nl.device_function
def reads_arrays(filters: Filters, draws: Draws) -> bool:
    """Whether `read_request` touches memory."""
    temperature, top_k, top_p, min_p, _ = filters
    addresses = (
        nl.address_of(temperature.data) | nl.address_of(top_k.data) | nl.address_of(top_p.data)
    )
    addresses |= nl.address_of(min_p.data) | nl.address_of(draws.rows.data)
    return addresses | nl.address_of(draws.seed.data) | nl.address_of(draws.offset.data) != 0


@functools.cache
def make_request_for(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    """Make ``request_for(batch, wanted, filters, number, draws, output)``.

    It is for the row `wanted`, which may be out of range, under the settings at `number`.
    """
    row_at, has_temperature = make_row_at(dtype), weighting is LOGITS

    @nl.device_function
    def request_for(
        batch: Batch, wanted: i64, filters: Filters, number: i64, draws: Draws, output: i64
    ) -> Request:
        k, top_p = limits_of(filters, number, batch.length)
        min_p = nl.at_most(nl.at_least(nl.read_setting(filters.min_p, number), f32(0)), f32(1))
        scale = scale_of(nl.read_setting(filters.temperature, number))
        first_uniforms = uniforms_for(draws, output, 0)
        if has_temperature and (k == 1 or scale == f32(math.inf)):
            k, top_p, min_p = i32(0), f32(1), f32(0)
            scale, first_uniforms = f32(math.inf), first_in_row()
        joint = (filters.joint != 0) & (top_p < f32(1))
        return Request(row_at(batch, wanted, scale), k, top_p, min_p, joint, first_uniforms)

    return request_for


def make_read_request(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    """Make ``read_request(batch, filters, draws, output)``."""
    request_for = make_request_for(weighting, dtype)

    @nl.device_function
    def read_request(batch: Batch, filters: Filters, draws: Draws, output: i64) -> Request:
        wanted = nl.read_index(draws.rows, output)
        number = wanted if 0 <= wanted < batch.rows else 0
        return request_for(batch, wanted, filters, number, draws, output)

    return read_request
