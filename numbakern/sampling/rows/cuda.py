"""Reading and writing a row on the GPU: which warp has which tile, and which lane which token.

A cluster shares a row. Its warps take splits in turn, and keep the same ones in every pass. In a
tile, a lane holds every 32nd *quad* of four tokens, so that a warp's loads are contiguous.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOAT32
from numbakern.runtime.lang import Pointer, f32, i32, i64, u16, u32
from numbakern.sampling.ordering import FRACTION_BITS, index_of, lowest_kept, value_of
from numbakern.sampling.rows import (
    BUCKETS,
    MASK_BITS,
    MASK_SHIFT,
    MAX_SPLITS,
    TILE,
    TILE_BITS,
    ResidualRow,
    Row,
    storage,
)
from numbakern.sampling.rows.patches import overlay, patches_from
from numbakern.sampling.softcap import softcap
from numbakern.sampling.weighting import LOGITS, Weighting

#: A block has a thread for each bin of a histogram, and for each four of the top-k candidates.
THREADS = 256
WARPS = THREADS // nl.WARP
LARGEST_CLUSTER = 16
QUAD = 4
#: The tokens, and quads, of a tile that one lane holds.
HELD = TILE // nl.WARP
QUADS = HELD // QUAD
#: The splits whose sums one lane holds.
HELD_SPLITS = MAX_SPLITS // nl.WARP
_FIBONACCI_HASH = 0x9E3779B9
#: For `permute`: the low 16 bits of each of two words.
_LOW_HALVES = 0x5410

held_values, held_quads = nl.local_array(f32, HELD), nl.local_array(f32, QUADS)
_held_words = nl.local_array(u32, HELD)
#: The maxima that a reduction leaves: of each bucket, or for skipping, of each thread in each turn.
shared_maxima = nl.shared_array(f32, MAX_SPLITS * BUCKETS)


class Work(NamedTuple):
    """A thread's registers that outlast a step."""

    row_max: Pointer[f32]
    sums_copy: Pointer[i32]  # which of the two copies of the splits' sums holds, in `reduce.cuda`
    reductions: Pointer[i32]  # so far, for the even rounds of distributed shared memory
    turn_max: Pointer[f32]  # lane t holds the maximum of this warp's split in turn t
    live_turns: Pointer[u32]  # a bit for each turn with tokens in the last histogram
    selected: Pointer[i32]  # the count of buckets that top-k reads again


@nl.device_function
def leader() -> i32:
    """The block that finishes a row alone. Blocks of one rank tend to share processors."""
    hashed = u32((nl.block_index() - nl.cluster_rank()) * _FIBONACCI_HASH)  # with no division
    return i32(u32((hashed >> 16) * nl.cluster_size()) >> 16)


@nl.device_function
def leads() -> bool:
    return nl.cluster_rank() == leader()


@nl.device_function
def my_share(count: i32) -> Iterable[i32]:
    """This warp's numbers, when the cluster's warps take those below `count` in turn."""
    first = nl.uniform_warp_index() * nl.cluster_size() + nl.cluster_rank()
    return nl.span(first, count, nl.cluster_size() * WARPS)


@nl.device_function
def lane_max_in(turn: i32) -> Pointer[f32]:
    return shared_maxima() + i32(i32(turn) * THREADS + nl.thread_index())


@nl.device_function
def lane_start(tile: i32) -> i32:
    """The index of the first token that this lane holds."""
    return i32(tile * TILE + nl.lane_index() * QUAD)


@nl.device_function
def held_offset(held: i32) -> i32:
    """How far past `lane_start` the value at `held` lies."""
    return i32((held >> 2) * (nl.WARP * QUAD) + (held & 3))


def _make_folds(combine: Callable[..., Any]) -> tuple[Any, Any]:
    """Make ``by_quad(values, quads)``, and ``by_group(quads)``, which gives group l to lane l.

    Eight lanes share eight groups. At each step, a lane gives away half of those it has.
    """

    @nl.device_function
    def by_quad(values: Pointer[f32], quads: Pointer[f32]) -> None:
        for quad in nl.unroll(QUADS):
            four = values + quad * QUAD
            quads[quad] = combine(combine(four[0], four[1]), combine(four[2], four[3]))

    @nl.device_function
    def by_group(quads: Pointer[f32]) -> f32:
        for step in nl.unroll(3):
            half = 4 >> step
            for quad in nl.unroll(4):
                if quad < half:
                    a, b = quads[quad], quads[quad + half]
                    kept, given = (b, a) if nl.lane_index() & half else (a, b)
                    quads[quad] = combine(kept, nl.shuffle_xor(given, half))
        return nl.shuffle(quads[0], (nl.lane_index() & 3) * 8 + (nl.lane_index() >> 2))

    return by_quad, by_group


