"""Penalties on the CPU. A task owns every so-manyth row, and one table of bits for them all."""

from typing import Any, NamedTuple

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32, u64
from numbakern.sampling.adjustments import Adjustments
from numbakern.sampling.penalties import (
    BIASED,
    GENERATED,
    PROMPTED,
    Histories,
    History,
    IdList,
    history_of,
    subtracted_for,
    widest,
)
from numbakern.sampling.rows import TILE, Logits, split_row
from numbakern.sampling.rows.patches import (
    BIAS,
    HEADER_WORDS,
    PATCH_WORDS,
    REPETITION,
    SUBTRACTED,
    TOKEN,
    patched,
    repeated,
)

_WORD_BITS, _WORD_SHIFT = 64, 6
_TILE_WORDS = TILE // _WORD_BITS
#: With under one id for this many words of the table, only the words that they name are visited.
_SPARSE_WORDS = 4
#: How many tokens ahead memory is asked for a logit.
_AHEAD = 16
_TASKS_PER_THREAD, _NANOSECONDS_PER_ID, _NANOSECONDS_PER_ROW = 4, 5, 50
_UNASSIGNED, _CHUNK = -1, 256
_slots_and_tokens = nl.local_array(i32, 2 * _CHUNK)


class _Memory(NamedTuple):
    """Each task has `task_bytes`: a table of `words`, and for changing logits, its slots."""

    start: Pointer[nl.u8]
    task_bytes: i64
    words: i64
    tasks: i64


class _Table(NamedTuple):
    bits: Pointer[i64]
    firsts: Pointer[i32]  # the slot of each word's lowest bit
    words: i64
    vocabulary: u64


@nl.device_function
def _table_of(memory: _Memory, task: i64, vocabulary: i64) -> _Table:
    bits = nl.cast(memory.start + task * memory.task_bytes, i64)
    return _Table(bits, nl.cast(bits + memory.words, i32), memory.words, u64(vocabulary))


@nl.device_function
def _token_at(ids: IdList, at: i64) -> i64:
    data, is_wide = ids.entries.data, ids.entries.wide
    return nl.cast(data, i64)[at] if is_wide else i64(nl.cast(data, i32)[at])


@nl.device_function
def _clear(table: _Table, history: History, is_sparse: bool) -> None:
    if not is_sparse:
        for word in range(table.words):
            table.bits[word] = 0
        return
    for ids in history.lists:
        for at in range(ids.start, ids.end):
            token = _token_at(ids, at)
            if u64(token) < table.vocabulary:
                table.bits[token >> _WORD_SHIFT] = 0
                table.firsts[token >> _WORD_SHIFT] = _UNASSIGNED


@nl.device_function
def _assign_slots(table: _Table, history: History, is_sparse: bool) -> i64:
    """Give their number. Unless `is_sparse`, they are in the tokens' order."""
    _clear(table, history, is_sparse)
    for ids in history.lists:
        for at in range(ids.start, ids.end):
            token = _token_at(ids, at)
            if u64(token) < table.vocabulary:
                table.bits[token >> _WORD_SHIFT] |= 1 << (token & _WORD_BITS - 1)
    count = 0
    if not is_sparse:
        for word in range(table.words):
            table.firsts[word], count = count, count + nl.popcount(table.bits[word])
        return count
    for ids in history.lists:
        for at in range(ids.start, ids.end):
            token = _token_at(ids, at)
            word = token >> _WORD_SHIFT
            if u64(token) < table.vocabulary and table.firsts[word] == _UNASSIGNED:
                table.firsts[word], count = count, count + nl.popcount(table.bits[word])
    return count


@nl.device_function
def _find_slots(table: _Table, ids: IdList, first: i64, count: i64, slots: Pointer[i32]) -> None:
    """Ahead of their use: a load may have to wait until each earlier store's address is known."""
    for at in nl.span(0, count, 1):
        token, slot = _token_at(ids, first + at), _UNASSIGNED
        if u64(token) < table.vocabulary:
            word = token >> _WORD_SHIFT
            before = nl.popcount(table.bits[word] & (1 << (token & _WORD_BITS - 1)) - 1)
            slot = table.firsts[word] + before
        slots[2 * at], slots[2 * at + 1] = slot, token


@nl.device_function
def _collect(
    table: _Table, history: History, biases: Pointer[f32], is_sparse: bool, patches: Pointer[u32]
) -> i64:
    """Write a patch for each distinct token, and give their number."""
    count, floats = _assign_slots(table, history, is_sparse), nl.cast(patches, f32)
    for at in nl.span(0, count * PATCH_WORDS, PATCH_WORDS):
        patches[at + TOKEN], floats[at + BIAS] = 0, f32(0)
        floats[at + REPETITION], patches[at + SUBTRACTED] = f32(1), 0
    slots = _slots_and_tokens()
    for kind in nl.unroll(3):
        ids = history.lists[kind]
        for first in range(ids.start, ids.end, _CHUNK):
            length = min(ids.end - first, _CHUNK)
            _find_slots(table, ids, first, length, slots)
            for at in nl.span(0, length, 1):
                if slots[2 * at] == _UNASSIGNED:
                    continue
                patch = patches + slots[2 * at] * PATCH_WORDS
                patch[TOKEN] = slots[2 * at + 1]
                if kind == BIASED:
                    nl.cast(patch, f32)[BIAS] += biases[first + at]
                else:
                    nl.cast(patch, f32)[REPETITION] = history.repetition
                if kind == GENERATED:
                    patch[SUBTRACTED] += 1  # a count, until the loop below
    for at in nl.span(SUBTRACTED, count * PATCH_WORDS, PATCH_WORDS):
        floats[at] = subtracted_for(history, patches[at])
    return count


