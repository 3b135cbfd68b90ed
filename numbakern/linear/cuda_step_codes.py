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
from numbakern.runtime.cuda.collectives import lane_number
from numbakern.runtime.cuda.ptx import WARP, load_4_words
from numbakern.runtime.cuda.tensor_cores import COLUMNS, add_16_bytes, add_32_bytes
from numbakern.runtime.language import (
    ROUNDING_BIAS,
    Pointer,
    f32,
    float_bits,
    fma,
    helper,
    i32,
    i64,
    local_array,
    u32,
    word_to_float,
)
from numbakern.runtime.unrolling import unroll

#: An integer sum that starts at these bits is also a float: `ROUNDING_BIAS` plus the sum.
_BIAS_BITS = 0x4B400000


def _unpacker(format_: Any, kinds: int) -> Callable[..., Any]:
    decoder, parts = decoder_of(format_), format_.codes.parts
    codes, part_floats = decoder.signed_codes, decoder.part_floats
    locate, (one_unit, read_own_unit) = quad_locator(format_), own_unit_reader(format_)

    @helper
    def unpack(
        units: Pointer[u32], group: i64, level: i32, fragments: Pointer[u32], shared: Pointer[u32]
    ) -> None:
        for number in unroll(LANE_QUADS):
            unit, quad = locate(units, group, number)
            fragments[number] = codes(unit, quad)
        own = one_unit()
        read_own_unit(units, own)
        for part in unroll(parts):
            pair = part_floats(own, group * parts + part)
            for kind in unroll(kinds):
                share(shared, part * kinds + kind, float_bits(pair[kind]))

    return unpack


@functools.cache
def _adder(
    set_size: int, gap: int, parts: int, kinds: int, has_centre: bool, is_huge: bool
) -> Callable[..., Any]:
    """The bias times a half times a byte is exact and finite. A scale that `is_huge` overflows."""
    some_words = local_array(u32, parts * kinds * LANE_ROWS)
    repeats = max(COLUMNS // set_size, 1)

    @helper
    def add_product(total: f32, biased: i32, part: i64, of_row: Pointer[u32], of_token: Any) -> f32:
        scale = word_to_float(of_row[part * kinds * LANE_ROWS])
        if is_huge:
            scaled = (word_to_float(biased) - f32(ROUNDING_BIAS)) * scale
        else:
            scaled = fma(word_to_float(biased), scale, scale * f32(-ROUNDING_BIAS))
        total = fma(scaled, word_to_float(of_token[0]), total)
        if kinds == 1:
            return total
        offset = word_to_float(of_row[(part * kinds + 1) * LANE_ROWS])
        return fma(offset, word_to_float(of_token[1 + part]), total)

    @helper
    def add_band(
        rows: Any, of_rows: Pointer[u32], columns: Any, of_tokens: Any, sums: Pointer[f32]
    ) -> None:
        for part in unroll(parts):
            left = i32(_BIAS_BITS + (of_tokens[0][1 + part] if has_centre else 0))
            right = i32(_BIAS_BITS + (of_tokens[1][1 + part] if has_centre else 0))
            start = left, right, left, right
            if parts == 1:
                biased = add_32_bytes(rows, columns[0], columns[1], start)
            else:
                biased = add_16_bytes(rows[2 * part], rows[2 * part + 1], columns[part], start)
            for number in unroll(4 // repeats):
                i = number * repeats
                sums[i] = add_product(sums[i], biased[i], part, of_rows + i // 2, of_tokens[i & 1])

    @helper
    def add_group(
        fragments: Pointer[u32], shared: Pointer[u32], records: Pointer[u32], sums: Pointer[f32]
    ) -> None:
        of_rows, lane = some_words(), lane_number()
        read_shared(shared, parts * kinds, of_rows)
        codes = records + ((lane >> 2) // repeats * ROUNDED_WORDS + first_quad(gap))
        scales = records + (2 // repeats * (lane & 3) * ROUNDED_WORDS + SCALE)
        for eight in unroll(set_size * repeats // COLUMNS):
            first = eight * COLUMNS * ROUNDED_WORDS
            columns, later = (
                (codes[first], codes[first + gap]),
                first + (2 - repeats) * ROUNDED_WORDS,
            )
            of_tokens = load_4_words(scales + first), load_4_words(scales + later)
            for band in unroll(BANDS):
                a, own = fragments + 4 * band, sums + (eight * BANDS + band) * 4
                add_band((a[0], a[1], a[2], a[3]), of_rows + 2 * band, columns, of_tokens, own)

    return add_group


def step_of_codes(format_: Any, set_size: int) -> Step:
    codes, kinds = format_.codes, 2 if format_.codes.offset else 1
    traits = codes.parts, kinds, codes.centre > 0, isinstance(codes.scale, PowerOfTwo)
    add_group = _adder(set_size, quad_gap(format_), *traits)
    return Step(LANE_QUADS, codes.parts * kinds * WARP, _unpacker(format_, kinds), add_group)
