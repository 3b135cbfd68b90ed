"""A request's distinct keys, by a radix sort on both devices.

A pass moves the keys into the order of one *digit*, and keeps their order otherwise. The last pass
has only two digits, for a key that differs from the one before and a key that does not, so it
moves the distinct keys to the front.
"""

from typing import Any, NamedTuple

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.buffer import Buffer
from numbakern.runtime.lang import Pointer, i32, i64

_WIDEST_DIGIT = 9
#: The least keys in a chunk, on the CPU and on a GPU. Chunks grow rather than pass `_MOST_CHUNKS`.
_CHUNK, _MOST_CHUNKS = {False: 16384, True: 512}, 2048
#: The `shift` of the last pass.
_BY_NOVELTY = -1


class Pass(NamedTuple):
    source: nl.Integers  # [length]
    #: [chunks, digits] a chunk's keys with each digit; then those in the chunks before it
    tallies: Pointer[i32]
    totals: Pointer[i32]  # [digits]
    length: i64
    largest: i64
    chunk_size: i64
    chunks: i64
    digits: i32
    shift: i32


@nl.device_function
def _key(step: Pass, position: i64) -> i64:
    key = nl.read_integer(step.source, position)
    return key if 0 <= key <= step.largest else step.largest


@nl.device_function
def _digit(step: Pass, position: i64) -> i32:
    if position >= step.length:
        return i32(-1)
    if step.shift == _BY_NOVELTY:
        return i32(position > 0 and _key(step, position) == _key(step, position - 1))
    return i32(_key(step, position) >> step.shift & step.digits - 1)


@nl.device_function
def _rounds(step: Pass, chunk: i64) -> range:
    """The first position of each round in which a crew takes a key for each member."""
    first = chunk * step.chunk_size
    return range(first, min(first + step.chunk_size, step.length), nl.subgroup_size())


@jit.GridStrideKernel
def tally_digits(task: i64, step: Pass) -> None:
    """A crew owns a chunk of keys, and its tallies."""
    nl.wait_for_inputs()
    for chunk in nl.my_chunks(task, step.chunks):
        tallies = step.tallies + chunk * step.digits
        for digit in range(nl.subgroup_lane(), step.digits, nl.subgroup_size()):
            tallies[digit] = 0
        nl.sync_subgroup()
        for first in _rounds(step, chunk):
            nl.subgroup_increment(tallies, _digit(step, first + nl.subgroup_lane()))


@jit.GridStrideKernel
def add_tallies(task: i64, step: Pass) -> None:
    """A crew owns a digit, and every chunk's tally of it."""
    nl.wait_for_inputs()
    for digit in nl.my_chunks(task, step.digits):
        total = 0
        for first in range(0, step.chunks, nl.subgroup_size()):
            chunk = first + nl.subgroup_lane()
            tally = step.tallies + (chunk * step.digits + digit)
            before, these = nl.subgroup_prefix_sum(tally[0] if chunk < step.chunks else i32(0))
            if chunk < step.chunks:
                tally[0] = total + before
            total += these
        if nl.subgroup_lane() == 0:
            step.totals[digit] = total


@jit.GridStrideKernel
def move_keys(task: i64, step: Pass, target: nl.Integers, origins: Pointer[i32]) -> None:
    """target, origins: [length]. `origins` may be null. A crew owns a chunk."""
    nl.wait_for_inputs()
    for chunk in nl.my_chunks(task, step.chunks):
        places, total = step.tallies + chunk * step.digits, 0
        for first in range(0, step.digits, nl.subgroup_size()):
            digit = first + nl.subgroup_lane()
            before, these = nl.subgroup_prefix_sum(
                step.totals[digit] if digit < step.digits else i32(0)
            )
            if digit < step.digits:
                places[digit] += total + before
            total += these
        nl.sync_subgroup()
        for first in _rounds(step, chunk):
            position = first + nl.subgroup_lane()
            # Only a caller who rewrites the keys meanwhile could make a place too large.
            place = min(i64(nl.subgroup_increment(places, _digit(step, position))), step.length - 1)
            if position < step.length:
                if target.wide:
                    nl.cast(target.data, i64)[place] = _key(step, position)
                else:
                    nl.cast(target.data, i32)[place] = _key(step, position)
                if nl.address_of(origins):
                    origins[place] = position


@jit.GridStrideKernel
def count_runs(
    task: i64, step: Pass, origins: Pointer[i32], found: Pointer[i32], counts: Pointer[i32]
) -> None:
    """After the last pass. counts: [length] or null. An item is one of its entries."""
    nl.wait_for_inputs()
    distinct = step.totals[0]
    for number in nl.my_items(task, step.length if nl.address_of(counts) else 1):
        if number == 0:
            found[0] = distinct
        if nl.address_of(counts):
            end = origins[number + 1] if number + 1 < distinct else step.length
            counts[number] = end - origins[number] if number < distinct else 0


def find_distinct(
    context: Any, keys: Buffer, largest: int, unique: Buffer, length: Buffer, counts: Buffer | None
) -> None:
    count, bits = keys.size, largest.bit_length()
    passes = nl.ceil_div(bits, _WIDEST_DIGIT)
    width = nl.ceil_div(bits, passes) if passes else 1
    chunk_size = max(_CHUNK[context.is_gpu], nl.ceil_div(count, 32 * _MOST_CHUNKS) * 32)
    chunks, source = nl.ceil_div(count, chunk_size), nl.integers(keys)
    tallies, totals, spare, origins = context.scratch(
        4 * chunks << width, 4 << width, keys.nbytes, 0 if counts is None else 4 * count
    )
    origins = nl.ABSENT if counts is None else origins
    for number in range(passes + 1):
        is_last = number == passes
        digit = (2, _BY_NOVELTY) if is_last else (1 << width, number * width)
        step = Pass(source, tallies, totals, count, largest, chunk_size, chunks, *digit)
        source = source._replace(data=spare if (passes - number) % 2 else unique)
        context.launch_chunks(tally_digits, chunks, chunk_size, step)
        context.launch_chunks(add_tallies, step.digits, chunks, step)
        context.launch_chunks(
            move_keys, chunks, 2 * chunk_size, step, source, origins if is_last else nl.ABSENT
        )
    items, counts = (1, nl.ABSENT) if counts is None else (count, counts)
    context.launch_items(count_runs, items, 1, step, origins, length, counts)