@nl.device_function
def _address_in(logits: Logits, at: i64) -> Pointer[nl.u8]:
    return nl.floats_from(logits.values, at).data


@nl.device_function
def _penalize_once_each(
    logits: Logits, start: i64, table: _Table, history: History, is_sparse: bool, seen: Pointer[i32]
) -> None:
    """With no bias and no frequency, nothing adds up, and a list of distinct tokens is enough."""
    _clear(table, history, is_sparse)
    for kind in range(PROMPTED + 1):
        ids, count = history.lists[kind], 0
        for at in range(ids.start, ids.end):
            token = _token_at(ids, at)
            if u64(token) < table.vocabulary:
                bits, place = table.bits[token >> _WORD_SHIFT], token & _WORD_BITS - 1
                table.bits[token >> _WORD_SHIFT] = bits | 1 << place
                seen[count], count = token, count + (~bits >> place & 1)
        subtracted = history.presence if kind == GENERATED else f32(0)
        for slot in nl.span(0, count, 1):
            nl.prefetch(_address_in(logits, start + seen[slot + _AHEAD]))
            value = repeated(nl.read_float(logits.values, start + seen[slot]), history.repetition)
            nl.write_float(logits.values, start + seen[slot], value - subtracted)


@jit.CpuKernel
def penalties_kernel(task: i64, logits: Logits, histories: Histories, memory: _Memory) -> None:
    """Bias and penalize logits[rows, vocabulary] in place."""
    table = _table_of(memory, task, logits.vocabulary)
    slots = table.firsts + table.words
    for number in range(task, logits.rows, memory.tasks):
        history, start = history_of(histories, number), number * logits.stride
        is_sparse, biased = history.length * _SPARSE_WORDS < table.words, history.lists[BIASED]
        if history.frequency == f32(0) and biased.start == biased.end:
            _penalize_once_each(logits, start, table, history, is_sparse, slots)
            continue
        patches = nl.cast(slots, u32)
        count = _collect(table, history, histories.biases, is_sparse, patches)
        for at in nl.span(0, count * PATCH_WORDS, PATCH_WORDS):
            nl.prefetch(_address_in(logits, start + patches[at + _AHEAD * PATCH_WORDS + TOKEN]))
            index = start + patches[at + TOKEN]
            value = patched(nl.read_float(logits.values, index), patches + at)
            nl.write_float(logits.values, index, value)


@jit.CpuKernel
def patches_kernel(
    task: i64, logits: Logits, histories: Histories, memory: _Memory, target: Adjustments
) -> None:
    """Write the patches of logits[rows, vocabulary], whose values it does not read."""
    table, tiles = _table_of(memory, task, logits.vocabulary), memory.words // _TILE_WORDS
    for number in range(task, logits.rows, memory.tasks):
        history, words = history_of(histories, number), target.patches + number * target.patch_words
        starts, words[0] = words + HEADER_WORDS, 0
        if history.length:
            count = _collect(table, history, histories.biases, False, starts + (tiles + 1))
            for tile in nl.span(0, tiles, 1):
                starts[tile] = table.firsts[tile * _TILE_WORDS]
            words[0] = starts[tiles] = count


def _tiles(logits: Logits) -> int:
    splits, tiles = split_row(logits.vocabulary)
    return splits * tiles


def _launch(
    context: CpuContext,
    kernel: jit.CpuKernel,
    logits: Logits,
    histories: Histories,
    memory: _Memory,
    *others: Any,
) -> None:
    each = _NANOSECONDS_PER_ROW + _NANOSECONDS_PER_ID * widest(histories)
    context.launch(kernel, memory.tasks, logits.rows * each, logits, histories, memory, *others)


def _memory_for(context: CpuContext, logits: Logits, slots: int) -> _Memory:
    """All but its address."""
    words = _tiles(logits) * _TILE_WORDS
    task_bytes = words * (8 + 4) + slots * PATCH_WORDS * 4 + nl.CACHE_LINE - 1 & -nl.CACHE_LINE
    tasks = min(logits.rows, _TASKS_PER_THREAD * context.threads)
    return _Memory(nl.ABSENT, task_bytes, words, tasks)


def penalize(context: CpuContext, logits: Logits, histories: Histories) -> None:
    memory = _memory_for(context, logits, min(widest(histories), logits.vocabulary) + _AHEAD + 1)
    (start,) = context.scratch(memory.tasks * memory.task_bytes)
    _launch(context, penalties_kernel, logits, histories, memory._replace(start=start))


def with_patches(
    context: CpuContext, logits: Logits, histories: Histories, adjustments: Adjustments
) -> Adjustments:
    memory, slots = _memory_for(context, logits, 0), min(widest(histories), logits.vocabulary)
    words = HEADER_WORDS + _tiles(logits) + 1 + slots * PATCH_WORDS
    start, patches = context.scratch(memory.tasks * memory.task_bytes, logits.rows * words * 4)
    adjustments = adjustments._replace(patches=patches, patch_words=words)
    _launch(context, patches_kernel, logits, histories, memory._replace(start=start), adjustments)
    return adjustments
