"""Which bit of which field each bit of a unit holds, found by decoding one set bit at a time.

*Fields* are unsigned integers: a unit's codes, its parts' scales, its parts' offsets, its blocks'
scales and its blocks' offsets, in that order. So a format's description also serves to write it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakern.linear.formats import GROUP, QUAD, WORD_BYTES, Half, PowerOfTwo, byte_of, one
from numbakern.linear.formats.low_bits import TERNARY_RUNS, TQ2_0
from numbakern.runtime import lang as nl


class Packing(NamedTuple):
    #: For each bit of the unit: its field, the bit of that field, and whether it is inverted.
    sources: np.ndarray
    #: The ends of the parts' scales and offsets. Their fields count from the lower end.
    part_scales: tuple[int, int]
    part_offsets: tuple[int, int]


def block_parts(format_: Any) -> int:
    """A block whose parts have no scales of their own is fitted as one part."""
    return 1 if format_.codes.part_scale is one else format_.block_groups * format_.codes.parts


def _make_read_bits(field: Any) -> Callable[..., Any]:
    def read(unit: Any, block: int) -> Any:
        if not isinstance(field, (Half, PowerOfTwo)):
            return 0
        at, mask = field.start + field.stride * block, 0xFFFF if isinstance(field, Half) else 0xFF
        return unit[at >> 2] >> 8 * (at & 3) & mask

    return read


@functools.cache
def packing_of(format_: Any) -> Packing:
    codes, bits = format_.codes, np.arange(32 * format_.unit_words)
    units = np.zeros((format_.unit_words, len(bits) + 1), np.int64)  # the last has no bit set
    units[bits >> 5, bits] = 1 << (bits & 31)
    parts = format_.unit_blocks * block_parts(format_)
    readers = (
        (lambda unit, i: byte_of(codes.quad(unit, i // QUAD), i), format_.unit_weights),
        (codes.part_scale, parts),
        (codes.part_offset, parts),
        (_make_read_bits(codes.scale), format_.unit_blocks),
        (_make_read_bits(codes.offset), format_.unit_blocks),
    )
    found = [read(units, number) for read, count in readers for number in range(count)]
    values = np.array([np.broadcast_to(value, units.shape[1]) for value in found], np.int64)
    changes = values[:, :-1] - values[:, -1:]

    def ends(field: int) -> tuple[int, int]:
        plain, deltas = int(values[field, -1]), changes[field]
        return plain + int(deltas[deltas < 0].sum()), plain + int(deltas[deltas > 0].sum())

    fields = np.abs(changes).argmax(axis=0)
    change = changes[fields, bits]
    positions = np.log2(np.maximum(np.abs(change), 1))
    positions[change == 0] = 31  # no field reaches this bit, so padding is zero
    sources = np.stack([fields, positions, change < 0], axis=1).astype(np.int32)
    return Packing(sources, ends(format_.unit_weights), ends(format_.unit_weights + parts))


def pack_ternary(data: np.ndarray) -> np.ndarray:
    """TQ1_0's blocks from TQ2_0's. Its digits are no bit fields, so `packing_of` cannot serve."""
    blocks = data.reshape(-1, TQ2_0.block_bytes)
    planes, halves = blocks[:, :-2].reshape(-1, 2, 1, GROUP), blocks[:, -2:]
    codes = (planes >> np.arange(0, 8, 2, dtype=np.uint8)[:, None] & 3).reshape(len(blocks), -1)
    runs = []
    for words, digits in TERNARY_RUNS:
        run, codes = np.hsplit(codes, [digits * words * WORD_BYTES])
        number = np.zeros((len(blocks), words * WORD_BYTES), np.uint16)
        for digit in np.hsplit(run, digits):
            number = 3 * number + digit
        # The fraction is rounded up, so that tripling it never falls short of a digit.
        runs.append(nl.ceil_div(number << 8, 3**digits).astype(np.uint8))
    return np.hstack([*runs, halves])
