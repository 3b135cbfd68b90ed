"""The step for a few tokens: tensor cores multiply int8 codes, and each sum is then scaled.

A row shares a scale, and any offset, for each part. A set of four tokens takes the even columns.
"""

import functools
from collections.abc import Callable
from typing import Any

from numbakern.linear.cuda_step import (
    BANDS,
    LANE_QUADS,
    LANE_ROWS,
    Step,
    first_quad,
    own_unit_reader,
    quad_gap,
    quad_locator,
    read_shared,
    share,
)
from numbakern.linear.decoding import decoder_of
from numbakern.linear.format import PowerOfTwo
from numbakern.linear.records import ROUNDED_WORDS, SCALE
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32

#: An integer sum that starts at these bits is also a float: `ROUNDING_BIAS` plus the sum.
_BIAS_BITS = 0x4B400000


def _unpacker(format_: Any, kinds: int) -> Callable[..., Any]:
    decoder, parts = decoder_of(format_), format_.codes.parts
    codes, part_floats = decoder.signed_codes, decoder.part_floats
    locate, (one_unit, read_own_unit) = quad_locator(format_), own_unit_reader(format_)

    @nl.device_function
    def unpack(
        units: Pointer[u32], group: i64, level: i32, fragments: Pointer[u32], shared: Pointer[u32]
    ) -> None:
        for number in nl.unroll(LANE_QUADS):
            unit, quad = locate(units, group, number)
            fragments[number] = codes(unit, quad)
        own = one_unit()
        read_own_unit(units, own)
        for part in nl.unroll(parts):
            pair = part_floats(own, group * parts + part)
            for kind in nl.unroll(kinds):
                share(shared, part * kinds + kind, nl.float_bits(pair[kind]))

    return unpack


@functools.cache
def _adder(
    set_size: int, gap: int, parts: int, kinds: int, has_centre: bool, is_huge: bool
) -> Callable[..., Any]:
    """The bias times a half times a byte is exact and finite. A scale that `is_huge` overflows."""
    some_words = nl.local_array(u32, parts * kinds * LANE_ROWS)
    repeats = max(nl.MMA_COLUMNS // set_size, 1)

    @nl.device_function
    def add_product(total: f32, biased: i32, part: i64, of_row: Pointer[u32], of_token: Any) -> f32:
        scale = nl.word_to_float(of_row[part * kinds * LANE_ROWS])
        if is_huge:
            scaled = (nl.word_to_float(biased) - f32(nl.ROUNDING_BIAS)) * scale
        else:
            scaled = nl.fma(nl.word_to_float(biased), scale, scale * f32(-nl.ROUNDING_BIAS))
        total = nl.fma(scaled, nl.word_to_float(of_token[0]), total)
        if kinds == 1:
            return total
        offset = nl.word_to_float(of_row[(part * kinds + 1) * LANE_ROWS])
        return nl.fma(offset, nl.word_to_float(of_token[1 + part]), total)

    @nl.device_function
    def add_band(
        rows: Any, of_rows: Pointer[u32], columns: Any, of_tokens: Any, sums: Pointer[f32]
    ) -> None:
        for part in nl.unroll(parts):
            left = i32(_BIAS_BITS + (of_tokens[0][1 + part] if has_centre else 0))
            right = i32(_BIAS_BITS + (of_tokens[1][1 + part] if has_centre else 0))
            start = left, right, left, right
            if parts == 1:
                biased = nl.mma_32_bytes(rows, columns[0], columns[1], start)
            else:
                biased = nl.mma_16_bytes(rows[2 * part], rows[2 * part + 1], columns[part], start)
            for number in nl.unroll(4 // repeats):
                i = number * repeats
                sums[i] = add_product(sums[i], biased[i], part, of_rows + i // 2, of_tokens[i & 1])

    @nl.device_function
    def add_group(
        fragments: Pointer[u32], shared: Pointer[u32], records: Pointer[u32], sums: Pointer[f32]
    ) -> None:
        of_rows, lane = some_words(), nl.lane_index()
        read_shared(shared, parts * kinds, of_rows)
        codes = records + ((lane >> 2) // repeats * ROUNDED_WORDS + first_quad(gap))
        scales = records + (2 // repeats * (lane & 3) * ROUNDED_WORDS + SCALE)
        for eight in nl.unroll(set_size * repeats // nl.MMA_COLUMNS):
            first = eight * nl.MMA_COLUMNS * ROUNDED_WORDS
            columns, later = (
                (codes[first], codes[first + gap]),
                first + (2 - repeats) * ROUNDED_WORDS,
            )
            of_tokens = nl.load_4_words(scales + first), nl.load_4_words(scales + later)
            for band in nl.unroll(BANDS):
                a, own = fragments + 4 * band, sums + (eight * BANDS + band) * 4
                add_band((a[0], a[1], a[2], a[3]), of_rows + 2 * band, columns, of_tokens, own)

    return add_group


def step_of_codes(format_: Any, set_size: int) -> Step:
    codes, kinds = format_.codes, 2 if format_.codes.offset else 1
    traits = codes.parts, kinds, codes.centre > 0, isinstance(codes.scale, PowerOfTwo)
    add_group = _adder(set_size, quad_gap(format_), *traits)
    return Step(LANE_QUADS, codes.parts * kinds * nl.WARP, _unpacker(format_, kinds), add_group)
