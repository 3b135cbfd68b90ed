"""What a server's step adds to a plain draw: a softcap, patches, and the rows of a draft."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64, u8, u32
from numbakern.sampling.philox import philox
from numbakern.sampling.rows import Batch, with_adjustments
from numbakern.sampling.settings import VERIFYING, Draws, Filters, Request, make_request_for
from numbakern.sampling.softcap import valid_softcap
from numbakern.sampling.weighting import Weighting

#: The number of the draw that seeds a chain's first row.
_SEEDING = VERIFYING + (1 << 30)


class Adjustments(NamedTuple):
    """With drafts, a request has `positions` rows, and settings and seeds go by request."""

    softcap: nl.Setting
    patches: Pointer[u32]  # [rows, patch_words], if not null
    patch_words: i64
    draft_ids: nl.Integers  # [requests, positions - 1]
    positions: i64  # 0 without drafts


UNADJUSTED = Adjustments(nl.setting(0.0), nl.ABSENT, 0, nl.IN_ORDER, 0)


class Place(NamedTuple):
    """Where an output finds its row, which may be out of range, its settings and its seed."""

    row: i64
    settings: i64
    draws: Draws


@nl.device_function
def _draws_at(draws: Draws, request: i64, position: i64) -> Draws:
    """Each row of a chain has a seed of its own, drawn from the request's."""
    seed, offset = nl.read_integer(draws.seed, request), nl.read_integer(draws.offset, request)
    low, high, _, _ = philox(seed, offset, 0 if draws.seed.step else request, _SEEDING + position)
    own_seed = nl.Integers(nl.cast(0, u8), i32(0), i32(1), i64(high) << 32 | i64(low))
    return Draws(draws.rows, own_seed, nl.Integers(nl.cast(0, u8), i32(0), i32(0), i64(0)))


@nl.device_function
def place_of(batch: Batch, draws: Draws, adjustments: Adjustments, output: i64) -> Place:
    if adjustments.positions == 0:
        row = nl.read_index(draws.rows, output)
        return Place(row, row if 0 <= row < batch.rows else 0, draws)
    request, position = divmod(i64(output), adjustments.positions)
    before = nl.read_integer(adjustments.draft_ids, output - request - 1) if position else 0
    row = i64(output) if 0 <= before < batch.vocabulary else -1  # the draft has ended
    return Place(row, request, _draws_at(draws, request, position))


@functools.cache
def make_read_adjusted(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    """Make ``read_adjusted(batch, filters, adjustments, place, output)``, a `Request`."""
    request_for = make_request_for(weighting, dtype)

    @nl.device_function
    def read_adjusted(
        batch: Batch, filters: Filters, adjustments: Adjustments, place: Place, output: i64
    ) -> Request:
        request = request_for(batch, place.row, filters, place.settings, place.draws, output)
        patches = adjustments.patches + place.settings * adjustments.patch_words
        if nl.address_of(patches) and not patches[0]:
            patches = nl.cast(0, u32)
        cap = valid_softcap(nl.read_setting(adjustments.softcap, place.settings))
        return Request(with_adjustments(request.row, cap, patches), *request[1:])

    return read_adjusted
