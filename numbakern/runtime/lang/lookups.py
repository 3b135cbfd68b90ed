"""Constant tables and byte signs, for kernels on either device. Each lane has its own index."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numbakern.runtime.lang.core import Lanes, device_function, i64
from numbakern.runtime.lang.cpu import lookups as on_cpu
from numbakern.runtime.lang.cuda import lookups as on_gpu


def nibble_table(values: Sequence[int]) -> Callable[..., Any]:
    """Make ``look_up(word, shift)``, from 16 signed bytes. None is negative, or the first 8 are.

    Each byte of its result is the value for that byte's low nibble if `shift` is 0, or for its high
    one if `shift` is 4.
    """
    table = bytes(value & 0xFF for value in values)
    shuffle = on_cpu.nibble_lookup(table)

    def look_up(word: Lanes, shift: i64) -> Lanes:
        return shuffle(word, shift)

    return device_function(look_up, on_gpu.nibble_lookup(table))


class WordTable:
    """256 entries of one or two words, or 512 of one. `load` gives their bytes, when compiling.

    The bytes take at most 16 different values. ``read(source, byte, bit)`` gives a word: that byte
    of the words at `source` picks the entry, and `bit` is its ninth bit or picks among its words.
    On a GPU, the whole block must first call ``stage()``.
    """

    def __init__(self, entries: int, width: int, load: Callable[[], bytes]) -> None:
        words = functools.cache(lambda: np.frombuffer(load(), "<u4", entries * width))
        gather = on_cpu.gatherer(lambda: np.hstack([*words().reshape(-1, 256, width)]))
        self.stage, read_staged = on_gpu.staged_table(entries, width, lambda: words().tolist())

        def read(source: Any, byte: i64, bit: Lanes) -> Lanes:
            return gather(source + (byte >> 2), byte & 3, bit)

        self.read = device_function(read, read_staged)


def _negate_bytes(word: Lanes, bits: Lanes, first: i64) -> Lanes:
    """Negate byte i of `word` where `bits` has bit ``first + i``. On a GPU, none may be zero."""
    return _negate_on_cpu(word, bits, first)


_negate_on_cpu = on_cpu.negate_bytes
negate_bytes = device_function(_negate_bytes, on_gpu.negate_bytes)
