"""Reading and writing a row on the CPU, a tile at a time. A task keeps its memory on its stack.

With fewer rows than threads, several tasks share a row. They claim *parts* of it to reduce, and
pool what they find. Then either the first goes on alone, or all do and each writes its own part.
Splits are reduced apart in any case, so the result does not depend on the number of parts.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOAT32
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.host.tracing import fixed
from numbakern.runtime.lang import Pointer, f32, i32, i64, u16, u32
from numbakern.sampling.ordering import index_of, lowest_kept, value_of
from numbakern.sampling.rows import (
    BUCKETS,
    GROUP,
    MASK_SHIFT,
    MAX_SPLITS,
    TILE,
    ResidualRow,
    Row,
    is_plain,
    split_start,
    storage,
)
from numbakern.sampling.rows.patches import PATCH_WORDS, TOKEN, patched, patches_in_tile
from numbakern.sampling.softcap import softcap_lanes
from numbakern.sampling.steps import BINS, MAX_CANDIDATES, MAX_GATHERED
from numbakern.sampling.weighting import LOGITS, Weighting

#: A smaller part would not repay waking its thread.
_FEWEST_SPLITS = 15
#: What sharing adds to a call, mostly in waking threads and waiting for the last.
_COST_NANOSECONDS = 20_000
#: A pool's counters get a cache line to themselves.
_COUNTER_WORDS = 16

#: A vector is a group, which is also one word of a grammar mask. Each of its lanes is a bucket.
Values, Indices = nl.Vec(f32, GROUP), nl.Vec(i32, GROUP)
_Halves, _last_group = nl.Vec(u16, GROUP), nl.local_array(f32, GROUP)


class Work(NamedTuple):
    """One task's memory."""

    tile: Pointer[f32]
    split_maxima: Pointer[f32]
    split_sums: Pointer[f32]
    choices: Pointer[f32]  # the weights that a draw picks among
    bucket_maxima: Pointer[f32]  # [splits, BUCKETS]
    bins: Pointer[i32]
    gathered: Pointer[i64]
    # One value each: see `join`.
    part: Pointer[i32]
    parts: Pointer[i32]
    goes_on: Pointer[i32]
    pool: Pointer[i64]


new_work = nl.local_struct(
    Work,
    tile=TILE,
    split_maxima=MAX_SPLITS,
    split_sums=MAX_SPLITS,
    choices=MAX_CANDIDATES // 4,
    bucket_maxima=MAX_SPLITS * BUCKETS,
    bins=BINS,
    gathered=MAX_GATHERED + 1,
)


@nl.device_function
def reaches(row: Row, work: Work, split: i64, cut: i64) -> bool:
    """Whether `cut` may keep a token of the split."""
    return work.split_maxima[split] >= lowest_kept(cut, split_start(row, split))


class TileReader(NamedTuple):
    """Tiles are whole groups of float32, in the row itself where it has them or else in `work`.

    Forbidden tokens and those past the end are `nothing`. NaN and lower values stay as they are.
    """

    #: ``whole(row, work, tile)`` points to the values, and gives their count.
    whole: Callable[..., Any]
    #: ``kept(row, work, tile, cut)`` also gives a value: `cut` keeps exactly those that reach it.
    kept: Callable[..., Any]
    #: ``fetch(row, index)`` asks memory for the group a tile further on.
    fetch: Callable[..., Any]


@nl.device_function
def load_group(source: nl.Floats, at: i64, count: i64, padding: f32) -> Any:
    """The first `count` values, or a whole group."""
    if count < GROUP:
        values = _last_group()
        for lane in nl.span(0, GROUP, 1):
            values[lane] = nl.read_float(source, at + lane) if lane < count else padding
        return nl.load(Values, values)
    if source.code == nl.FLOAT32_CODE:
        return nl.load(Values, nl.cast(source.data, f32) + at)
    words = nl.resize(u32, nl.load(_Halves, nl.cast(source.data, u16) + at))
    if source.code == nl.FLOAT16_CODE:
        return nl.half_to_float(words)
    return nl.word_to_float(words << 16)


