"""Penalties on the GPU. A block owns a *part* of a row's vocabulary, and reads all its ids.

A row has a bounded number of parts, so the work stays linear. A block's table and slots are in
shared memory where they fit, and otherwise in the row's scratch. `cuda_short` needs neither.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.tracing import pure
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8, u32, u64
from numbakern.sampling.adjustments import UNADJUSTED, Adjustments
from numbakern.sampling.ordering import FRACTION_BITS
from numbakern.sampling.penalties import (
    BIASED,
    GENERATED,
    Histories,
    History,
    IdList,
    history_of,
    subtracted_for,
    widest,
)
from numbakern.sampling.penalties.cuda_short import MOST_SHORT_IDS, penalize_short_histories
from numbakern.sampling.rows import GROUP, MASK_SHIFT, TILE, Logits, split_row
from numbakern.sampling.rows.patches import HEADER_WORDS, bit_for, repeated
from numbakern.sampling.softcap import softcap, valid_softcap

_THREADS, _BLOCKS, _MOST_PARTS = 512, 2, 16
_WARPS = _THREADS // nl.WARP
#: The ids that a thread asks memory for before it waits for any.
_HELD = 8
#: A thread takes an id in each *turn*. A word has a bit for each turn, modulo this.
_TURNS = 32
_held_tokens, _held_biases = nl.local_array(i64, _HELD), nl.local_array(f32, _HELD)
#: Of each block's share of an SM: what the driver and the collectives take.
_RESERVED_BYTES = 2048
_LEAST_SHARED_WORDS = 8192
#: More logits would leave the L2 cache before they are read.
_MOST_PREFETCHED = 1 << 18
#: Where slots are many, their logits are also prefetched this far ahead of their use.
_SLOTS_AHEAD = 4 * _THREADS
_TILE_GROUPS = TILE // GROUP
#: A slot is a token and a mark. With biases, it also has the other fields of `_Slots`.
_SLOT_WORDS, _BIASED_SLOT_WORDS = 2, 6
#: A mark holds this flag, and above it how often the token was generated.
_IN_PROMPT, _ONCE_GENERATED = 1, 2
#: Biases add up in fixed point, which has no order, with this many bits below the largest's last.
_GUARD_BITS = 9
_MAGNITUDE, _INFINITY, _FRACTION, _NO_BIAS = 0x7FFFFFFF, 0x7F800000, 0x007FFFFF, 0xFFFFFFFF


class _Parts(NamedTuple):
    """scratch: [rows, scratch_words], which is a table of `groups`, and then the slots."""

    per_row: i32
    part_groups: i32
    groups: i32
    slot_words: i32
    shared_words: i32
    prefetches: i32
    scratch: Pointer[u32]
    scratch_words: i64


class _Table(NamedTuple):
    """For each 32 of a part's tokens, as `bit_for` orders them: their bits, and the first slot."""

    pairs: Pointer[u32]
    first: i64  # a token
    tokens: i64


class _Slots(NamedTuple):
    tokens: Pointer[u32]
    marks: Pointer[u32]
    sums: Pointer[i64]
    largest: Pointer[u32]  # a magnitude's bits, inverted
    first: Pointer[f32]  # a bias that is not in the sum


_load_id = nl.instruction(
    "{.reg .pred p; setp.ne.u32 p, $2, 0; @p ld.global.s64 $0, [$1]; @!p ld.global.s32 $0, [$1];}",
    i64,
    i64,
    i32,
    ordered=True,
)


@nl.device_function
def _id_at(ids: IdList, at: i64) -> i64:
    """Without a branch, so that several loads are in flight together."""
    return _load_id(
        nl.address_of(ids.entries.data) + (at << 2 + ids.entries.wide), ids.entries.wide
    )


