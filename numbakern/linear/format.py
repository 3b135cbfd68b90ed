"""What a kernel needs to know of a weight format.

Kernels decode a *unit*: one block of 256 weights, two blocks of 32, or 32 plain floats. They hand
it to the format as `unit`, where ``unit[i]`` is its i-th 32-bit word. That is one row's word on the
GPU, and a vector of several rows' words on the CPU, so one description serves both.

A unit holds the bytes of ggml's blocks in their order, with one exception. A block may open with
`lead` bytes that would misalign its codes; those move to the end of the unit.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from numbakern.runtime.language import Lanes, f32, fma, half_to_float, helper, i32, i64, to_float

#: The activations that share a scale, and the weights that they meet.
GROUP = 32
#: Codes in a word.
QUAD = 4
GROUP_QUADS = GROUP // QUAD


@helper
def _one(unit: Any, part: i64) -> i32:
    return i32(1)


@helper
def no_offset(unit: Any, block: i64) -> f32:
    """Negative zero is what leaves every product as it is."""
    return f32(-0.0)


def half_at(start: int, step: int = 0, times: float = 1) -> Callable[..., Any]:
    """Make ``read(unit, block)``, which is `times` the half at byte ``start + step * block``."""

    @helper
    def read(unit: Any, block: i64) -> Lanes:
        at = start + step * block
        return half_to_float(unit[at >> 2] >> 8 * (at & 2)) * f32(times)

    return read


class Codes(NamedTuple):
    """Weights of the form ``scale * part_scale * code + offset * part_offset``.

    A *part* is a group of 32 weights, or half of one. Blocks, parts and quads are numbered from
    the start of the unit.
    """

    #: ``quad(unit, number)`` is a word with the codes of weights ``4 * number`` on, a byte each.
    quad: Callable[..., Any]
    lowest: int
    highest: int
    #: ``scale(unit, block)`` and ``offset(unit, block)`` are floats.
    scale: Callable[..., Any]
    offset: Callable[..., Any] = no_offset
    #: ``part_scale(unit, part)`` and ``part_offset(unit, part)`` are integers that fit a byte.
    part_scale: Callable[..., Any] = _one
    part_offset: Callable[..., Any] = _one
    #: Parts in a group: 1, or 2 if the codes are unsigned.
    parts: int = 1


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    ggml_id: int
    block_weights: int
    block_bytes: int
    lead: int = 0
    #: A quantized format has `codes`.
    codes: Codes | None = None
    #: A plain one has ``floats(unit, number)``, which gives weights ``4 * number`` on.
    floats: Callable[..., Any] | None = None

    def __str__(self) -> str:
        return self.name

    @functools.cached_property
    def unit_weights(self) -> int:
        return {1: GROUP, GROUP: 2 * GROUP}.get(self.block_weights, self.block_weights)

    @functools.cached_property
    def unit_blocks(self) -> int:
        return self.unit_weights // self.block_weights

    @functools.cached_property
    def block_groups(self) -> int:
        return self.block_weights // GROUP

    @functools.cached_property
    def unit_groups(self) -> int:
        return self.unit_weights // GROUP

    @functools.cached_property
    def unit_bytes(self) -> int:
        return self.unit_blocks * self.block_bytes

    @functools.cached_property
    def unit_words(self) -> int:
        return -(-self.unit_bytes // 4)

    @functools.cached_property
    def weights(self) -> Callable[..., Any]:
        """``weights(unit, number)`` gives weights ``4 * number`` on, as four floats."""
        return self.floats or _weights_from(self.codes, self.block_groups)


def offset_adder(codes: Any) -> Callable[..., Any]:
    """Make ``add(unit, group, whole, front, total)``, which adds a group's `part_offset` terms.

    `whole` is the sum of the group's activations, and `front` that of its first half.
    """
    part_offset, parts = codes.part_offset, codes.parts

    @helper
    def add(unit: Any, group: i64, whole: f32, front: f32, total: Lanes) -> Lanes:
        last = part_offset(unit, group * parts + parts - 1)
        total = fma(to_float(last), whole, total)
        return (
            fma(to_float(part_offset(unit, 2 * group) - last), front, total)
            if parts == 2
            else total
        )

    return add


def _weights_from(codes: Any, block_groups: int) -> Callable[..., Any]:
    quad, lowest, _, scale_of, offset_of, part_scale, part_offset, parts = codes
    sign = 0x80 if lowest < 0 else 0

    @helper
    def code(word: Lanes, byte: i64) -> Lanes:
        return to_float((word >> 8 * byte & 0xFF ^ sign) - sign)

    @helper
    def weights(unit: Any, number: i64) -> tuple[Lanes, Lanes, Lanes, Lanes]:
        word, block, part = quad(unit, number), (number >> 3) // block_groups, number * parts >> 3
        scale = scale_of(unit, block) * to_float(part_scale(unit, part))
        offset = offset_of(unit, block) * to_float(part_offset(unit, part))
        return (
            fma(scale, code(word, 0), offset),
            fma(scale, code(word, 1), offset),
            fma(scale, code(word, 2), offset),
            fma(scale, code(word, 3), offset),
        )

    return weights
