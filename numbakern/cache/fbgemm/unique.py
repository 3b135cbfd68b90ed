"""A request's distinct keys, by a radix sort on both devices.

A pass moves the keys into the order of one *digit*, and keeps their order otherwise. The last pass
has only two digits, for a key that differs from the one before and a key that does not, so it moves
the distinct keys to the front.
"""

from typing import Any, NamedTuple

from numbakern.cache.fbgemm.unique_bitmap import clamped_key
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import INT32
from numbakern.runtime.host.buffer import Buffer
from numbakern.runtime.lang import Pointer, i32, i64

_WIDEST_DIGIT = 9
#: The least keys in a chunk, on the CPU and on a GPU. Chunks grow rather than pass `_MOST_CHUNKS`.
_CHUNK, _MOST_CHUNKS = {False: 16384, True: 512}, 2048
#: The `shift` of the last pass.
_BY_REPEAT = -1


class _RadixPass(NamedTuple):
    source: nl.Integers  # [length]
    #: [chunks, digits] a chunk's keys with each digit; then those in the chunks before it
    histograms: Pointer[i32]
    totals: Pointer[i32]  # [digits]
    length: i64
    largest: i64
    chunk_size: i64
    chunks: i64
    digits: i32
    shift: i32


@nl.device_function
def _key(radix: _RadixPass, position: i64) -> i64:
    return clamped_key(radix.source, position, radix.largest)


@nl.device_function
def _digit(radix: _RadixPass, position: i64) -> i32:
    if position >= radix.length:
        return i32(-1)
    if radix.shift == _BY_REPEAT:
        return i32(position > 0 and _key(radix, position) == _key(radix, position - 1))
    return i32(_key(radix, position) >> radix.shift & radix.digits - 1)


@nl.device_function
def _rounds(radix: _RadixPass, chunk: i64) -> range:
    """The first position of each round in which a subgroup takes a key for each lane."""
    first = chunk * radix.chunk_size
    return range(first, min(first + radix.chunk_size, radix.length), nl.subgroup_size())


@jit.GridStrideKernel
def count_digits(task: i64, radix: _RadixPass) -> None:
    """Count each chunk's keys by digit.

    histograms: [chunks, digits]. A subgroup owns a chunk of keys, and its histogram.
    """
    nl.wait_for_inputs()
    for chunk in nl.my_chunks(task, radix.chunks):
        histogram = radix.histograms + chunk * radix.digits
        for digit in range(nl.subgroup_lane(), radix.digits, nl.subgroup_size()):
            histogram[digit] = 0
        nl.sync_subgroup()
        for first in _rounds(radix, chunk):
            nl.subgroup_increment(histogram, _digit(radix, first + nl.subgroup_lane()))


@jit.GridStrideKernel
def scan_histograms(task: i64, radix: _RadixPass) -> None:
    """Exclusive prefix sum of the histograms over chunks.

    totals: [digits]. A subgroup owns a digit, and every chunk's count of it.
    """
    nl.wait_for_inputs()
    for digit in nl.my_chunks(task, radix.digits):
        total = 0
        for first in range(0, radix.chunks, nl.subgroup_size()):
            chunk = first + nl.subgroup_lane()
            entry = radix.histograms + (chunk * radix.digits + digit)
            before, these = nl.subgroup_prefix_sum(entry[0] if chunk < radix.chunks else i32(0))
            if chunk < radix.chunks:
                entry[0] = total + before
            total += these
        if nl.subgroup_lane() == 0:
            radix.totals[digit] = total


@jit.GridStrideKernel
def scatter_keys(task: i64, radix: _RadixPass, target: nl.Integers, origins: Pointer[i32]) -> None:
    """Scatter the keys into the order of their digits, and note the position that each had.

    target, origins: [length]. `origins` may be null. A subgroup owns a chunk.
    """
    nl.wait_for_inputs()
    for chunk in nl.my_chunks(task, radix.chunks):
        places, total = radix.histograms + chunk * radix.digits, 0
        for first in range(0, radix.digits, nl.subgroup_size()):
            digit = first + nl.subgroup_lane()
            before, these = nl.subgroup_prefix_sum(
                radix.totals[digit] if digit < radix.digits else i32(0)
            )
            if digit < radix.digits:
                places[digit] += total + before
            total += these
        nl.sync_subgroup()
        for first in _rounds(radix, chunk):
            position = first + nl.subgroup_lane()
            # Only a caller who rewrites the keys meanwhile could make a place too large.
            place = min(
                i64(nl.subgroup_increment(places, _digit(radix, position))), radix.length - 1
            )
            if position < radix.length:
                if target.wide:
                    nl.cast(target.data, i64)[place] = _key(radix, position)
                else:
                    nl.cast(target.data, i32)[place] = _key(radix, position)
                if nl.address_of(origins):
                    origins[place] = position


@jit.GridStrideKernel
def count_runs(
    task: i64, radix: _RadixPass, origins: Pointer[i32], found: Pointer[i32], counts: Pointer[i32]
) -> None:
    """After the last pass, write the number of distinct keys and how often each occurs.

    found: [1]. counts: [length] or null. An item is one of its entries.
    """
    nl.wait_for_inputs()
    distinct = radix.totals[0]
    for number in nl.my_items(task, radix.length if nl.address_of(counts) else 1):
        if number == 0:
            found[0] = distinct
        if nl.address_of(counts):
            end = origins[number + 1] if number + 1 < distinct else radix.length
            counts[number] = end - origins[number] if number < distinct else 0


def launch_radix_sort(
    context: Any, keys: Buffer, largest: int, unique: Buffer, length: Buffer, counts: Buffer | None
) -> None:
    count, bits = keys.size, largest.bit_length()
    passes = nl.ceil_div(bits, _WIDEST_DIGIT)
    width = nl.ceil_div(bits, passes) if passes else 1
    chunk_size = max(_CHUNK[context.is_gpu], nl.ceil_div(count, nl.WARP * _MOST_CHUNKS) * nl.WARP)
    chunks, source = nl.ceil_div(count, chunk_size), nl.integers(keys)
    histogram_bytes, origin_bytes = INT32.itemsize << width, INT32.itemsize * count
    histograms, totals, spare, origins = context.scratch(
        chunks * histogram_bytes,
        histogram_bytes,
        keys.nbytes,
        0 if counts is None else origin_bytes,
    )
    origins = nl.ABSENT if counts is None else origins
    for number in range(passes + 1):
        is_last = number == passes
        digit = (2, _BY_REPEAT) if is_last else (1 << width, number * width)
        radix = _RadixPass(source, histograms, totals, count, largest, chunk_size, chunks, *digit)
        source = source._replace(data=spare if (passes - number) % 2 else unique)
        context.launch_chunks(count_digits, chunks, chunk_size, radix)
        context.launch_chunks(scan_histograms, radix.digits, chunks, radix)
        context.launch_chunks(
            scatter_keys, chunks, 2 * chunk_size, radix, source, origins if is_last else nl.ABSENT
        )
    items, counts = (1, nl.ABSENT) if counts is None else (count, counts)
    context.launch_items(count_runs, items, 1, radix, origins, length, counts)
