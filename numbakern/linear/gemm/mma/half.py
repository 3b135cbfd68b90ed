"""The main loop for many tokens: tensor cores multiply weights and activations as scaled halves.

Scaling each sum of codes takes two to six operations for each row, token and group, which would be
most of a long batch's time. Here a weight is scaled once, and the sums stay in the tensor cores.

Halves have a short range, so each token and each row is divided by a power of two. A row's follows
its `exponent`: the exponent bits of a block scale that is within 16 times of the largest so far.
"""

import functools
from collections.abc import Callable
from typing import Any

from numbakern.linear.activations import HALF_WORDS
from numbakern.linear.formats import EACH_BYTE, EXPONENT_MASK, MANTISSA_BITS
from numbakern.linear.formats.decoding import decoder_of
from numbakern.linear.gemm import mma
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32

#: Added to a float's bits, this doubles it.
_TWICE = 1 << MANTISSA_BITS
_HIGHEST_EXPONENT = 251 * _TWICE
#: A byte below this one makes the half 1024 plus that byte.
_HIGH_BYTES, _HALF_1024 = 0x64646464, 0x6400
#: Selectors for `nl.permute`, which put those above a quad's first two codes, or its last two.
_FIRST_PAIR, _SECOND_PAIR = 0x4140, 0x4342
_EACH_HALF, _NEGATIVE_ZEROS = 0x10001, 0x80008000


@nl.device_function
def _divisor(exponent: i32) -> f32:
    """It leaves a block's scale under 4. No format multiplies that by over 2**13."""
    return nl.bits_to_float(exponent + 2 * _TWICE)


@nl.device_function
def _inverse(exponent: i32) -> f32:
    return nl.bits_to_float(252 * _TWICE - exponent)


@nl.device_function
def _of_own_rows(value: f32) -> tuple[f32, f32, f32, f32]:
    """From the lanes that unpack the rows whose sums this lane holds."""
    row = nl.lane_index() >> 2
    upper = nl.shuffle(value, row), nl.shuffle(value, row + 8)
    return *upper, nl.shuffle(value, row + 16), nl.shuffle(value, row + 24)


def _make_raise_exponent(format_: Any, tile_tokens: int) -> Callable[..., Any]:
    decoder, blocks = decoder_of(format_), format_.unit_blocks
    scale, offset = decoder.scale, decoder.offset
    one_unit, read_own_unit = mma.make_read_own_unit(format_)

    @nl.device_function
    def raise_exponent(units: Pointer[u32], exponent: i32, sums: Pointer[f32]) -> i32:
        """For the next unit. Sums that are under way are rescaled to the new exponent."""
        own, highest = one_unit(), i32(0)
        read_own_unit(units, own)
        for block in nl.unroll(blocks):
            highest = max(highest, i32(nl.float_bits(scale(own, block)) & EXPONENT_MASK))
            highest = max(highest, i32(nl.float_bits(offset(own, block)) & EXPONENT_MASK))
        rises = highest >= i32(exponent + 4 * _TWICE)
        if not nl.ballot(rises):
            return exponent
        raised = min(highest, i32(_HIGHEST_EXPONENT)) if rises else exponent
        factors = _of_own_rows(_divisor(exponent) * _inverse(raised))
        for at in nl.unroll(tile_tokens):
            sums[at] *= factors[at >> 1 & 3]
        return raised

    return raise_exponent


def _make_unpack(format_: Any) -> Callable[..., Any]:
    spec, decoder, locate = format_.codes, decoder_of(format_), mma.make_locate_quad(format_)
    codes, scale, offset = decoder.signed_codes, decoder.scale, decoder.offset
    part_factor, part_offset, parts = decoder.part_factor, spec.part_offset, spec.parts
    block_groups, sign = format_.block_groups, spec.sign_bit
    one_unit, read_own_unit = mma.make_read_own_unit(format_)

    @nl.device_function
    def unpack(
        units: Pointer[u32],
        group: i64,
        exponent: i32,
        fragments: Pointer[u32],
        shared: Pointer[u32],
    ) -> None:
        """Fragments are unsigned codes. A row passes on a part's scale and offset in a word."""
        for number in nl.unroll(mma.LANE_QUADS):
            unit, quad = locate(units, group, number)
            fragments[number] = codes(unit, quad) ^ sign * EACH_BYTE
        own, block = one_unit(), group // block_groups
        read_own_unit(units, own)
        for number in nl.unroll(parts):
            part = group * parts + number
            factor = scale(own, block) * _inverse(exponent) * part_factor(own, part)
            shift = offset(own, block) * _inverse(exponent) * nl.to_float(part_offset(own, part))
            mma.share(shared, number, nl.floats_to_halves(factor, shift))

    return unpack


