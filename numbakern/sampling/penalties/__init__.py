"""Biases and penalties, in time that grows with the history and hardly with the vocabulary.

A bit marks each token that a row's lists name. Counting the bits before one gives each distinct
token a *slot*, in which its repeats add up. The slots then either change the logits in place, or
become the row's patches for a draw: see `rows.patches`.
"""

from typing import NamedTuple

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i64

LONGEST_HISTORY = 2**29 - 1
#: A row's lists, in order.
GENERATED, PROMPTED, BIASED = range(3)
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class Ids(NamedTuple):
    """entries: [rows, width]. Those outside the vocabulary are padding. lengths: [rows]."""

    entries: nl.Integers
    width: i64
    lengths: nl.Integers


class Histories(NamedTuple):
    generated: Ids
    prompted: Ids
    biased: Ids
    biases: Pointer[f32]  # beside the ids of `biased`
    repetition: nl.Setting
    frequency: nl.Setting
    presence: nl.Setting


class IdList(NamedTuple):
    """One row's ids: the entries from `start` up to `end`."""

    entries: nl.Integers
    start: i64
    end: i64


class History(NamedTuple):
    """One row's lists, of which those that would change nothing are empty."""

    lists: tuple[IdList, IdList, IdList]
    length: i64  # of all three
    repetition: f32
    frequency: f32
    presence: f32


@nl.device_function
def _list_in(ids: Ids, number: i64, matters: bool) -> IdList:
    length = max(min(nl.read_integer(ids.lengths, number), ids.width), 0) if matters else 0
    return IdList(ids.entries, number * ids.width, number * ids.width + length)


@nl.device_function
def history_of(histories: Histories, number: i64) -> History:
    repetition = nl.read_setting(histories.repetition, number)
    repetition = nl.at_most(repetition, f32(_LARGEST_FLOAT32)) if repetition > f32(0) else f32(1)
    frequency = nl.read_setting(histories.frequency, number)
    presence = nl.read_setting(histories.presence, number)
    repeats, subtracts = repetition != f32(1), (frequency != f32(0)) | (presence != f32(0))
    a = _list_in(histories.generated, number, repeats | subtracts)
    b = _list_in(histories.prompted, number, repeats)
    c = _list_in(histories.biased, number, True)
    length = a.end - a.start + b.end - b.start + c.end - c.start
    return History((a, b, c), length, repetition, frequency, presence)


@nl.device_function
def reads_arrays(histories: Histories) -> bool:
    """Whether `history_of` touches memory."""
    generated, prompted, biased, _, repetition, frequency, presence = histories
    addresses = nl.address_of(generated.lengths.data) | nl.address_of(prompted.lengths.data)
    addresses |= nl.address_of(biased.lengths.data) | nl.address_of(repetition.data)
    return addresses | nl.address_of(frequency.data) | nl.address_of(presence.data) != 0


@nl.device_function
def subtracted_for(history: History, times: i64) -> f32:
    """From a token that was generated that often. A branch here would often be mispredicted."""
    amount = nl.fma(history.frequency, f32(times), history.presence)
    return nl.bits_to_float(nl.float_bits(amount) & -i64(times > 0))


def widest(histories: Histories) -> int:
    """The most ids that a row can have."""
    return histories.generated.width + histories.prompted.width + histories.biased.width
