"""Penalties on the GPU. A block owns a part of a row's vocabulary: see `cuda_parts`.

Its table is in shared memory. So are its entries and slots where they fit, and otherwise they are
in the row's scratch. `cuda_short` needs none of these.
"""

import functools
import math
from typing import Any, NamedTuple

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.tracing import pure
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32
from numbakern.sampling.adjustments import UNADJUSTED, Adjustments
from numbakern.sampling.penalties import (
    BIASED,
    GENERATED,
    PROMPTED,
    Histories,
    History,
    history_of,
    reads_arrays,
    subtracted_for,
    widest,
)
from numbakern.sampling.penalties.cuda_biases import (
    SUM_WORDS,
    BiasSums,
    add_bias,
    bias_in,
    bias_sums_at,
    clear_sum,
    measure_bias,
)
from numbakern.sampling.penalties.cuda_parts import (
    IDS_AT_ONCE,
    MOST_PARTS,
    THREADS,
    Entries,
    Part,
    Parts,
    clear_tallies,
    entries_of,
    entry_at,
    sort_ids,
)
from numbakern.sampling.penalties.cuda_short import MOST_SHORT_IDS, penalize_short_histories
from numbakern.sampling.rows import GROUP, MASK_SHIFT, TILE, Logits, split_row
from numbakern.sampling.rows.patches import HEADER_WORDS, bit_for, repeated
from numbakern.sampling.softcap import softcap, valid_softcap

_BLOCKS = 2
#: The blocks that may each read all of a row's ids, and those that sort them if more are needed.
_MOST_READERS = 16
#: Of each block's share of an SM: what the driver and the collectives take.
_RESERVED_BYTES = 2048
#: The logits of this many slots are on their way from memory.
_SLOTS_AHEAD = 2 * THREADS
#: A slot is a token and a mark. With biases it also has their sum.
_SLOT_WORDS = 2
#: A mark holds this flag, and above it how often the token was generated.
_IN_PROMPT, _ONCE_GENERATED = 1, 2


class _Layout(NamedTuple):
    """A block's shared memory has the table, then `entries`, and then `slots`."""

    groups: i32  # of a row
    entries: i32
    slots: i32
    entry_words: i32
    slot_words: i32


class _Slots(NamedTuple):
    tokens: Pointer[u32]
    marks: Pointer[u32]
    sums: BiasSums
    length: i32
    has_biases: bool


class _Target(NamedTuple):
    logits: nl.Floats  # from the part's first
    softcap: f32
    values: Pointer[f32]  # for each slot, or null to change the logits


@nl.device_function
def _pair_for(group: i32) -> Pointer[u32]:
    """The table has, for each 32 tokens as `bit_for` orders them, their bits and the first slot."""
    return nl.dynamic_shared() + i32(2 * group)


@nl.device_function
def _slot_of(token: i32) -> i32:
    bit = bit_for(token)
    bits, first = nl.load_2_words(_pair_for(i32(bit >> MASK_SHIFT)))
    return i32(first + nl.popcount(u32(bits & (1 << (bit & GROUP - 1)) - 1)))


@nl.device_function
def _tiles_per_warp(groups: i32) -> i32:
    return i32(groups + nl.block_size() - 1 >> nl.trailing_zeros(nl.block_size()))


@nl.device_function
def _assign_slots(part: Part, groups: i32, entries: Entries, logits: nl.Floats) -> i32:
    """Tile after tile, which suits the logits' memory. Give their number."""
    for at in nl.span(nl.thread_index(), entries.length, nl.block_size()):
        token = entry_at(entries, part, at)[0]
        bit = bit_for(token)
        nl.atomic_or(_pair_for(i32(bit >> MASK_SHIFT)), 1 << (bit & GROUP - 1))
        if entries.length <= _SLOTS_AHEAD:
            nl.prefetch_to_l2(nl.floats_from(logits, token).data)
    nl.sync_block()
    each, mine = i32(_tiles_per_warp(groups) * nl.WARP), i32(0)
    first = i32(nl.warp_index() * each + nl.lane_index())
    end = min(i32((nl.warp_index() + 1) * each), groups)
    for group in nl.span(first, end, nl.WARP):
        mine = i32(mine + nl.popcount(_pair_for(group)[0]))
    running, count = nl.block_prefix_count(mine, nl.block_size() >> 5)
    slot = nl.shuffle(i32(running - mine), 0)
    for group in nl.span(first, end, nl.WARP):
        mine = i32(nl.popcount(_pair_for(group)[0]))
        running = i32(slot + nl.warp_prefix_count(mine))
        _pair_for(group)[1], slot = running - mine, nl.shuffle(running, nl.WARP - 1)
    return count


