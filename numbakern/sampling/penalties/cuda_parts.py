"""Dividing a row's ids among the *parts* of its vocabulary, on the GPU.

With few parts, each block gathers its own from the row's lists. With many, that would read the
lists too often, so a counting sort groups them first.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32
from numbakern.sampling.penalties import (
    BIASED,
    GENERATED,
    PROMPTED,
    Histories,
    History,
    IdList,
    history_of,
)
from numbakern.sampling.rows import Logits

THREADS = 512
#: The ids that a thread asks memory for before it waits for any.
_HELD = 8
#: A warp takes consecutive ids, so that a short list leaves most warps nothing to do.
_WARP_IDS = _HELD * nl.WARP
IDS_AT_ONCE = _HELD * THREADS
_held_tokens, _held_biases = nl.local_array(u32, _HELD), nl.local_array(f32, _HELD)
_PADDING = 0xFFFFFFFF
#: The sort has a thread for each part.
MOST_PARTS = THREADS
#: The ids so far inside the part, below it, and placed in scratch.
_INSIDE, _BELOW, _PLACED = range(3)
_tallies, _cursors = nl.shared_array(i32, 3), nl.shared_array(i32, MOST_PARTS)
_KIND_BITS = 2


class Parts(NamedTuple):
    """scratch: [rows, scratch_words]. A row's starts with room for all its `Entries`."""

    per_row: i32
    tokens: i32  # of each part, in whole tiles
    most_ids: i32  # of a row
    sorters: i32  # the blocks that sort a row's ids, or 0
    counts: Pointer[i32]  # [rows, sorters + 2, per_row]: see `sort_ids`
    scratch: Pointer[u32]
    scratch_words: i64


class Part(NamedTuple):
    row: i64
    number: i32
    first: i32  # a token
    tokens: i32  # those within the vocabulary


class Entries(NamedTuple):
    """A part's ids, in any order."""

    words: Pointer[u32]  # a token, counted from the part's first, and below it its list's kind
    biases: Pointer[f32]
    length: i32


@nl.device_function
def entry_at(entries: Entries, part: Part, at: i32) -> tuple[i32, i32]:
    """Its token and kind. The token is the part's even if the ids are being overwritten."""
    word = entries.words[at]
    return i32(min(u32(word >> _KIND_BITS), u32(part.tokens - 1))), i32(word & 3)


@nl.device_function
def _entries_in_scratch(parts: Parts, row: i64, start: i32, count: i32) -> Entries:
    words = parts.scratch + (row * parts.scratch_words + start)
    return Entries(words, nl.cast(words, f32) + parts.most_ids, count)


def _make_visit(visit: Callable[..., Any]) -> Callable[..., Any]:
    """Make ``visit_ids(history, biases, block, blocks, state)``, for blocks that share a row.

    A whole warp calls ``visit(state, kind, tokens, biases)``, with `_HELD` of each for a lane.
    """

    @nl.device_function
    def visit_list(
        ids: IdList, kind: i64, biases: Pointer[f32], share: tuple[i32, i32], state: Any
    ) -> None:
        tokens, amounts, length = _held_tokens(), _held_biases(), i32(ids.end - ids.start)
        for first in nl.span(share[0], length, share[1]):
            at, left = (
                ids.start + i32(first + nl.lane_index()),
                i32(length - first - nl.lane_index()),
            )
            wide, narrow = nl.cast(ids.entries.data, i64) + at, nl.cast(ids.entries.data, u32) + at
            for held in nl.unroll(_HELD):
                has_bias = kind == BIASED and i32(held * nl.WARP) < left
                amounts[held] = (biases + at)[held * nl.WARP] if has_bias else f32(0)
            if ids.entries.wide:
                for held in nl.unroll(_HELD):
                    token = wide[held * nl.WARP] if i32(held * nl.WARP) < left else -1
                    tokens[held] = u32(_PADDING) if i32(token >> 32) else u32(token)
            else:
                for held in nl.unroll(_HELD):
                    is_listed = i32(held * nl.WARP) < left
                    tokens[held] = narrow[held * nl.WARP] if is_listed else u32(_PADDING)
            visit(state, kind, tokens, amounts)

    @nl.device_function
    def visit_ids(
        history: History, biases: Pointer[f32], block: i32, blocks: i32, state: Any
    ) -> None:
        each = i32(nl.block_size() * _HELD)
        share = i32(block * each + nl.uniform_warp_index() * _WARP_IDS), i32(blocks * each)
        generated, prompted, biased = history.lists
        visit_list(generated, GENERATED, biases, share, state)
        visit_list(prompted, PROMPTED, biases, share, state)
        visit_list(biased, BIASED, biases, share, state)

    return visit_ids