@functools.cache
def _make_add_group(
    tile_tokens: int, parts: int, zero: int, has_offset: bool
) -> Callable[..., Any]:
    zeros = (_HALF_1024 + zero) * _EACH_HALF
    some_words = nl.local_array(u32, parts * mma.LANE_ROWS)
    some_pairs = nl.local_array(u32, 2 * mma.LANE_QUADS)

    @nl.device_function
    def two_weights(codes: u32, selector: u32, of_part: u32) -> u32:
        integers = nl.subtract_halves(nl.permute(codes, _HIGH_BYTES, selector), zeros)
        offsets = nl.high_halves(of_part) if has_offset else u32(_NEGATIVE_ZEROS)
        return nl.fma_halves(integers, nl.low_halves(of_part), offsets)

    @nl.device_function
    def add_group(
        fragments: Pointer[u32], shared: Pointer[u32], xq: Pointer[u32], sums: Pointer[f32]
    ) -> None:
        of_rows, pairs = some_words(), some_pairs()
        mma.read_shared(shared, parts, of_rows)
        for number in nl.unroll(mma.LANE_QUADS):
            m, half, row = number >> 2, number >> 1 & 1, number & 1
            of_part = of_rows[half * (parts - 1) * mma.LANE_ROWS + 2 * m + row]
            pairs[2 * number - row] = two_weights(fragments[number], _FIRST_PAIR, of_part)
            pairs[2 * number - row + 2] = two_weights(fragments[number], _SECOND_PAIR, of_part)
        own = xq + ((nl.lane_index() >> 2) * HALF_WORDS + (nl.lane_index() & 3) * 4)
        for n in nl.unroll(tile_tokens // nl.MMA_COLUMNS):
            columns = nl.load_4_words(own + n * nl.MMA_COLUMNS * HALF_WORDS)
            for product in nl.unroll(2 * mma.WARP_MMAS):
                a, at = pairs + 4 * product, 2 * (product & 1)
                c = sums + (n * mma.WARP_MMAS + product // 2) * mma.MMA_SUMS
                rows, before = (a[0], a[1], a[2], a[3]), (c[0], c[1], c[2], c[3])
                c[0], c[1], c[2], c[3] = nl.mma_16_halves(
                    rows, columns[at], columns[at + 1], before
                )

    return add_group


@functools.cache
def _make_finish(tile_tokens: int) -> Callable[..., Any]:
    @nl.device_function
    def finish(exponent: i32, divisors: Pointer[f32], sums: Pointer[f32]) -> None:
        """divisors: [set_size], those of the tokens."""
        of_rows, of_tokens = _of_own_rows(_divisor(exponent)), divisors + 2 * (nl.lane_index() & 3)
        for at in nl.unroll(tile_tokens):
            sums[at] *= of_rows[at >> 1 & 3] * of_tokens[at & -nl.MMA_COLUMNS | at & 1]

    return finish


def half_main_loop(format_: Any, tile_tokens: int) -> mma.MainLoop:
    codes = format_.codes
    zero = codes.sign_bit + codes.centre
    add_group = _make_add_group(tile_tokens, codes.parts, zero, codes.offset is not None)
    rescaling = _make_raise_exponent(format_, tile_tokens), _make_finish(tile_tokens)
    unpack = _make_unpack(format_)
    return mma.MainLoop(mma.LANE_QUADS, codes.parts * nl.WARP, unpack, add_group, *rescaling)