quad_maxima, group_max = _make_folds(nl.at_least)
quad_sums, group_sum = _make_folds(nl.device_function(lambda a, b: a + b))


@nl.device_function
def largest_quad(quads: Pointer[f32]) -> f32:
    """NaN only if all are."""
    low = nl.at_least(nl.at_least(quads[0], quads[1]), nl.at_least(quads[2], quads[3]))
    return nl.at_least(
        low, nl.at_least(nl.at_least(quads[4], quads[5]), nl.at_least(quads[6], quads[7]))
    )


@nl.device_function
def bits_reaching(four: Pointer[f32], lowest: f32) -> u32:
    """A bit for each value that is at least `lowest`. They add up in a float's last places."""
    bits = f32(2**FRACTION_BITS)
    for i in nl.unroll(QUAD):
        bits = nl.fma(nl.one_if_at_least(four[i], lowest), f32(1 << i), bits)
    return u32(nl.float_bits(bits) & (1 << QUAD) - 1)


@nl.device_function
def fill(values: Pointer[f32], value: f32) -> None:
    """Values that a branch left unset would also hold registers all the way round its loop."""
    for held in nl.unroll(HELD):
        values[held] = value


@nl.device_function
def drop_late_ties(values: Pointer[f32], tile: i32, cut: i64, nothing: f32) -> f32:
    """Give the lowest value that `cut` keeps in the tile, after which no index matters."""
    if index_of(cut) >> TILE_BITS == tile:
        last, tie = i32(index_of(cut) - lane_start(tile)), value_of(cut)
        for held in nl.unroll(HELD):
            is_dropped = (held_offset(held) > last) & (values[held] == tie)
            values[held] = nothing if is_dropped else values[held]
    return lowest_kept(cut, tile * TILE)


@nl.device_function
def keep_only(values: Pointer[f32], tile: i32, cut: i64, nothing: f32) -> None:
    lowest = drop_late_ties(values, tile, cut, nothing)
    for held in nl.unroll(HELD):
        values[held] = values[held] if values[held] >= lowest else nothing


@functools.cache
def _make_read_stored(dtype: np.dtype, nothing: float, is_last: bool = False) -> Callable[..., Any]:
    (stored, widen), value_bytes = storage(dtype), dtype.itemsize
    load_2_words = nl.last_load_2_words if is_last else nl.load_2_words
    load_4_words = nl.last_load_4_words if is_last else nl.load_4_words

    @nl.device_function
    def read_quad(source: Pointer[Any], values: Pointer[f32]) -> None:
        if value_bytes == 4:
            a, b, c, d = load_4_words(source)
        else:
            a, c = load_2_words(source)
            b, d = u32(a >> 16), u32(c >> 16)
        values[0], values[1], values[2], values[3] = widen(a), widen(b), widen(c), widen(d)

    @nl.device_function
    def read_stored(first: Pointer[Any], length: i32, tile: i32, values: Pointer[f32]) -> None:
        source, left = nl.cast(first, stored) + lane_start(tile), i32(length - lane_start(tile))
        is_aligned = nl.address_of(first) & QUAD * value_bytes - 1 == 0
        if is_aligned & (i32((tile + 1) * TILE) <= length):
            for quad in nl.unroll(QUADS):
                read_quad(source + quad * nl.WARP * QUAD, values + quad * QUAD)
        else:
            for held in nl.unroll(HELD):
                values[held] = f32(nothing)
                if held_offset(held) < left:
                    values[held] = widen(source[held_offset(held)])

    return read_stored


@nl.device_function
def _mask_tile(row: Row, tile: i32, values: Pointer[f32], nothing: f32) -> u32:
    """Give the bits of the lane's tokens that stay."""
    start, kept = lane_start(tile), u32(0)
    words, shift = row.allowed + (start >> MASK_SHIFT), u32(start & MASK_BITS - 1)
    left = i32(row.length - start)
    for quad in nl.unroll(QUADS):
        bits = u32(words[quad * QUAD] >> shift) if i32(quad * nl.WARP * QUAD) < left else u32(0)
        kept = u32(kept | (bits & (1 << QUAD) - 1) << quad * QUAD)
        for i in nl.unroll(QUAD):
            if bits & 1 << i == 0:
                values[quad * QUAD + i] = nothing
    return kept


