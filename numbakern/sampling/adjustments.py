"""What a server's step adds to a plain draw: a softcap, patches, and the rows of a draft."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8, u32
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


@nl.device_function
def drafts_only(adjustments: Adjustments) -> Adjustments:
    """A kernel that reads rows through these has no code for a softcap or patches."""
    no_cap = nl.Setting(nl.cast(0, f32), i32(0), f32(0))
    return Adjustments(no_cap, nl.cast(0, u32), 0, adjustments.draft_ids, adjustments.positions)


class Place(NamedTuple):
    """Where an output finds its row, which may be out of range, its settings and its seed."""

    row: i64
    settings: i64
    draws: Draws


@nl.device_function
def _scalar(value: i64, step: i32) -> nl.Integers:
    return nl.Integers(nl.cast(0, u8), i32(0), step, value)


@nl.device_function
def place_of(batch: Batch, draws: Draws, adjustments: Adjustments, output: i64) -> Place:
    """Each row of a chain has a seed of its own, drawn from the request's.

    Its seed and offset are scalars, which hold fewer of a GPU's registers.
    """
    row, request, position, step = nl.read_index(draws.rows, output), output, 0, draws.seed.step
    settings = row if 0 <= row < batch.rows else 0
    if adjustments.positions:  # there are under 2**31 rows
        settings = request = i64(u32(output) // u32(adjustments.positions))
        position = output - request * adjustments.positions
    seed, offset = nl.read_integer(draws.seed, request), nl.read_integer(draws.offset, request)
    if adjustments.positions:
        low, high, _, _ = philox(seed, offset, 0 if step else request, _SEEDING + position)
        seed, offset, step = i64(high) << 32 | i64(low), 0, i32(1)
    own = Draws(draws.rows, _scalar(seed, i32(step)), _scalar(i64(offset), i32(0)))
    return Place(row, i64(settings), own)


@nl.device_function
def _has_ended(batch: Batch, adjustments: Adjustments, place: Place) -> bool:
    """Whether the row comes after the end of its draft."""
    if adjustments.positions == 0 or place.row == place.settings * adjustments.positions:
        return False
    before = nl.read_integer(adjustments.draft_ids, place.row - place.settings - 1)
    return not 0 <= before < batch.vocabulary


@functools.cache
def make_read_adjusted(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    """Make ``read_adjusted(batch, filters, adjustments, place, output)``, a `Request`.

    Before it, a kernel need wait for its inputs only if `settings.reads_arrays`.
    """
    request_for = make_request_for(weighting, dtype)

    @nl.device_function
    def read_adjusted(
        batch: Batch, filters: Filters, adjustments: Adjustments, place: Place, output: i64
    ) -> Request:
        request = request_for(batch, place.row, filters, place.settings, place.draws, output)
        nl.wait_for_inputs()  # late, so that the arithmetic above overlaps it
        patches = adjustments.patches + place.settings * adjustments.patch_words
        if nl.address_of(patches) and not patches[0]:
            patches = nl.cast(0, u32)
        cap = valid_softcap(nl.read_setting(adjustments.softcap, place.settings))
        length = i32(0) if _has_ended(batch, adjustments, place) else request.row.length
        return Request(with_adjustments(request.row, length, cap, patches), *request[1:])

    return read_adjusted