@nl.intrinsic
def _never_inline() -> nl.Typed:
    """For a device function with so many callers that its copies would slow compiling down."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.function.attributes.discard("alwaysinline")
        builder.function.attributes.add("noinline")

    return types.none(), emit


@nl.device_function
def _adjust_tile(row: Row, values: Pointer[f32], tile: i64, count: i64) -> None:
    """It comes after the mask, since a forbidden token stays -inf or turns NaN."""
    if row.softcap:
        for at in nl.span(0, count, GROUP):
            nl.store(values + at, softcap_lanes(nl.load(Values, values + at), row.softcap))
    if nl.address_of(row.patches):
        first, words = patches_in_tile(row.patches, row.splits * row.tiles, tile)
        for at in nl.span(0, words, PATCH_WORDS):
            value = values + (first[at + TOKEN] & TILE - 1)
            value[0] = patched(value[0], first + at)


def _make_read_stored(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    (stored, widen), nothing = storage(dtype), weighting.nothing
    Stored, is_float32 = nl.Vec(stored, GROUP), dtype.itemsize == 4
    last_group = nl.local_array(stored, GROUP)
    adjust = _adjust_tile if weighting is LOGITS else nl.device_function(lambda a, b, c, d: None)

    @nl.device_function
    def convert(row: Row, target: Pointer[f32], tile: i64, count: i64) -> i64:
        _never_inline()
        start, whole, padded = tile * TILE, count & -GROUP, count + GROUP - 1 & -GROUP
        first, last = nl.cast(row.values, stored) + start, last_group()
        for at in nl.span(whole, padded, 1):
            last[at - whole] = first[min(at, count - 1)]
        for at in nl.span(0, padded, GROUP):
            values = widen(nl.resize(u32, nl.load(Stored, first + at if at < whole else last)))
            if nl.address_of(row.allowed):
                word = row.allowed[(start + at) >> MASK_SHIFT]
                bits = nl.splat(Indices, word) >> nl.lane_indices(Indices)
                values = nl.select(bits & 1 == 1, values, nothing)
            nl.store(target + at, values)
        for at in nl.span(count, padded, 1):
            target[at] = nothing
        adjust(row, target, tile, padded)
        return padded

    @nl.device_function
    def read_whole(row: Row, work: Work, tile: i64) -> tuple[Pointer[f32], i64]:
        count = max(min(row.length - tile * TILE, TILE), 0)
        if is_float32 and is_plain(row) and count & GROUP - 1 == 0:
            return nl.cast(row.values, f32) + tile * TILE, count
        return work.tile, convert(row, work.tile, i64(tile), i64(count))

    return read_whole


def _make_read_residuals(dtype: np.dtype) -> Callable[..., Any]:
    read_target, weight = make_tile_reader(LOGITS, dtype).kept, LOGITS.weight

    @nl.device_function
    def read_whole(row: ResidualRow, work: Work, tile: i64) -> tuple[Pointer[f32], i64]:
        cut, row_max, inverse_sum = row.kept
        source, count, lowest = read_target(row, work, tile, cut)
        has_draft = nl.address_of(row.draft.data) != 0
        if not (has_draft or row.of_logits):
            return source, count
        for at in nl.span(0, count, GROUP):
            values, index = nl.load(Values, source + at), tile * TILE + at
            is_kept, residuals = values >= lowest, nl.splat(Values, 0)
            if nl.lanes_to_bits(is_kept):
                if row.of_logits:
                    values = nl.select(is_kept, weight(values, row_max, row.scale), 0)
                left = row.length - index if has_draft else 0
                drafted = nl.at_least(load_group(row.draft, index, left, f32(0)), 0)
                residuals = nl.fma(values, inverse_sum, 0 - drafted)
            nl.store(work.tile + at, residuals)
        return work.tile, count

    return read_whole


@functools.cache
def make_tile_reader(weighting: Weighting, dtype: np.dtype) -> TileReader:
    stored, nothing = storage(dtype)[0], weighting.nothing
    cache_lines = GROUP * dtype.itemsize // nl.CACHE_LINE
    read_whole = (
        _make_read_residuals(dtype) if weighting.subtracts else _make_read_stored(weighting, dtype)
    )

    @nl.device_function
    def read_kept(row: Row, work: Work, tile: i64, cut: i64) -> tuple[Pointer[f32], i64, f32]:
        source, count = read_whole(row, work, tile)
        if index_of(cut) // TILE == tile:
            for at in nl.span(0, count, GROUP):
                values = nl.load(Values, source + at)
                is_late = nl.lane_indices(Indices) > index_of(cut) - tile * TILE - at
                is_dropped = is_late & (values == value_of(cut))
                nl.store(work.tile + at, nl.select(is_dropped, nl.splat(Values, nothing), values))
            source = work.tile
        return source, count, lowest_kept(cut, tile * TILE)

    @nl.device_function
    def fetch(row: Row, index: i64) -> None:
        for part in nl.unroll(cache_lines):
            nl.prefetch(nl.cast(row.values, stored) + (index + TILE + part * GROUP // cache_lines))

    return TileReader(read_whole, read_kept, fetch)


@nl.device_function
def write_group(work: Work, values: Any, target: nl.Floats, at: i64, count: i64) -> None:
    """Write the first `count` values, or all. None is NaN."""
    if count < GROUP:
        nl.store(work.choices, values)
        for lane in nl.span(0, count, 1):
            nl.write_float(target, at + lane, work.choices[lane])
    elif target.code == nl.FLOAT32_CODE:
        nl.store(nl.cast(target.data, f32) + at, values)
    elif target.code == nl.FLOAT16_CODE:
        nl.store(nl.cast(target.data, u16) + at, nl.resize(u16, nl.float_to_half(values)))
    else:
        nl.store(
            nl.cast(target.data, u16) + at,
            nl.resize(u16, nl.nearest_bfloat16(nl.bitcast(Indices, values))),
        )


class Sharing(NamedTuple):
    """pools: [rows, pool_words], zeroed, unless there is one part."""

    pools: Pointer[f32]
    pool_words: i64
    parts: i32


UNSHARED = Sharing(nl.ABSENT, 0, 1)


def sharing_for(context: CpuContext, rows: int, splits: int, row_nanoseconds: int) -> Sharing:
    if row_nanoseconds <= _COST_NANOSECONDS or 2 * rows > context.threads:
        return UNSHARED
    parts = min(context.threads // fixed(rows), splits // _FEWEST_SPLITS)
    if parts < 2 or row_nanoseconds * (1 - 1 / parts) < _COST_NANOSECONDS:
        return UNSHARED
    words = _COUNTER_WORDS + splits * (2 + BUCKETS)
    pools: Any = context.temporary((rows, words), FLOAT32)
    context.fill_bytes(pools, 0)
    return Sharing(pools, words, parts)


@nl.device_function
def join(work: Work, sharing: Sharing, task: i64, all_go_on: bool) -> i64:
    """Note which part of which row is the task's, and give the row."""
    number, part = divmod(task, sharing.parts)
    work.part[0], work.parts[0], work.goes_on[0] = part, sharing.parts, all_go_on or part == 0
    work.pool[0] = nl.address_of(sharing.pools + number * sharing.pool_words)
    return number


@nl.device_function
def splits_in(row: Row, work: Work, part: i32) -> Iterable[i32]:
    return nl.span(row.splits * part // work.parts[0], row.splits * (part + 1) // work.parts[0], 1)


class Pool(NamedTuple):
    claimed: Pointer[i32]
    reduced: Pointer[i32]
    split_maxima: Pointer[f32]
    split_sums: Pointer[f32]
    bucket_maxima: Pointer[f32]


@nl.device_function
def pool_of(row: Row, work: Work) -> Pool:
    counters, split_maxima = nl.cast(work.pool[0], i32), nl.cast(work.pool[0], f32) + _COUNTER_WORDS
    return Pool(
        counters,
        counters + 1,
        split_maxima,
        split_maxima + row.splits,
        split_maxima + 2 * row.splits,
    )