@nl.device_function
def _fill_slots(part: Part, entries: Entries, slots: _Slots) -> None:
    for slot in nl.span(nl.thread_index(), slots.length, nl.block_size()):
        slots.marks[slot] = 0
        if slots.has_biases:
            clear_sum(slots.sums, slot)
    nl.sync_block()
    for at in nl.span(nl.thread_index(), entries.length, nl.block_size()):
        token, kind = entry_at(entries, part, at)
        slot = min(_slot_of(token), i32(slots.length - 1))
        slots.tokens[slot] = token
        if kind == GENERATED:
            nl.atomic_add(slots.marks + slot, _ONCE_GENERATED)
        elif kind == PROMPTED:
            nl.atomic_or(slots.marks + slot, _IN_PROMPT)
        elif slots.has_biases:
            measure_bias(slots.sums, slot, entries.biases[at])
    nl.sync_block()
    if slots.has_biases:
        for at in nl.span(nl.thread_index(), entries.length, nl.block_size()):
            token, kind = entry_at(entries, part, at)
            if kind == BIASED:
                add_bias(
                    slots.sums, min(_slot_of(token), i32(slots.length - 1)), entries.biases[at]
                )
        nl.sync_block()


@nl.device_function
def _token_in(part: Part, slots: _Slots, slot: i32) -> u32:
    return min(slots.tokens[slot], u32(part.tokens - 1))


