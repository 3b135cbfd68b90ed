"""A request's distinct keys, by a bitmap of all possible keys, on both devices.

Where those are not too many, it takes four launches, and a radix sort three for each digit.
"""

from typing import Any, NamedTuple

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import INT32, INT64
from numbakern.runtime.host.buffer import Buffer
from numbakern.runtime.lang import Pointer, i32, i64

_WORD_SHIFT, _BIT_MASK = 6, 63
#: On the CPU and on a GPU: the most words for each key, and the least words in a chunk.
_WORDS_PER_KEY, _CHUNK = {False: 2, True: 16}, {False: 4096, True: 128}
_MOST_CHUNKS = 2048
_KEY_NANOSECONDS = 5


class _Bitmap(NamedTuple):
    keys: nl.Integers  # [length]
    unique: Pointer[i32]  # [length], or of int64 as the keys are
    counts: Pointer[i32]  # [length], or null
    words: Pointer[i64]  # [size]
    ranks: Pointer[i32]  # [size] the bits before each word, if there are `counts`
    totals: Pointer[i32]  # [chunks] a chunk's bits
    length: i64
    largest: i64
    size: i64
    chunk_size: i64
    chunks: i64


@nl.device_function
def clamped_key(keys: nl.Integers, position: i64, largest: i64) -> i64:
    key = nl.read_integer(keys, position)
    return key if 0 <= key <= largest else largest


@nl.device_function
def _write_key(bitmap: _Bitmap, place: i64, key: i64) -> None:
    if bitmap.keys.wide:
        nl.cast(bitmap.unique, i64)[place] = key
    else:
        bitmap.unique[place] = key


@nl.device_function
def _words_of(bitmap: _Bitmap, chunk: i64) -> tuple[i64, i64]:
    return chunk * bitmap.chunk_size, min((chunk + 1) * bitmap.chunk_size, bitmap.size)


@jit.GridStrideKernel
def clear_bitmap(task: i64, bitmap: _Bitmap) -> None:
    """Zero the words and counts, and fill `unique` with `largest`. An item is a place in all."""
    nl.wait_for_inputs()
    for at in nl.my_items(task, max(bitmap.size, bitmap.length)):
        if at < bitmap.size:
            bitmap.words[at] = 0
        if at < bitmap.length:
            _write_key(bitmap, at, bitmap.largest)
            if nl.address_of(bitmap.counts):
                bitmap.counts[at] = 0


@jit.GridStrideKernel
def mark_keys(task: i64, bitmap: _Bitmap) -> None:
    """Set each key's bit. An item is a position."""
    nl.wait_for_inputs()
    for position in nl.my_items(task, bitmap.length):
        key = clamped_key(bitmap.keys, position, bitmap.largest)
        word, bit = bitmap.words + (key >> _WORD_SHIFT), 1 << (key & _BIT_MASK)
        if not word[0] & bit:  # which spares a popular key's word most of its atomics
            nl.atomic_or(word, bit)


@jit.GridStrideKernel
def count_bits(task: i64, bitmap: _Bitmap) -> None:
    """totals[chunk] = the bits that are set in its words. A subgroup owns a chunk."""
    nl.wait_for_inputs()
    for chunk in nl.my_chunks(task, bitmap.chunks):
        (first, end), own = _words_of(bitmap, chunk), 0
        for at in range(first + nl.subgroup_lane(), end, nl.subgroup_size()):
            own += nl.popcount(bitmap.words[at])
        total = nl.subgroup_prefix_sum(i32(own))[1]
        if nl.subgroup_lane() == 0:
            bitmap.totals[chunk] = total


@jit.GridStrideKernel
def list_keys(task: i64, bitmap: _Bitmap, found: Pointer[i32]) -> None:
    """Write the key of each bit that is set, in order, and how many there are.

    found: [1]. A subgroup owns a chunk, and a lane a word at a time.
    """
    nl.wait_for_inputs()
    for chunk in nl.my_chunks(task, bitmap.chunks):
        (first, end), own = _words_of(bitmap, chunk), 0
        for earlier in range(nl.subgroup_lane(), chunk, nl.subgroup_size()):
            own += bitmap.totals[earlier]
        total = i64(nl.subgroup_prefix_sum(i32(own))[1])
        for start in range(first, end, nl.subgroup_size()):
            at = start + nl.subgroup_lane()
            word = bitmap.words[at] if at < end else 0
            before, these = nl.subgroup_prefix_sum(i32(nl.popcount(word)))
            place, total = total + before, total + these
            if word and nl.address_of(bitmap.counts):
                bitmap.ranks[at] = place
            while word:
                _write_key(bitmap, place, at << _WORD_SHIFT | nl.trailing_zeros(word))
                place, word = place + 1, word & word - 1
        if chunk == bitmap.chunks - 1 and nl.subgroup_lane() == 0:
            found[0] = total


@jit.GridStrideKernel
def count_repeats(task: i64, bitmap: _Bitmap, found: Pointer[i32]) -> None:
    """counts[place] = how often the key unique[place] occurs. An item is a position."""
    nl.wait_for_inputs()
    sentinels = 0  # which are often most of a request
    for position in nl.my_items(task, bitmap.length):
        key = clamped_key(bitmap.keys, position, bitmap.largest)
        word, bit = bitmap.words[key >> _WORD_SHIFT], 1 << (key & _BIT_MASK)
        if key == bitmap.largest:
            sentinels += 1
        elif word & bit:  # unless a caller has rewritten the keys meanwhile
            place = bitmap.ranks[key >> _WORD_SHIFT] + nl.popcount(word & bit - 1)
            nl.atomic_add(bitmap.counts + place, 1)
    nl.subgroup_add(bitmap.counts + (found[0] - 1), sentinels)


def suits_bitmap(context: Any, count: int, largest: int) -> bool:
    return bool(largest >> _WORD_SHIFT < _WORDS_PER_KEY[context.is_gpu] * count)


def launch_bitmap(
    context: Any, keys: Buffer, largest: int, unique: Buffer, length: Buffer, counts: Buffer | None
) -> None:
    count, size = keys.size, (largest >> _WORD_SHIFT) + 1
    chunk_size = max(_CHUNK[context.is_gpu], nl.ceil_div(size, nl.WARP * _MOST_CHUNKS) * nl.WARP)
    chunks = nl.ceil_div(size, chunk_size)
    words, totals, ranks = context.scratch(
        INT64.itemsize * size,
        INT32.itemsize * chunks,
        0 if counts is None else INT32.itemsize * size,
    )
    arrays = nl.integers(keys), unique, nl.ABSENT if counts is None else counts, words, ranks
    bitmap = _Bitmap(*arrays, totals, count, largest, size, chunk_size, chunks)
    context.launch_items(clear_bitmap, max(size, count), 1, bitmap)
    context.launch_items(mark_keys, count, _KEY_NANOSECONDS, bitmap)
    context.launch_chunks(count_bits, chunks, chunk_size, bitmap)
    context.launch_chunks(list_keys, chunks, _KEY_NANOSECONDS * chunk_size, bitmap, length)
    if counts is not None:
        context.launch_items(count_repeats, count, _KEY_NANOSECONDS, bitmap, length)
