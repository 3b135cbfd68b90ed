"""The step for precise products: tensor cores take each float32 as two shorter floats."""

import functools
from collections.abc import Callable
from typing import Any

from numbakern.linear.cuda_step import BANDS, LANE_QUADS, Step, first_quad, quad_gap, quad_locator
from numbakern.linear.decoding import weight_reader
from numbakern.linear.format import GROUP, QUAD, Format
from numbakern.linear.types_plain import BF16, F16
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32


def _unpacker(format_: Format) -> Callable[..., Any]:
    weights, locate = weight_reader(format_), quad_locator(format_)

    @nl.device_function
    def unpack(
        units: Pointer[u32], group: i64, level: i32, fragments: Pointer[u32], shared: Pointer[u32]
    ) -> None:
        for number in nl.unroll(LANE_QUADS):
            unit, quad = locate(units, group, number)
            four = weights(unit, quad)
            for i in nl.unroll(QUAD):
                fragments[number * QUAD + i] = nl.float_bits(four[i])

    return unpack


@functools.cache
def _adder(set_size: int, gap: int, has_tails: bool) -> Callable[..., Any]:
    @nl.device_function
    def add_band(fragments: Pointer[u32], columns: Any, sums: Pointer[f32]) -> None:
        partial = f32(0), f32(0), f32(0), f32(0)
        for pair in nl.unroll(QUAD):
            half, at = pair >> 1, 2 * (pair & 1)
            upper = fragments + (2 * half * QUAD + at)
            rows = upper[0], upper[QUAD], upper[1], upper[QUAD + 1]
            front, back = columns[half][at], columns[half][at + 1]
            partial = nl.mma_8_floats(rows, has_tails, front, back, partial)
        for i in nl.unroll(4):
            sums[i] += partial[i]

    @nl.device_function
    def add_group(
        fragments: Pointer[u32], shared: Pointer[u32], records: Pointer[u32], sums: Pointer[f32]
    ) -> None:
        own = records + ((nl.lane_index() >> 2) * GROUP + first_quad(gap) * QUAD)
        for eight in nl.unroll(set_size // nl.MMA_COLUMNS):
            first = own + eight * nl.MMA_COLUMNS * GROUP
            columns = nl.load_4_words(first), nl.load_4_words(first + gap * QUAD)
            for band in nl.unroll(BANDS):
                add_band(fragments + band * 4 * QUAD, columns, sums + (eight * BANDS + band) * 4)

    return add_group


def step_of_floats(format_: Format, set_size: int) -> Step:
    add_group = _adder(set_size, quad_gap(format_), format_ not in (F16, BF16))
    return Step(LANE_QUADS * QUAD, 0, _unpacker(format_), add_group)