@_make_visit
@nl.device_function
def _gather(
    state: tuple[Part, Entries], kind: i64, tokens: Pointer[u32], biases: Pointer[f32]
) -> None:
    """Tally them all, and list in shared memory as many as there is room for."""
    (part, room), counts = state, i32(0)
    for held in nl.unroll(_HELD):  # in the two halves of a word
        counts = i32(counts + (i32(1 << 16) if tokens[held] < u32(part.first) else i32(0)))
        tokens[held] -= part.first
        counts = i32(counts + (tokens[held] < u32(part.tokens)))
    running, at = nl.warp_prefix_count(counts), i32(0)
    both = nl.shuffle(running, nl.WARP - 1)
    if nl.lane_index() <= _BELOW:
        at = nl.atomic_add(_tallies() + nl.lane_index(), both >> 16 * nl.lane_index() & 0xFFFF)
    at = nl.shuffle(at, _INSIDE)
    if i32(at + (both & 0xFFFF)) <= room.length:
        place = nl.shared_address(room.words + i32(at + (running - counts & 0xFFFF)))
        for held in nl.unroll(_HELD):
            is_inside = tokens[held] < u32(part.tokens)
            nl.store_in_shared_if(place, tokens[held] << _KIND_BITS | kind, is_inside)
            if kind == BIASED:
                nl.store_in_shared_if(
                    place + 4 * room.length, nl.float_bits(biases[held]), is_inside
                )
            place = i32(place + 4) if is_inside else place


@nl.device_function
def _write_entry(entries: Entries, at: i32, token: u32, kind: i64, bias: f32) -> None:
    if u32(at) < u32(entries.length):
        entries.words[at] = token << _KIND_BITS | kind
        if kind == BIASED:
            entries.biases[at] = bias


@_make_visit
@nl.device_function
def _spill(
    state: tuple[Part, Entries], kind: i64, tokens: Pointer[u32], biases: Pointer[f32]
) -> None:
    part, entries = state
    for held in nl.unroll(_HELD):
        token = u32(tokens[held] - part.first)
        if token < u32(part.tokens):
            _write_entry(entries, nl.atomic_add(_tallies() + _PLACED, 1), token, kind, biases[held])


@_make_visit
@nl.device_function
def _place(
    state: tuple[u32, u32, Entries], kind: i64, tokens: Pointer[u32], biases: Pointer[f32]
) -> None:
    vocabulary, part_tokens, entries = state
    for held in nl.unroll(_HELD):
        if tokens[held] < vocabulary:
            part = u32(tokens[held] // part_tokens)
            at, token = nl.atomic_add(_cursors() + part, 1), u32(tokens[held] - part * part_tokens)
            _write_entry(entries, at, token, kind, biases[held])


@nl.device_function
def _counts_of(parts: Parts, row: i64, sorter: i32) -> Pointer[i32]:
    return parts.counts + (row * (parts.sorters + 2) + sorter) * parts.per_row


@nl.device_function
def clear_tallies() -> None:
    if nl.thread_index() <= _PLACED:
        _tallies()[nl.thread_index()] = 0


@nl.device_function
def entries_of(
    history: History, biases: Pointer[f32], parts: Parts, part: Part, room: Entries
) -> tuple[Entries, i32]:
    """By a whole block, after `clear_tallies` and a barrier. Also give the earlier parts' ids.

    They are in `room` if they fit. It is in shared memory, and its biases follow its words.
    """
    if parts.sorters:
        starts = _counts_of(parts, part.row, parts.sorters) + part.number
        return _entries_in_scratch(parts, part.row, starts[0], starts[parts.per_row]), starts[0]
    _gather(history, biases, i32(0), i32(1), (part, room))
    nl.sync_block()
    count, below = _tallies()[_INSIDE], _tallies()[_BELOW]
    if count <= room.length:
        return Entries(room.words, room.biases, count), below
    entries = _entries_in_scratch(parts, part.row, below, count)
    _spill(history, biases, i32(0), i32(1), (part, entries))
    nl.sync_block()
    return entries, below


@nl.device_function
def _find_cursor(parts: Parts, row: i64, sorter: i32) -> i32:
    """Where the sorter's ids go for this thread's part."""
    part, total, earlier = nl.thread_index(), i32(0), i32(0)
    for other in nl.span(0, parts.sorters if part < parts.per_row else 0, 1):
        count = _counts_of(parts, row, other)[part]
        total, earlier = i32(total + count), i32(earlier + count * (other < sorter))
    start = i32(nl.block_prefix_count(total, THREADS // nl.WARP)[0] - total)
    if sorter == 0 and part < parts.per_row:
        starts = _counts_of(parts, row, parts.sorters) + part
        starts[0], starts[parts.per_row] = start, total
    return i32(start + earlier)


@jit.cuda_kernel(THREADS, 2)
def sort_ids(logits: Logits, histories: Histories, parts: Parts, places: i32) -> None:
    """Counting sort of each row's ids by part, into its scratch. A row has `parts.sorters` blocks.

    In a first launch, each counts its ids of every part. A second `places` them, and writes after
    those counts each part's start, and then its count.
    """
    nl.wait_for_inputs()
    row = i64(u32(nl.block_index()) // u32(parts.sorters))
    sorter, history = i32(nl.block_index() - row * parts.sorters), history_of(histories, row)
    entries = _entries_in_scratch(parts, row, i32(0), parts.most_ids if places else i32(0))
    _cursors()[nl.thread_index()] = _find_cursor(parts, row, sorter) if places else i32(0)
    nl.sync_block()
    state = u32(logits.vocabulary), u32(parts.tokens), entries
    _place(history, histories.biases, sorter, parts.sorters, state)
    nl.sync_block()
    if not places and nl.thread_index() < parts.per_row:
        _counts_of(parts, row, sorter)[nl.thread_index()] = _cursors()[nl.thread_index()]