@nl.device_function
def _apply(history: History, part: Part, slots: _Slots, slot: i32, target: _Target) -> None:
    token, mark = _token_in(part, slots, slot), slots.marks[slot]
    value = nl.read_float(target.logits, token)
    value = softcap(value, target.softcap) if target.softcap else value
    value += bias_in(slots.sums, slot) if slots.has_biases else f32(0)
    if mark:
        value = repeated(value, history.repetition)
        value -= subtracted_for(history, i64(mark // _ONCE_GENERATED))
    if nl.address_of(target.values):
        target.values[slot] = value
    else:
        nl.write_float(target.logits, token, value)


@nl.device_function
def _penalize_part(
    history: History, part: Part, entries: Entries, words: Pointer[u32], count: i32, target: _Target
) -> None:
    biased = history.lists[BIASED]
    sums = bias_sums_at(words + 2 * count, count)
    slots = _Slots(words, words + count, sums, count, biased.end > biased.start)
    _fill_slots(part, entries, slots)
    ahead = nl.thread_index() if entries.length > _SLOTS_AHEAD else count
    for slot in nl.span(nl.thread_index(), count, nl.block_size()):
        while ahead < min(count, i32(slot + _SLOTS_AHEAD + 1)):
            nl.prefetch_to_l2(nl.floats_from(target.logits, _token_in(part, slots, ahead)).data)
            ahead = i32(ahead + nl.block_size())
        _apply(history, part, slots, slot, target)


@jit.cuda_kernel(THREADS, _BLOCKS)
def penalties_kernel(
    logits: Logits, histories: Histories, parts: Parts, layout: _Layout, adjustments: Adjustments
) -> None:
    """Bias and penalize logits[rows, vocabulary]: into `adjustments.patches`, or else in place."""
    row = i64(u32(nl.block_index()) // u32(parts.per_row))
    number = i32(nl.block_index() - row * parts.per_row)
    first = i32(number * parts.tokens)
    part = Part(row, number, first, i32(max(min(parts.tokens, logits.vocabulary - first), 0)))
    first_group = i32(first >> MASK_SHIFT)
    groups = min(i32(parts.tokens >> MASK_SHIFT), i32(layout.groups - first_group))
    for group in nl.span(nl.thread_index(), groups, nl.block_size()):
        _pair_for(group)[0] = 0
    clear_tallies()
    nl.sync_block()
    if reads_arrays(histories):
        nl.wait_for_inputs()
    history = history_of(histories, row)
    nl.wait_for_inputs()  # late, so that the arithmetic above overlaps it
    patches = adjustments.patches + row * adjustments.patch_words
    if nl.address_of(patches) and number + nl.thread_index() == 0:
        patches[0] = history.length != 0
    if history.length == 0:
        return

    cap = valid_softcap(nl.read_setting(adjustments.softcap, row))
    own, words = nl.floats_from(logits.values, row * logits.stride + first), _pair_for(groups)
    room = Entries(words, nl.cast(words, f32) + layout.entries, layout.entries)
    entries, below = entries_of(history, histories.biases, parts, part, room)
    count, earlier = _assign_slots(part, groups, entries, own), min(below, first)
    values, values_start = nl.cast(0, f32), HEADER_WORDS + 2 * layout.groups + earlier
    if nl.address_of(patches):
        values = nl.cast(patches, f32) + values_start
    target = _Target(own, cap, values)
    # Two copies, since atomics are faster on memory that is known to be shared.
    if count <= layout.slots:
        words = words + layout.entries * layout.entry_words
        _penalize_part(history, part, entries, words, count, target)
    else:
        start = parts.most_ids * layout.entry_words + earlier * (layout.slot_words + 1 & -2)
        spare = parts.scratch + (row * parts.scratch_words + start)
        _penalize_part(history, part, entries, spare, count, target)
    if nl.address_of(patches):
        for group in nl.span(nl.thread_index(), groups, nl.block_size()):
            pair = patches + (HEADER_WORDS + 2 * (first_group + group))
            pair[0], pair[1] = _pair_for(group)[0], values_start + _pair_for(group)[1]


@pure
@functools.lru_cache(maxsize=1024)
def _divide(gpu: Any, rows: int, vocabulary: int, ids: int, has_biases: bool) -> tuple[int, ...]:
    """Parts are so small that spread-out ids fit, and that a few long rows occupy the GPU."""
    tiles, ids = math.prod(split_row(vocabulary)), ids + 1 & -2  # what follows them is aligned
    entry_words, slot_words = (2, _SLOT_WORDS + SUM_WORDS) if has_biases else (1, _SLOT_WORDS)
    groups, slots = tiles * TILE // GROUP, min(ids, vocabulary)
    room = (gpu.shared_bytes // _BLOCKS - _RESERVED_BYTES) // 4

    def tiles_that_fit(words: int) -> int:
        return max(tiles * room // (2 * groups + words + words // 8), 1)

    each, sorters = tiles_that_fit(ids * entry_words + slots * slot_words), 0
    if each * _MOST_READERS < tiles:
        each = max(tiles_that_fit(slots * slot_words), nl.ceil_div(tiles, MOST_PARTS))
        sorters = min(nl.ceil_div(ids, IDS_AT_ONCE), _MOST_READERS)
    to_occupy = min(_BLOCKS * gpu.multiprocessors // rows, nl.ceil_div(groups + ids, THREADS))
    each = min(each, nl.ceil_div(tiles, min(max(to_occupy, 1), _MOST_READERS)))
    per_row = nl.ceil_div(tiles, each)
    each = nl.ceil_div(tiles, per_row)
    table = 2 * each * TILE // GROUP
    held = min((room - table) // (slot_words + (0 if sorters else entry_words)) & -2, ids)
    entries, scratch_words = 0 if sorters else held, 0
    if entries < ids:
        scratch_words = ids * entry_words + slots * (slot_words + 1 & -2)
    shared_bytes = 4 * (table + entries * entry_words + held * slot_words)
    layout = groups, entries, held, entry_words, slot_words
    return per_row, each * TILE, ids, sorters, scratch_words, shared_bytes, *layout


def _launch(
    context: Any, logits: Logits, histories: Histories, adjustments: Adjustments, patches: bool
) -> Adjustments:
    rows, has_biases = logits.rows, bool(histories.biased.width)
    sizes = _divide(context.gpu, rows, logits.vocabulary, widest(histories), has_biases)
    per_row, tokens, ids, sorters, scratch_words, shared_bytes, *others = sizes
    layout, patch_words, counts, scratch = _Layout(*others), 0, nl.ABSENT, nl.ABSENT
    if patches:  # pairs are read at once
        patch_words = HEADER_WORDS + 2 * layout.groups + (min(ids, logits.vocabulary) + 1 & -2)
    if patches or scratch_words:
        words = patch_words, (sorters + 2) * per_row, scratch_words
        first, counts, scratch = context.scratch(*(4 * rows * each for each in words))
    if patches:
        adjustments = adjustments._replace(patches=first, patch_words=patch_words)
    parts = Parts(per_row, tokens, ids, sorters, counts, scratch, scratch_words)
    if sorters:
        for places in (False, True):
            context.launch(sort_ids, rows * sorters, logits, histories, parts, places)
    arguments = logits, histories, parts, layout, adjustments
    blocks, threads = rows * per_row, THREADS if ids > IDS_AT_ONCE else THREADS // 2
    context.launch(penalties_kernel, blocks, *arguments, threads=threads, shared_bytes=shared_bytes)
    return adjustments


def penalize(context: Any, logits: Logits, histories: Histories) -> None:
    if not histories.biased.width and widest(histories) <= MOST_SHORT_IDS:
        context.launch(penalize_short_histories, logits.rows, logits, histories)
    else:
        _launch(context, logits, histories, UNADJUSTED, patches=False)


def with_patches(
    context: Any, logits: Logits, histories: Histories, adjustments: Adjustments
) -> Adjustments:
    return _launch(context, logits, histories, adjustments, patches=True)
