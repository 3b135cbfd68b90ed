"""One step of the GPU's batch product: a warp's 32 rows times a set of tokens, for a group or two.

Each lane unpacks its own row into shared memory, as records like those of the activations. Tensor
cores then multiply records by records, in the same way for every format.

A rounded record of weights is 32 int8 codes, and then a scale and an offset for each part. A lane's
sums are [tokens / 8, rows / 16, 4], in the order that `tensor_cores` gives.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.linear.decoding import decoder_of, weight_reader
from numbakern.linear.format import GROUP, GROUP_QUADS, QUAD, Format, PowerOfTwo
from numbakern.linear.records import ROUNDED_WORDS, SCALE
from numbakern.linear.types_plain import BF16, F16
from numbakern.runtime.cuda.collectives import lane_number
from numbakern.runtime.cuda.ptx import WARP, load_4_words, store_4_words
from numbakern.runtime.cuda.tensor_cores import (
    COLUMNS,
    ROWS,
    WORDS,
    add_8_floats,
    add_16_bytes,
    add_32_bytes,
    load_columns,
    load_rows,
)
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
from numbakern.runtime.unrolling import span, unroll

#: The products that cover a warp's rows.
BANDS = WARP // ROWS
#: An integer sum that starts at these bits is also a float: `ROUNDING_BIAS` plus the sum.
_BIAS_BITS = 0x4B400000
#: With four words between them, eight records of floats lie in different banks.
_FLOAT_STRIDE = GROUP + 4


class Step(NamedTuple):
    groups: int
    #: The words from one record to the next in shared memory.
    stride: int
    #: ``unpack(unit, group, record)``.
    unpack: Callable[..., Any]
    #: ``add_group(weights, inputs, sums)`` takes a group's records for the rows and the tokens.
    add_group: Callable[..., Any]


@helper
def _store_floats(target: Pointer[u32], values: tuple[f32, f32, f32, f32]) -> None:
    a, b, c, d = values
    store_4_words(target, (float_bits(a), float_bits(b), float_bits(c), float_bits(d)))


@functools.cache
def _code_unpacker(format_: Any) -> Callable[..., Any]:
    decoder, parts = decoder_of(format_), format_.codes.parts
    codes, part_floats = decoder.centred_codes, decoder.part_floats

    @helper
    def unpack(unit: Pointer[u32], group: i64, record: Pointer[u32]) -> None:
        for half in unroll(2):
            at = group * GROUP_QUADS + 4 * half
            a, b = u32(codes(unit, at)), u32(codes(unit, at + 1))
            c, d = u32(codes(unit, at + 2)), u32(codes(unit, at + 3))
            store_4_words(record + 4 * half, (a, b, c, d))
        first, last = part_floats(unit, group * parts), part_floats(unit, (group + 1) * parts - 1)
        _store_floats(record + SCALE, first + last)

    return unpack


def _float_unpacker(format_: Format) -> Callable[..., Any]:
    weights = weight_reader(format_)

    @helper
    def unpack(unit: Pointer[u32], group: i64, record: Pointer[u32]) -> None:
        for at in unroll(GROUP_QUADS):
            _store_floats(record + at * QUAD, weights(unit, group * GROUP_QUADS + at))

    return unpack


@functools.cache
def _code_adder(set_size: int, parts: int, has_offset: bool, is_huge: bool) -> Callable[..., Any]:
    """The bias times a half times a byte is exact and finite. A scale that `is_huge` overflows."""

    @helper
    def add_product(total: f32, biased: i32, part: i64, of_row: Any, of_token: Any) -> f32:
        scale, offset = word_to_float(of_row[2 * part]), word_to_float(of_row[2 * part + 1])
        if is_huge:
            scaled = (word_to_float(biased) - f32(ROUNDING_BIAS)) * scale
        else:
            scaled = fma(word_to_float(biased), scale, scale * f32(-ROUNDING_BIAS))
        total = fma(scaled, word_to_float(of_token[0]), total)
        return fma(offset, word_to_float(of_token[1 + part]), total) if has_offset else total

    @helper
    def add_band(
        rows: Any, of_rows: Any, front: u32, back: u32, of_tokens: Any, sums: Pointer[f32]
    ) -> None:
        start = i32(_BIAS_BITS), i32(_BIAS_BITS), i32(_BIAS_BITS), i32(_BIAS_BITS)
        for part in unroll(parts):
            if parts == 1:
                biased = add_32_bytes(rows, front, back, start)
            else:
                column = back if part else front
                biased = add_16_bytes(rows[2 * part], rows[2 * part + 1], column, start)
            for i in unroll(4):
                sums[i] = add_product(sums[i], biased[i], part, of_rows[i >> 1], of_tokens[i & 1])

    @helper
    def scales_of(records: Pointer[u32], first: i32, distance: i64) -> Any:
        scales = records + (first * ROUNDED_WORDS + SCALE)
        return load_4_words(scales), load_4_words(scales + distance * ROUNDED_WORDS)

    @helper
    def add_group(weights: Pointer[u32], inputs: Pointer[u32], sums: Pointer[f32]) -> None:
        row, token = lane_number() >> 2, 2 * (lane_number() & 3)
        later = weights + ROWS * ROUNDED_WORDS
        rows = load_rows(weights, ROUNDED_WORDS), load_rows(later, ROUNDED_WORDS)
        of_rows = scales_of(weights, row, ROWS // 2), scales_of(later, row, ROWS // 2)
        for pair in unroll(set_size // (2 * COLUMNS)):
            columns = load_columns(inputs + pair * 2 * COLUMNS * ROUNDED_WORDS, ROUNDED_WORDS)
            for half in unroll(2):
                eight, front, back = 2 * pair + half, columns[2 * half], columns[2 * half + 1]
                of_tokens = scales_of(inputs + eight * COLUMNS * ROUNDED_WORDS, token, 1)
                for band in unroll(BANDS):
                    own = sums + (eight * BANDS + band) * 4
                    add_band(rows[band], of_rows[band], front, back, of_tokens, own)

    return add_group


@functools.cache
def _float_adder(set_size: int, has_tails: bool) -> Callable[..., Any]:
    one_set = local_array(f32, set_size)

    @helper
    def add_band(rows: Any, front: u32, back: u32, sums: Pointer[f32]) -> None:
        before = sums[0], sums[1], sums[2], sums[3]
        sums[0], sums[1], sums[2], sums[3] = add_8_floats(rows, has_tails, front, back, before)

    @helper
    def add_group(weights: Pointer[u32], inputs: Pointer[u32], sums: Pointer[f32]) -> None:
        partials = one_set()
        for at in unroll(set_size):
            partials[at] = f32(0)
        for word in span(0, GROUP, WORDS):
            later = weights + (ROWS * _FLOAT_STRIDE + word)
            rows = load_rows(weights + word, _FLOAT_STRIDE), load_rows(later, _FLOAT_STRIDE)
            for pair in unroll(set_size // (2 * COLUMNS)):
                first = inputs + (pair * 2 * COLUMNS * _FLOAT_STRIDE + word)
                columns = load_columns(first, _FLOAT_STRIDE)
                for at in unroll(2 * BANDS):
                    front, back = columns[at // BANDS * 2], columns[at // BANDS * 2 + 1]
                    add_band(rows[at % BANDS], front, back, partials + (pair * 2 * BANDS + at) * 4)
        for at in unroll(set_size):
            sums[at] += partials[at]

    return add_group


def step_for(format_: Any, rounds: bool, set_size: int) -> Step:
    if not rounds:
        add_group = _float_adder(set_size, format_ not in (F16, BF16))
        return Step(1, _FLOAT_STRIDE, _float_unpacker(format_), add_group)
    codes = format_.codes
    form = codes.parts, codes.offset is not None, isinstance(codes.scale, PowerOfTwo)
    return Step(2, ROUNDED_WORDS, _code_unpacker(format_), _code_adder(set_size, *form))
