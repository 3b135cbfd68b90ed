"""Which bit of which field each bit of a unit holds, found by decoding one set bit at a time.

*Fields* are unsigned integers: a unit's codes, its parts' scales, its parts' offsets, its blocks'
scales and its blocks' offsets, in that order. So a format's description also serves to write it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakern.linear.formats import QUAD, Half, PowerOfTwo, byte_of


class Packing(NamedTuple):
    #: For each bit of the unit: its field, the bit of that field, and whether it is inverted.
    sources: np.ndarray
    #: The ends of the parts' scales and offsets. Their fields count from the lower end.
    part_scales: tuple[int, int]
    part_offsets: tuple[int, int]


def _make_read_bits(field: Half | PowerOfTwo | None) -> Callable[..., Any]:
    def read(unit: Any, block: int) -> Any:
        if field is None:
            return 0
        at, mask = field.start + field.stride * block, 0xFFFF if isinstance(field, Half) else 0xFF
        return unit[at >> 2] >> 8 * (at & 3) & mask

    return read


@functools.cache
def packing_of(format_: Any) -> Packing:
    codes, bits = format_.codes, np.arange(32 * format_.unit_words)
    units = np.zeros((format_.unit_words, len(bits) + 1), np.int64)  # the last has no bit set
    units[bits >> 5, bits] = 1 << (bits & 31)
    parts = format_.unit_groups * codes.parts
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
    positions = np.log2(np.maximum(np.abs(change), 1))  # padding copies a bit, which nothing reads
    sources = np.stack([fields, positions, change < 0], axis=1).astype(np.int32)
    return Packing(sources, ends(format_.unit_weights), ends(format_.unit_weights + parts))
