"""Constant tables and byte signs, for kernels on either device. Each lane has its own index."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numbakern.runtime.cpu import lookups as on_cpu
from numbakern.runtime.cuda import lookups as on_gpu
from numbakern.runtime.language import Lanes, helper, i64


def nibble_table(values: Sequence[int]) -> Callable[..., Any]:
    """Make ``look_up(word, shift)``, from 16 values that fit a byte.

    Each byte of its result is the value for that byte's low nibble if `shift` is 0, or for its high
    one if `shift` is 4.
    """
    table = bytes(value & 0xFF for value in values)
    shuffle = on_cpu.nibble_lookup(table)

    def look_up(word: Lanes, shift: i64) -> Lanes:
        return shuffle(word, shift)

    return helper(look_up, on_gpu.nibble_lookup(table))


class WordTable:
    """`entries` entries of `width` words, one or two. `load` gives their bytes, when compiling.

    `entries` is a power of two, and the bytes take at most 16 different values.
    ``read(entry, word)`` gives a word. On a GPU, the whole block must first call ``stage()``.
    """

    def __init__(self, entries: int, width: int, load: Callable[[], bytes]) -> None:
        words = functools.cache(lambda: np.frombuffer(load(), "<u4", entries * width).tolist())
        gather = on_cpu.gatherer(width, words)

        def read(entry: Lanes, word: i64) -> Lanes:
            return gather(entry, word)

        self.stage, read_staged = on_gpu.staged_table(entries, width, words)
        self.read, self.width = helper(read, read_staged), width


def _negate_bytes(word: Lanes, bits: Lanes, first: i64) -> Lanes:
    """Negate byte i of `word` where `bits` has bit ``first + i``. On a GPU, none may be zero."""
    return _negate_on_cpu(word, bits, first)


_negate_on_cpu = on_cpu.negate_bytes
negate_bytes = helper(_negate_bytes, on_gpu.negate_bytes)