def _make_read_residuals(dtype: np.dtype) -> Callable[..., Any]:
    read_target, weight, nothing = make_tile_reader(LOGITS, dtype), LOGITS.weight, LOGITS.nothing
    read_alike, read_float32 = _make_read_stored(dtype, 0.0), _make_read_stored(FLOAT32, 0.0)
    is_float32 = dtype == FLOAT32

    @nl.device_function
    def read_tile(row: ResidualRow, tile: i32, values: Pointer[f32]) -> None:
        drafted, length = held_values(), row.length if nl.address_of(row.draft.data) else i32(0)
        if is_float32 or row.draft.code == nl.FLOAT32_CODE:
            read_float32(row.draft.data, length, tile, drafted)
        else:
            read_alike(row.draft.data, length, tile, drafted)
        read_target(row, tile, values)
        cut, row_max, inverse_sum = row.kept
        if row.of_logits:
            keep_only(values, tile, cut, f32(nothing))
            for held in nl.unroll(HELD):
                values[held] = weight(values[held], row_max, row.scale)
        for held in nl.unroll(HELD):
            values[held] = nl.fma(values[held], inverse_sum, -nl.at_least(drafted[held], f32(0)))

    return read_tile


@functools.cache
def make_tile_reader(
    weighting: Weighting, dtype: np.dtype, is_last: bool = False
) -> Callable[..., Any]:
    """Make ``read_tile(row, tile, values)``.

    Forbidden tokens and those past the end are `nothing`. NaN and lower values stay as they are.
    A read that most often `is_last` leaves the caches to rows that have still to be read again.
    """
    if weighting.subtracts:
        return _make_read_residuals(dtype)
    read_stored, nothing = _make_read_stored(dtype, weighting.nothing, is_last), weighting.nothing

    @nl.device_function
    def read_tile(row: Row, tile: i32, values: Pointer[f32]) -> None:
        """Patches come last, so that their loads do not hold up those of the mask."""
        bits, replacements, allowed = u32(0), nl.cast(0, f32), u32(0xFFFFFFFF)
        read_stored(row.values, row.length, tile, values)
        if nl.address_of(row.patches):
            bits, replacements = patches_from(row.patches, lane_start(tile))
        if row.softcap:
            for held in nl.unroll(HELD):
                values[held] = softcap(values[held], row.softcap)
        if nl.address_of(row.allowed):
            allowed = _mask_tile(row, tile, values, f32(nothing))
        if bits:
            overlay(values, HELD, bits, replacements, allowed)

    return read_tile


@nl.device_function
def write_tile(row: Row, tile: i32, values: Pointer[f32], target: nl.Floats, start: i64) -> None:
    """The row begins at `start` in the target. No value is NaN."""
    at, left = start + lane_start(tile), i32(row.length - lane_start(tile))
    words, is_whole = _held_words(), i32((tile + 1) * TILE) <= row.length
    for held in nl.unroll(HELD):
        words[held] = nl.float_bits(values[held])
    if target.code == nl.FLOAT32_CODE:
        wide = nl.cast(target.data, u32) + at
        if is_whole & (nl.address_of(wide) & 4 * QUAD - 1 == 0):
            for quad in nl.unroll(QUADS):
                four, address = words + quad * QUAD, nl.address_of(wide + quad * nl.WARP * QUAD)
                nl.stream_out_4_words(address, four[0], four[1], four[2], four[3])
        else:
            for held in nl.unroll(HELD):
                if held_offset(held) < left:
                    wide[held_offset(held)] = words[held]
        return
    if target.code == nl.FLOAT16_CODE:
        for held in nl.unroll(HELD):
            words[held] = nl.float_to_half(values[held])
    else:
        for held in nl.unroll(HELD):
            words[held] = nl.nearest_bfloat16(words[held])
    narrow = nl.cast(target.data, u16) + at
    if is_whole & (nl.address_of(narrow) & 2 * QUAD - 1 == 0):
        for quad in nl.unroll(QUADS):
            four, address = words + quad * QUAD, nl.address_of(narrow + quad * nl.WARP * QUAD)
            first = nl.permute(four[0], four[1], _LOW_HALVES)
            second = nl.permute(four[2], four[3], _LOW_HALVES)
            nl.stream_out_2_words(address, first, second)
    else:
        for held in nl.unroll(HELD):
            if held_offset(held) < left:
                narrow[held_offset(held)] = words[held]