@nl.device_function
def _set_bits(ids: IdList, table: _Table, logits: nl.Floats) -> tuple[i32, u32]:
    """Give the count of this thread's ids below the part, and its turns that have one inside.

    Any `logits` start at the part's first, and are prefetched.
    """
    tokens, length, below, turns = _held_tokens(), i32(ids.end - ids.start), i32(0), u32(0)
    for first in nl.span(nl.thread_index(), length, _HELD * _THREADS):
        wide = nl.cast(ids.entries.data, i64) + (ids.start + first)
        narrow, left = nl.cast(ids.entries.data, i32) + (ids.start + first), length - first
        if ids.entries.wide:
            for held in nl.unroll(_HELD):
                tokens[held] = wide[held * _THREADS] if held * _THREADS < left else -1
        else:
            for held in nl.unroll(_HELD):
                tokens[held] = narrow[held * _THREADS] if held * _THREADS < left else i32(-1)
        first_turn = u32(1 << (u32(first) // _THREADS & _TURNS - 1))
        for held in nl.unroll(_HELD):
            below, token = i32(below + (u64(tokens[held]) < u64(table.first))), tokens[held]
            if u64(token - table.first) < u64(table.tokens):
                bit, turns = bit_for(i32(token - table.first)), u32(turns | first_turn << held)
                nl.atomic_or(table.pairs + 2 * (bit >> MASK_SHIFT), 1 << (bit & GROUP - 1))
                if nl.address_of(logits.data):
                    nl.prefetch_to_l2(nl.floats_from(logits, token - table.first).data)
    return below, turns


def _make_visit(visit: Callable[..., Any], has_biases: bool = False) -> Callable[..., Any]:
    """Make ``visit_all(ids, biases, table, turns, state)``, for the turns from `_set_bits`.

    ``visit(table, state, token, bias)`` gets the part's tokens, counted from its first. The
    turns in which it is true are given back.
    """

    @nl.device_function
    def visit_all(ids: IdList, biases: Pointer[f32], table: _Table, turns: u32, state: Any) -> u32:
        tokens, amounts, length = _held_tokens(), _held_biases(), i32(ids.end - ids.start)
        again = u32(0)
        for first in nl.span(nl.thread_index(), length, _TURNS * _THREADS):
            count = min(u32(length - first - 1) // _THREADS + 1, _TURNS)
            left = u32(turns & (1 << count) - 1)
            while left:
                loaded = left
                for held in nl.unroll(_HELD):
                    at = ids.start + i32(first + nl.trailing_zeros(left) * _THREADS)
                    tokens[held], amounts[held] = -1, f32(0)
                    if left:
                        tokens[held] = _id_at(ids, at)
                        amounts[held] = biases[at] if has_biases else f32(0)
                    left = u32(left & left - 1)
                for held in nl.unroll(_HELD):
                    token, turn = tokens[held] - table.first, u32(loaded & ~u32(loaded - 1))
                    is_inside, loaded = u64(token) < u64(table.tokens), u32(loaded ^ turn)
                    if is_inside and visit(table, state, i32(token), amounts[held]):
                        again = u32(again | turn)
        return again

    return visit_all


@nl.device_function
def _slot_of(table: _Table, token: i32) -> i32:
    bit = bit_for(token)
    bits, first = nl.load_2_words(table.pairs + 2 * (bit >> MASK_SHIFT))
    return i32(first + nl.popcount(u32(bits & (1 << (bit & GROUP - 1)) - 1)))


@nl.device_function
def _mark(table: _Table, state: tuple[_Slots, i32], token: i32, unused: f32) -> bool:
    (slots, kind), slot = state, _slot_of(table, token)
    slots.tokens[slot] = token
    if kind == GENERATED:
        nl.atomic_add(slots.marks + slot, _ONCE_GENERATED)
    else:
        nl.atomic_or(slots.marks + slot, _IN_PROMPT)
    return False


@nl.device_function
def _measure_bias(table: _Table, state: tuple[_Slots, bool], token: i32, bias: f32) -> bool:
    """Tell whether it has still to be added. A token's first to arrive may be stored instead."""
    slots, may_store = state
    slot, magnitude = _slot_of(table, token), nl.float_bits(bias) & _MAGNITUDE
    slots.tokens[slot] = token
    if not magnitude:
        return False
    before = u32(nl.atomic_unsigned_min(slots.largest + slot, ~magnitude))
    if may_store and before == u32(_NO_BIAS):
        slots.first[slot] = bias
        return False
    return True


@nl.device_function
def _exponent(magnitude: i32) -> i32:
    return max(i32(magnitude >> FRACTION_BITS), i32(1))


@nl.device_function
def _fixed_point(bias: f32, largest: i32) -> i64:
    """Beside an infinity, only the infinities are counted: each sign in one half of the sum."""
    bits = nl.float_bits(bias)
    magnitude = i32(bits & _MAGNITUDE)
    if largest >= _INFINITY:
        return i64(magnitude == _INFINITY) << (32 if bits < 0 else 0)
    whole = magnitude & _FRACTION | i64(magnitude > _FRACTION) << FRACTION_BITS
    amount = whole << _GUARD_BITS >> min(_exponent(largest) - _exponent(magnitude), 63)
    return -amount if bits < 0 else amount


@nl.device_function
def _add_bias(table: _Table, slots: _Slots, token: i32, bias: f32) -> bool:
    slot = _slot_of(table, token)
    nl.atomic_add(slots.sums + slot, _fixed_point(bias, i32(~slots.largest[slot])))
    return False


@nl.device_function
def _bias_in(slots: _Slots, slot: i32) -> f32:
    largest = i32(~slots.largest[slot])
    total = slots.sums[slot] + _fixed_point(slots.first[slot], largest)
    if largest > _INFINITY:
        return f32(math.nan)
    if largest == _INFINITY:
        return (f32(math.inf) if u32(total) else f32(0)) - (
            f32(math.inf) if total >> 32 else f32(0)
        )
    unit = nl.bits_to_float(_exponent(largest) << FRACTION_BITS)
    return nl.multiply_unfused(f32(total) * f32(2.0 ** -(FRACTION_BITS + _GUARD_BITS)), unit)


_mark_all = _make_visit(_mark)
_measure_biases, _add_biases = _make_visit(_measure_bias, True), _make_visit(_add_bias, True)


@nl.device_function
def _assign_slots(
    table: _Table, groups: i32, history: History, logits: nl.Floats
) -> tuple[i32, i32, u32]:
    """Give their number, one that the earlier parts' slots do not exceed, and the turns."""
    for group in nl.span(nl.thread_index(), groups, _THREADS):
        table.pairs[2 * group] = 0
    nl.sync_block()
    below, turns = i64(0), u32(0)
    for kind in nl.span(0, 3, 1):
        found = _set_bits(history.lists[kind], table, logits)
        below, turns = below + found[0], u32(turns | found[1])
    earlier, mine = i32(min(nl.block_integer_sum(i32(below), _WARPS), table.first)), i32(0)
    for group in nl.span(nl.thread_index(), groups, _THREADS):
        mine = i32(mine + nl.popcount(table.pairs[2 * group]))
    slot, count = nl.block_prefix_count(mine, _WARPS)
    for group in nl.span(nl.thread_index(), groups, _THREADS):
        slot = i32(slot - nl.popcount(table.pairs[2 * group]))
        table.pairs[2 * group + 1] = slot
    return count, earlier, turns


@nl.device_function
def _fill_slots(
    table: _Table, history: History, biases: Pointer[f32], turns: u32, slots: _Slots, count: i32
) -> bool:
    """Tell whether they have biases."""
    biased = history.lists[BIASED]
    has_biases = biased.end > biased.start
    for slot in nl.span(nl.thread_index(), count, _THREADS):
        slots.tokens[slot], slots.marks[slot] = 0, 0
        if has_biases:
            slots.sums[slot], slots.largest[slot], slots.first[slot] = 0, _NO_BIAS, f32(0)
    nl.sync_block()
    for kind in nl.span(0, BIASED, 1):
        _mark_all(history.lists[kind], biases, table, turns, (slots, kind))
    has_a_bit_each = biased.end - biased.start <= _TURNS * _THREADS
    turns = _measure_biases(biased, biases, table, turns, (slots, has_a_bit_each))
    nl.sync_block()
    if has_biases:
        _add_biases(biased, biases, table, turns, slots)
        nl.sync_block()
    return has_biases


@jit.cuda_kernel(_THREADS, _BLOCKS)
def penalties_kernel(
    logits: Logits, histories: Histories, parts: _Parts, target: Adjustments
) -> None:
    """Bias and penalize logits[rows, vocabulary]: into `target`'s patches, or else in place."""
    nl.wait_for_inputs()
    number = i64(u32(nl.block_index()) // u32(parts.per_row))
    first_group = i32((nl.block_index() - number * parts.per_row) * parts.part_groups)
    history, patches = history_of(histories, number), target.patches + number * target.patch_words
    if nl.address_of(patches) and first_group + nl.thread_index() == 0:
        patches[0] = history.length != 0
    if history.length == 0:
        return

    groups, first = min(parts.part_groups, i32(parts.groups - first_group)), first_group * GROUP
    scratch, start = parts.scratch + number * parts.scratch_words, number * logits.stride + first
    pairs, used = nl.dynamic_shared(), 2 * groups
    if used > parts.shared_words:
        pairs, used = scratch + 2 * first_group, 0
    table = _Table(pairs, first, max(min(groups * GROUP, logits.vocabulary - first), 0))
    own = nl.floats_from(logits.values, start)
    ahead = nl.Floats(own.data if parts.prefetches else nl.cast(0, u8), own.code)
    count, earlier, turns = _assign_slots(table, groups, history, ahead)
    words = nl.dynamic_shared() + used
    if used + count * parts.slot_words > parts.shared_words:
        words = scratch + (2 * parts.groups + earlier * parts.slot_words)
    sums, firsts = nl.cast(words + 2 * count, i64), nl.cast(words + 5 * count, f32)
    slots = _Slots(words, words + count, sums, words + 4 * count, firsts)
    has_biases = _fill_slots(table, history, histories.biases, turns, slots, count)

    values_start = HEADER_WORDS + 2 * parts.groups + earlier
    if nl.address_of(patches):
        for group in nl.span(nl.thread_index(), groups, _THREADS):
            pair = patches + (HEADER_WORDS + 2 * (first_group + group))
            pair[0], pair[1] = pairs[2 * group], values_start + pairs[2 * group + 1]
    cap = valid_softcap(nl.read_setting(target.softcap, number))
    for slot in nl.span(nl.thread_index(), _SLOTS_AHEAD if count > _SLOTS_AHEAD else 0, _THREADS):
        nl.prefetch_to_l2(nl.floats_from(own, slots.tokens[slot]).data)
    for slot in nl.span(nl.thread_index(), count, _THREADS):
        if slot + _SLOTS_AHEAD < count:
            nl.prefetch_to_l2(nl.floats_from(own, slots.tokens[slot + _SLOTS_AHEAD]).data)
        at, mark = i64(slots.tokens[slot]), slots.marks[slot]
        value = nl.read_float(own, at)
        value = softcap(value, cap) if cap else value
        value += _bias_in(slots, slot) if has_biases else f32(0)
        if mark:
            value = repeated(value, history.repetition)
            value -= subtracted_for(history, i64(mark // _ONCE_GENERATED))
        if nl.address_of(patches):
            nl.cast(patches, f32)[values_start + slot] = value
        else:
            nl.write_float(own, at, value)


@pure
@functools.lru_cache(maxsize=1024)
def _divide(gpu: Any, rows: int, groups: int, ids: int, slot_words: int) -> tuple[int, int]:
    """A part's groups, which are whole tiles, and its words of shared memory.

    They are so few that spread-out ids fit, and that a few long rows occupy the GPU.
    """
    room = (gpu.shared_bytes // _BLOCKS - _RESERVED_BYTES) // 4
    words = 2 * groups + min(ids, groups * GROUP) * slot_words
    to_fit = nl.ceil_div(words + words // 8, room)
    to_occupy = min(_BLOCKS * gpu.multiprocessors // rows, nl.ceil_div(groups + ids, _THREADS))
    parts = min(max(to_fit, to_occupy), _MOST_PARTS, (2**31 - 1) // rows)
    each = nl.ceil_div(groups, parts * _TILE_GROUPS) * _TILE_GROUPS
    # What is left is the L1 cache, from which the ids are read again.
    return each, min(max(nl.ceil_div(2 * words, parts), _LEAST_SHARED_WORDS), room)


def _parts_for(context: Any, logits: Logits, histories: Histories) -> tuple[_Parts, int]:
    """All but the scratch's address, and the most slots that a row has."""
    groups, ids = math.prod(split_row(logits.vocabulary)) * _TILE_GROUPS, widest(histories)
    slot_words = _BIASED_SLOT_WORDS if histories.biased.width else _SLOT_WORDS
    each, shared_words = _divide(context.gpu, logits.rows, groups, ids, slot_words)
    slots, scratch_words = min(ids, logits.vocabulary), 0
    if 2 * each + min(slots, each * GROUP) * slot_words > shared_words:
        scratch_words = 2 * groups + slots * slot_words
    sizes = nl.ceil_div(groups, each), each, groups, slot_words, shared_words
    return _Parts(*sizes, logits.rows * ids <= _MOST_PREFETCHED, nl.ABSENT, scratch_words), slots


def _launch(
    context: Any, logits: Logits, histories: Histories, parts: _Parts, target: Adjustments
) -> None:
    blocks, arguments = logits.rows * parts.per_row, (logits, histories, parts, target)
    context.launch(penalties_kernel, blocks, *arguments, shared_bytes=4 * parts.shared_words)


def penalize(context: Any, logits: Logits, histories: Histories) -> None:
    if not histories.biased.width and widest(histories) <= MOST_SHORT_IDS:
        context.launch(penalize_short_histories, logits.rows, logits, histories)
        return
    parts = _parts_for(context, logits, histories)[0]
    if parts.scratch_words:
        parts = parts._replace(scratch=context.scratch(logits.rows * parts.scratch_words * 4)[0])
    _launch(context, logits, histories, parts, UNADJUSTED)


def with_patches(
    context: Any, logits: Logits, histories: Histories, adjustments: Adjustments
) -> Adjustments:
    parts, slots = _parts_for(context, logits, histories)
    words = HEADER_WORDS + 2 * parts.groups + (slots + 1 & -2)  # pairs are read at once
    patches, scratch = context.scratch(
        logits.rows * words * 4, logits.rows * parts.scratch_words * 4
    )
    adjustments = adjustments._replace(patches=patches, patch_words=words)
    _launch(context, logits, histories, parts._replace(scratch=scratch), adjustments)
    return adjustments
