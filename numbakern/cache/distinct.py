"""A request's distinct keys, by a radix sort on both devices.

A pass moves the keys into the order of one *digit*, and keeps their order otherwise. The last pass
has only two digits, for a key that differs from the one before and a key that does not, so it
moves the distinct keys to the front.
"""

from typing import Any, NamedTuple

from numbakern.runtime.language import Pointer, address_of, cast, helper, i32, i64
from numbakern.runtime.operands import ABSENT, Integers, integers, read_integer
from numbakern.runtime.place import Native
from numbakern.runtime.sweep import (
    Sweep,
    crew_member,
    crew_size,
    my_chunks,
    my_items,
    running_total,
    sync_crew,
    take_ticket,
    wait_for_inputs,
)

_WIDEST_DIGIT = 9
#: The least keys in a chunk, on the CPU and on a GPU. Chunks grow rather than pass `_MOST_CHUNKS`.
_CHUNK, _MOST_CHUNKS = {False: 16384, True: 512}, 2048
#: The `shift` of the last pass.
_BY_NOVELTY = -1


class Pass(NamedTuple):
    source: Integers  # [length]
    #: [chunks, digits] a chunk's keys with each digit; then those in the chunks before it
    tallies: Pointer[i32]
    totals: Pointer[i32]  # [digits]
    length: i64
    largest: i64
    chunk_size: i64
    chunks: i64
    digits: i32
    shift: i32


@helper
def _key(step: Pass, position: i64) -> i64:
    key = read_integer(step.source, position)
    return key if 0 <= key <= step.largest else step.largest


@helper
def _digit(step: Pass, position: i64) -> i32:
    if position >= step.length:
        return i32(-1)
    if step.shift == _BY_NOVELTY:
        return i32(position > 0 and _key(step, position) == _key(step, position - 1))
    return i32(_key(step, position) >> step.shift & step.digits - 1)


@helper
def _rounds(step: Pass, chunk: i64) -> range:
    """The first position of each round in which a crew takes a key for each member."""
    first = chunk * step.chunk_size
    return range(first, min(first + step.chunk_size, step.length), crew_size())


@Sweep
def tally_digits(task: i64, step: Pass) -> None:
    """A crew owns a chunk of keys, and its tallies."""
    wait_for_inputs()
    for chunk in my_chunks(task, step.chunks):
        tallies = step.tallies + chunk * step.digits
        for digit in range(crew_member(), step.digits, crew_size()):
            tallies[digit] = 0
        sync_crew()
        for first in _rounds(step, chunk):
            take_ticket(tallies, _digit(step, first + crew_member()))


@Sweep
def add_tallies(task: i64, step: Pass) -> None:
    """A crew owns a digit, and every chunk's tally of it."""
    wait_for_inputs()
    for digit in my_chunks(task, step.digits):
        total = 0
        for first in range(0, step.chunks, crew_size()):
            chunk = first + crew_member()
            tally = step.tallies + (chunk * step.digits + digit)
            before, these = running_total(tally[0] if chunk < step.chunks else i32(0))
            if chunk < step.chunks:
                tally[0] = total + before
            total += these
        if crew_member() == 0:
            step.totals[digit] = total


@Sweep
def move_keys(task: i64, step: Pass, target: Integers, origins: Pointer[i32]) -> None:
    """target, origins: [length]. `origins` may be null. A crew owns a chunk."""
    wait_for_inputs()
    for chunk in my_chunks(task, step.chunks):
        places, total = step.tallies + chunk * step.digits, 0
        for first in range(0, step.digits, crew_size()):
            digit = first + crew_member()
            before, these = running_total(step.totals[digit] if digit < step.digits else i32(0))
            if digit < step.digits:
                places[digit] += total + before
            total += these
        sync_crew()
        for first in _rounds(step, chunk):
            position = first + crew_member()
            # Only a caller who rewrites the keys meanwhile could make a place too large.
            place = min(i64(take_ticket(places, _digit(step, position))), step.length - 1)
            if position < step.length:
                if target.wide:
                    cast(target.data, i64)[place] = _key(step, position)
                else:
                    cast(target.data, i32)[place] = _key(step, position)
                if address_of(origins):
                    origins[place] = position


@Sweep
def count_runs(
    task: i64, step: Pass, origins: Pointer[i32], found: Pointer[i32], counts: Pointer[i32]
) -> None:
    """After the last pass. counts: [length] or null. An item is one of its entries."""
    wait_for_inputs()
    distinct = step.totals[0]
    for number in my_items(task, step.length if address_of(counts) else 1):
        if number == 0:
            found[0] = distinct
        if address_of(counts):
            end = origins[number + 1] if number + 1 < distinct else step.length
            counts[number] = end - origins[number] if number < distinct else 0


def find_distinct(
    place: Any, keys: Native, largest: int, unique: Native, length: Native, counts: Native | None
) -> None:
    count, bits = keys.size, largest.bit_length()
    passes = -(-bits // _WIDEST_DIGIT)
    width = -(-bits // passes) if passes else 1
    chunk_size = max(_CHUNK[place.is_gpu], -(-count // (32 * _MOST_CHUNKS)) * 32)
    chunks, source = -(-count // chunk_size), integers(keys)
    tallies, totals, spare, origins = place.scratch(
        4 * chunks << width, 4 << width, keys.nbytes, 0 if counts is None else 4 * count
    )
    origins = ABSENT if counts is None else origins
    for number in range(passes + 1):
        is_last = number == passes
        digit = (2, _BY_NOVELTY) if is_last else (1 << width, number * width)
        step = Pass(source, tallies, totals, count, largest, chunk_size, chunks, *digit)
        source = source._replace(data=spare if (passes - number) % 2 else unique)
        tally_digits.over_chunks(place, chunks, chunk_size, step)
        add_tallies.over_chunks(place, step.digits, chunks, step)
        move_keys.over_chunks(
            place, chunks, 2 * chunk_size, step, source, origins if is_last else ABSENT
        )
    items, counts = (1, ABSENT) if counts is None else (count, counts)
    count_runs.over_items(place, items, 1, step, origins, length, counts)
