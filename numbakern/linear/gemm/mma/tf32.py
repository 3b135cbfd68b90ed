"""The main loop for float32 activations: tensor cores take each float32 as two TF32 floats."""

import functools
from collections.abc import Callable
from typing import Any

from numbakern.linear.formats import GROUP, QUAD, Format
from numbakern.linear.formats.decoding import make_read_weights
from numbakern.linear.formats.e4m3 import F8_E4M3
from numbakern.linear.formats.floats import BF16, F16
from numbakern.linear.gemm import mma
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32


def _make_unpack(format_: Format) -> Callable[..., Any]:
    weights, locate = make_read_weights(format_), mma.make_locate_quad(format_)

    @nl.device_function
    def unpack(
        units: Pointer[u32],
        group: i64,
        exponent: i32,
        fragments: Pointer[u32],
        shared: Pointer[u32],
    ) -> None:
        for number in nl.unroll(mma.LANE_QUADS):
            unit, quad = locate(units, group, number)
            four = weights(unit, quad)
            for i in nl.unroll(QUAD):
                fragments[number * QUAD + i] = nl.float_bits(four[i])

    return unpack


@functools.cache
def _make_add_group(tile_tokens: int, gap: int, has_tails: bool) -> Callable[..., Any]:
    @nl.device_function
    def add_mma(fragments: Pointer[u32], columns: Any, sums: Pointer[f32]) -> None:
        partial = f32(0), f32(0), f32(0), f32(0)
        for pair in nl.unroll(QUAD):
            half, at = pair >> 1, 2 * (pair & 1)
            upper = fragments + (2 * half * QUAD + at)
            rows = upper[0], upper[QUAD], upper[1], upper[QUAD + 1]
            front, back = columns[half][at], columns[half][at + 1]
            partial = nl.mma_8_floats(rows, has_tails, front, back, partial)
        for i in nl.unroll(mma.MMA_SUMS):
            sums[i] += partial[i]

    @nl.device_function
    def add_group(
        fragments: Pointer[u32], shared: Pointer[u32], xq: Pointer[u32], sums: Pointer[f32]
    ) -> None:
        own = xq + ((nl.lane_index() >> 2) * GROUP + mma.first_quad(gap) * QUAD)
        for n in nl.unroll(tile_tokens // nl.MMA_COLUMNS):
            first = own + n * nl.MMA_COLUMNS * GROUP
            columns = nl.load_4_words(first), nl.load_4_words(first + gap * QUAD)
            for m in nl.unroll(mma.WARP_MMAS):
                own_sums = sums + (n * mma.WARP_MMAS + m) * mma.MMA_SUMS
                add_mma(fragments + m * 4 * QUAD, columns, own_sums)

    return add_group


def float_main_loop(format_: Format, tile_tokens: int) -> mma.MainLoop:
    has_tails = format_ not in (F16, BF16, F8_E4M3)
    add_group = _make_add_group(tile_tokens, mma.quad_gap(format_), has_tails)
    return mma.MainLoop(mma.LANE_QUADS * QUAD, 0, _make_unpack(format_), add_group)
