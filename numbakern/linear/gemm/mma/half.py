"""The step for many tokens: tensor cores multiply weights and activations as scaled halves.

Scaling each sum of codes takes two to six operations for each row, token and group, which would be
most of a long batch's time. Here a weight is scaled once, and the sums stay in the tensor cores.

Halves have a short range, so each token and each row is divided by a power of two. A row's follows
its *level*: the exponent bits of a block scale that is within 16 times of the largest so far.
"""

import functools
from collections.abc import Callable
from typing import Any

from numbakern.linear.cuda_step import (
    BANDS,
    LANE_QUADS,
    LANE_ROWS,
    Step,
    own_unit_reader,
    quad_locator,
    read_shared,
    share,
)
from numbakern.linear.decoding import decoder_of
from numbakern.linear.records import HALF_WORDS
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32

#: Added to a float's bits, this doubles it.
_TWICE = 1 << 23
_HIGHEST_LEVEL = 251 * _TWICE
#: A byte below this one makes the half 1024 plus that byte.
_HIGH_BYTES = 0x64646464


@nl.device_function
def _divisor(level: i32) -> f32:
    """It leaves a block's scale under 4. No format multiplies that by over 2**13."""
    return nl.bits_to_float(level + 2 * _TWICE)


@nl.device_function
def _inverse(level: i32) -> f32:
    return nl.bits_to_float(252 * _TWICE - level)


@nl.device_function
def _of_own_rows(value: f32) -> tuple[f32, f32, f32, f32]:
    """From the lanes that unpack the rows whose sums this lane holds."""
    row = nl.lane_index() >> 2
    upper = nl.shuffle(value, row), nl.shuffle(value, row + 8)
    return *upper, nl.shuffle(value, row + 16), nl.shuffle(value, row + 24)


def _leveller(format_: Any, set_size: int) -> Callable[..., Any]:
    decoder, blocks = decoder_of(format_), format_.unit_blocks
    scale, offset = decoder.scale, decoder.offset
    one_unit, read_own_unit = own_unit_reader(format_)

    @nl.device_function
    def raise_level(units: Pointer[u32], level: i32, sums: Pointer[f32]) -> i32:
        """For the next unit. Sums that are under way follow the level."""
        own, peak = one_unit(), i32(0)
        read_own_unit(units, own)
        for block in nl.unroll(blocks):
            peak = max(peak, i32(nl.float_bits(scale(own, block)) & 0x7F800000))
            peak = max(peak, i32(nl.float_bits(offset(own, block)) & 0x7F800000))
        rises = peak >= i32(level + 4 * _TWICE)
        if not nl.ballot(rises):
            return level
        raised = min(peak, i32(_HIGHEST_LEVEL)) if rises else level
        factors = _of_own_rows(_divisor(level) * _inverse(raised))
        for at in nl.unroll(set_size):
            sums[at] *= factors[at >> 1 & 3]
        return raised

    return raise_level


def _unpacker(format_: Any) -> Callable[..., Any]:
    described, decoder, locate = format_.codes, decoder_of(format_), quad_locator(format_)
    codes, scale, offset = decoder.signed_codes, decoder.scale, decoder.offset
    part_scale, part_offset, parts = described.part_scale, described.part_offset, described.parts
    block_groups, sign = format_.block_groups, described.sign_bit
    one_unit, read_own_unit = own_unit_reader(format_)

    @nl.device_function
    def unpack(
        units: Pointer[u32], group: i64, level: i32, fragments: Pointer[u32], shared: Pointer[u32]
    ) -> None:
        """Fragments are unsigned codes. A row shares each part's scale and offset, in one word."""
        for number in nl.unroll(LANE_QUADS):
            unit, quad = locate(units, group, number)
            fragments[number] = codes(unit, quad) ^ sign * 0x01010101
        own, block = one_unit(), group // block_groups
        read_own_unit(units, own)
        for number in nl.unroll(parts):
            part = group * parts + number
            factor = scale(own, block) * _inverse(level) * nl.to_float(part_scale(own, part))
            shift = offset(own, block) * _inverse(level) * nl.to_float(part_offset(own, part))
            share(shared, number, nl.floats_to_halves(factor, shift))

    return unpack


@functools.cache
def _adder(set_size: int, parts: int, zero: int, has_offset: bool) -> Callable[..., Any]:
    zeros = (0x6400 + zero) * 0x10001
    some_words, some_pairs = (
        nl.local_array(u32, parts * LANE_ROWS),
        nl.local_array(u32, 2 * LANE_QUADS),
    )

    @nl.device_function
    def two_weights(codes: u32, selector: u32, of_part: u32) -> u32:
        integers = nl.subtract_halves(nl.permute(codes, _HIGH_BYTES, selector), zeros)
        offsets = nl.high_halves(of_part) if has_offset else u32(0x80008000)
        return nl.fma_halves(integers, nl.low_halves(of_part), offsets)

    @nl.device_function
    def add_group(
        fragments: Pointer[u32], shared: Pointer[u32], records: Pointer[u32], sums: Pointer[f32]
    ) -> None:
        of_rows, pairs = some_words(), some_pairs()
        read_shared(shared, parts, of_rows)
        for number in nl.unroll(LANE_QUADS):
            band, half, row = number >> 2, number >> 1 & 1, number & 1
            of_part = of_rows[half * (parts - 1) * LANE_ROWS + 2 * band + row]
            pairs[2 * number - row] = two_weights(fragments[number], 0x4140, of_part)
            pairs[2 * number - row + 2] = two_weights(fragments[number], 0x4342, of_part)
        own = records + ((nl.lane_index() >> 2) * HALF_WORDS + (nl.lane_index() & 3) * 4)
        for eight in nl.unroll(set_size // nl.MMA_COLUMNS):
            columns = nl.load_4_words(own + eight * nl.MMA_COLUMNS * HALF_WORDS)
            for product in nl.unroll(2 * BANDS):
                a, at = pairs + 4 * product, 2 * (product & 1)
                c = sums + (eight * BANDS + product // 2) * 4
                rows, before = (a[0], a[1], a[2], a[3]), (c[0], c[1], c[2], c[3])
                c[0], c[1], c[2], c[3] = nl.mma_16_halves(
                    rows, columns[at], columns[at + 1], before
                )

    return add_group


@functools.cache
def _finisher(set_size: int) -> Callable[..., Any]:
    @nl.device_function
    def finish(level: i32, divisors: Pointer[f32], sums: Pointer[f32]) -> None:
        """divisors: [set_size], those of the tokens."""
        of_rows, of_tokens = _of_own_rows(_divisor(level)), divisors + 2 * (nl.lane_index() & 3)
        for at in nl.unroll(set_size):
            sums[at] *= of_rows[at >> 1 & 3] * of_tokens[at & -nl.MMA_COLUMNS | at & 1]

    return finish


def step_of_halves(format_: Any, set_size: int) -> Step:
    codes = format_.codes
    zero = codes.sign_bit + codes.centre
    add_group = _adder(set_size, codes.parts, zero, codes.offset is not None)
    levels = _leveller(format_, set_size), _finisher(set_size)
    return Step(LANE_QUADS, codes.parts * nl.WARP, _unpacker(format_), add_group, *levels)
