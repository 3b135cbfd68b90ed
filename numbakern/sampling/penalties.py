"""Biases and penalties, on both devices."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64

#: A task has the marks of this many tokens in its own memory, which spares a table for each row.
PENALTY_CHUNK = 4096
#: A token's mark holds these flags, and above them how often it was generated.
_PROMPTED, _BIASED, _GENERATED = 1, 2, 4
LONGEST_HISTORY = 2**31 // _GENERATED - 1


class Ids(NamedTuple):
    """entries: [rows, width]. Those outside the vocabulary are padding."""

    entries: nl.Integers
    width: i64


class Penalties(NamedTuple):
    generated: Ids
    prompted: Ids
    biased: Ids
    biases: Pointer[f32]  # beside the ids of `biased`
    repetition: nl.Setting
    frequency: nl.Setting
    presence: nl.Setting


def make_penalize(threads: nl.ThreadGroup) -> Callable[..., Any]:
    """Make ``penalize(logits, vocabulary, penalties, task)``. A task owns a chunk of one row."""
    thread_rank, thread_count, sync = threads.rank, threads.size, threads.sync
    chunk_marks = threads.memory(i32, PENALTY_CHUNK)
    chunk_biases = threads.memory(f32, PENALTY_CHUNK)

    @nl.device_function
    def penalize(logits: nl.Floats, vocabulary: i32, penalties: Penalties, task: i64) -> None:
        number, chunk = divmod(task, nl.ceil_div(vocabulary, PENALTY_CHUNK))
        start, size = chunk * PENALTY_CHUNK, min(vocabulary - chunk * PENALTY_CHUNK, PENALTY_CHUNK)
        marks, biases = chunk_marks(), chunk_biases()
        for place in range(thread_rank(), size, thread_count):
            marks[place], biases[place] = 0, f32(0)
        sync()
        for kind, ids in enumerate((penalties.generated, penalties.prompted)):
            for at in range(
                number * ids.width + thread_rank(), (number + 1) * ids.width, thread_count
            ):
                place = nl.read_integer(ids.entries, at) - start
                if 0 <= place < size and kind == 0:
                    nl.atomic_add(marks + place, _GENERATED)
                elif 0 <= place < size:
                    nl.atomic_or(marks + place, _PROMPTED)
        ids = penalties.biased
        for at in range(number * ids.width, (number + 1) * ids.width):
            place = nl.read_integer(ids.entries, at) - start
            # One thread has each token, so repeats add up in order.
            if 0 <= place < size and place % thread_count == thread_rank():
                nl.atomic_or(marks + place, _BIASED)
                biases[place] += penalties.biases[at]
        sync()
        repetition = nl.read_setting(penalties.repetition, number)
        frequency = nl.read_setting(penalties.frequency, number)
        presence = nl.read_setting(penalties.presence, number)
        for place in range(thread_rank(), size, thread_count):
            mark = marks[place]
            if mark:
                at = number * vocabulary + start + place
                value = nl.read_float(logits, at) + biases[place]
                if mark != _BIASED and repetition > f32(0):
                    value = value / repetition if value > f32(0) else value * repetition
                if mark >= _GENERATED:
                    value -= frequency * f32(mark // _GENERATED) + presence
                nl.write_float(logits, at, value)

    return penalize
