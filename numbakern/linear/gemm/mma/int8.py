"""The main loop for a few tokens: tensor cores multiply int8 codes, and each sum is then scaled.

A row passes on a scale, and any offset, for each part. A tile of four tokens takes the even
columns.
"""

import functools
from collections.abc import Callable
from typing import Any

from numbakern.linear.activations import INT8_WORDS, SCALE
from numbakern.linear.formats import PowerOfTwo
from numbakern.linear.formats.decoding import decoder_of
from numbakern.linear.gemm import mma
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32

#: An integer sum that starts at these bits is also a float: `ROUNDING_BIAS` plus the sum.
_BIAS_BITS = 0x4B400000


def _make_unpack(format_: Any, part_words: int) -> Callable[..., Any]:
    decoder, parts = decoder_of(format_), format_.codes.parts
    codes, part_floats = decoder.signed_codes, decoder.part_floats
    locate = mma.make_locate_quad(format_)
    one_unit, read_own_unit = mma.make_read_own_unit(format_)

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
            fragments[number] = codes(unit, quad)
        own = one_unit()
        read_own_unit(units, own)
        for part in nl.unroll(parts):
            pair = part_floats(own, group * parts + part)
            for word in nl.unroll(part_words):
                mma.share(shared, part * part_words + word, nl.float_bits(pair[word]))

    return unpack


@functools.cache
def _make_add_group(
    tile_tokens: int, gap: int, parts: int, part_words: int, has_centre: bool, is_huge: bool
) -> Callable[..., Any]:
    """The bias times a half times a byte is exact and finite. A scale that `is_huge` overflows."""
    some_words = nl.local_array(u32, parts * part_words * mma.LANE_ROWS)
    repeats = max(nl.MMA_COLUMNS // tile_tokens, 1)

    @nl.device_function
    def add_product(total: f32, biased: i32, part: i64, of_row: Pointer[u32], of_token: Any) -> f32:
        scale = nl.word_to_float(of_row[part * part_words * mma.LANE_ROWS])
        if is_huge:
            scaled = (nl.word_to_float(biased) - f32(nl.ROUNDING_BIAS)) * scale
        else:
            scaled = nl.fma(nl.word_to_float(biased), scale, scale * f32(-nl.ROUNDING_BIAS))
        total = nl.fma(scaled, nl.word_to_float(of_token[0]), total)
        if part_words == 1:
            return total
        offset = nl.word_to_float(of_row[(part * part_words + 1) * mma.LANE_ROWS])
        return nl.fma(offset, nl.word_to_float(of_token[1 + part]), total)

    @nl.device_function
    def add_mma(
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
            for number in nl.unroll(mma.MMA_SUMS // repeats):
                i = number * repeats
                sums[i] = add_product(sums[i], biased[i], part, of_rows + i // 2, of_tokens[i & 1])

    @nl.device_function
    def add_group(
        fragments: Pointer[u32], shared: Pointer[u32], xq: Pointer[u32], sums: Pointer[f32]
    ) -> None:
        of_rows, lane = some_words(), nl.lane_index()
        mma.read_shared(shared, parts * part_words, of_rows)
        codes = xq + ((lane >> 2) // repeats * INT8_WORDS + mma.first_quad(gap))
        scales = xq + (2 // repeats * (lane & 3) * INT8_WORDS + SCALE)
        for n in nl.unroll(tile_tokens * repeats // nl.MMA_COLUMNS):
            first = n * nl.MMA_COLUMNS * INT8_WORDS
            columns = codes[first], codes[first + gap]
            later = first + (2 - repeats) * INT8_WORDS
            of_tokens = nl.load_4_words(scales + first), nl.load_4_words(scales + later)
            for m in nl.unroll(mma.WARP_MMAS):
                a, own = fragments + 4 * m, sums + (n * mma.WARP_MMAS + m) * mma.MMA_SUMS
                add_mma((a[0], a[1], a[2], a[3]), of_rows + 2 * m, columns, of_tokens, own)

    return add_group


def int8_main_loop(format_: Any, tile_tokens: int) -> mma.MainLoop:
    codes, part_words = format_.codes, 2 if format_.codes.offset else 1
    traits = codes.parts, part_words, codes.centre > 0, isinstance(codes.scale, PowerOfTwo)
    add_group = _make_add_group(tile_tokens, mma.quad_gap(format_), *traits)
    shared_words = codes.parts * part_words * nl.WARP
    return mma.MainLoop(mma.LANE_QUADS, shared_words, _make_unpack(format_, part_words), add_group)
