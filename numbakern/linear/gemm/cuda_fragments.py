"""Decoding staged weights into *fragments*: the words that tensor cores expect of each lane.

Lane ``4 * g + t`` has rows 2g and 2g + 1 of each 16, so that its results are neighbours in memory.
It decodes two quads in each of their groups. A k-block's fragments are [row blocks, steps, 4].

Quantized weights become halves. Scales would be decoded four times over, so lane t decodes those of
every fourth group, and passes them on. Halves have a short range, so each row is divided by a power
of two. That follows its *exponent*: the exponent bits of a block scale that is within 16 times of
the largest so far.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.linear.activations.cuda_swizzled import IN_ORDER
from numbakern.linear.formats import (
    EACH_BYTE,
    EXPONENT_MASK,
    GROUP_QUADS,
    MANTISSA_BITS,
    QUAD,
)
from numbakern.linear.formats.decoding import decoder_of, make_read_weights
from numbakern.linear.gemm.cuda_configs import Operands, TileConfig
from numbakern.linear.repack.cuda import COPY_WORDS, TILE_ROWS
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32

#: A lane's words for 16 rows and a k-block.
FRAGMENT_WORDS = 16
#: Added to a float's bits, this doubles it.
_TWICE = 1 << MANTISSA_BITS
_HIGHEST_EXPONENT = 251 * _TWICE
#: A byte below this one makes the half 1024 plus that byte.
_HIGH_BYTES, _HALF_1024 = 0x64646464, 0x6400
#: Selectors for `nl.permute`, which put those above a quad's first two codes, or its last two.
_FIRST_PAIR, _SECOND_PAIR = 0x4140, 0x4342
_EACH_HALF, _NEGATIVE_ZEROS = 0x10001, 0x80008000


class Decoding(NamedTuple):
    """`weights` is a warp's staged k-tile, of which the first `groups` exist.

    The others become zeros, since a stale NaN would survive its activations of zero.
    """

    #: ``unpack(weights, groups, k_block, scales, fragments)``.
    unpack: Callable[..., Any]
    #: ``read_scales(weights, groups, exponents, scales)`` comes first. It tells whether it has
    #: raised an exponent in the warp.
    read_scales: Callable[..., Any]
    scale_words: int = 1


@nl.device_function
def divisor_for(exponent: i32) -> f32:
    """It leaves a block's scale under 4. No format multiplies that by over 2**13."""
    return nl.bits_to_float(exponent + 2 * _TWICE)


@nl.device_function
def inverse_for(exponent: i32) -> f32:
    return nl.bits_to_float(252 * _TWICE - exponent)


@nl.device_function
def _no_scales(weights: Pointer[u32], groups: i32, exponents: Any, scales: Any) -> bool:
    return False


def _make_locate(operands: Operands, config: TileConfig) -> Callable[..., Any]:
    """Make ``locate(weights, row, group)``: the unit of one of the lane's rows, and the group."""
    format_, tile_words = operands.format, operands.staged_tile_words(config)
    unit_groups, unit_words = format_.unit_groups, format_.unit_words * TILE_ROWS
    unit_shift = unit_groups.bit_length() - 1
    view = nl.interleaver(TILE_ROWS, COPY_WORDS, format_.unit_words)

    @nl.device_function
    def locate(weights: Pointer[u32], row: i64, group: i64) -> tuple[Any, i64]:
        # Not `divmod`: in an unrolled loop, NVVM 13.0 halves an odd 32-bit number wrongly.
        lane, unit, in_unit = nl.lane_index(), group >> unit_shift, group & unit_groups - 1
        tile = weights + (lane >> 4) * tile_words + (row & -2) * tile_words
        return view(tile + unit * unit_words, lane >> 1 & 6 | row & 1), in_unit

    return locate


@nl.device_function
def _own_quad(group: i64, step: i64, gap: i64) -> i64:
    first = nl.lane_index() & 3 if gap == 4 else 2 * (nl.lane_index() & 3)
    return group * GROUP_QUADS | step * gap | first


def _make_read_scales(operands: Operands, config: TileConfig, rounds: int) -> Callable[..., Any]:
    """scales: [rows, rounds, parts], each a scale and an offset as halves. Without offsets, an even
    row's words also have the next row's scales.
    """
    format_, locate = operands.format, _make_locate(operands, config)
    spec: Any = format_.codes
    decoder, rows, block_groups = decoder_of(format_), 2 * config.row_blocks, format_.block_groups
    scale, offset, part_factor = decoder.scale, decoder.offset, decoder.part_factor
    part_offset, parts, has_offset = spec.part_offset, spec.parts, spec.offset is not None
    some_highest, some_floats = nl.local_array(i32, rows), nl.local_array(f32, 2 * rows * rounds)

    @nl.device_function
    def read_blocks(weights: Pointer[u32], groups: i32, row: i64, floats: Pointer[f32]) -> i32:
        highest = i32(0)
        for round_ in nl.unroll(rounds):
            group = 4 * round_ | nl.lane_index() & 3
            unit, in_unit = locate(weights, row, group)
            pair = scale(unit, in_unit // block_groups), offset(unit, in_unit // block_groups)
            for i in nl.unroll(2):
                floats[2 * round_ + i] = pair[i] if group < groups else f32(0)
                bits = nl.float_bits(floats[2 * round_ + i]) & EXPONENT_MASK
                highest = max(highest, i32(bits))
        return highest

    @nl.device_function
    def read_part(weights: Pointer[u32], row: i64, at: i64, floats: Any, exponents: Any) -> Any:
        round_, inverse = at // parts, inverse_for(exponents[row])
        unit, in_unit = locate(weights, row, 4 * round_ | nl.lane_index() & 3)
        part, own = in_unit * parts + at % parts, floats + 2 * (row * rounds + round_)
        factor = own[0] * inverse * part_factor(unit, part)
        return factor, own[1] * inverse * nl.to_float(part_offset(unit, part))

    @nl.device_function
    def read_scales(
        weights: Pointer[u32], groups: i32, exponents: Pointer[i32], scales: Pointer[u32]
    ) -> bool:
        floats, highest, rises = some_floats(), some_highest(), False
        for row in nl.unroll(rows):
            highest[row] = read_blocks(weights, groups, row, floats + 2 * row * rounds)
            rises |= highest[row] >= i32(exponents[row] + 4 * _TWICE)
        rises = nl.ballot(rises) != 0
        if rises:
            for row in nl.unroll(rows):
                of_row = nl.warp_max_by_shuffles(highest[row], 1, 4)
                if of_row >= i32(exponents[row] + 4 * _TWICE):
                    exponents[row] = min(of_row, i32(_HIGHEST_EXPONENT))
        for row in nl.unroll(rows):
            for at in nl.unroll(rounds * parts):
                low, high = read_part(weights, row, at, floats, exponents)
                if not has_offset:
                    high = read_part(weights, row | 1, at, floats, exponents)[0]
                scales[row * rounds * parts + at] = nl.floats_to_halves(low, high)
        return rises

    return read_scales


def _scaled_halves(operands: Operands, config: TileConfig) -> Decoding:
    format_, locate, gap = operands.format, _make_locate(operands, config), operands.quad_gap
    spec: Any = format_.codes
    codes, rows = decoder_of(format_).signed_codes, 2 * config.row_blocks
    parts, sign, has_offset = spec.parts, spec.sign_bit, spec.offset is not None
    zeros = (_HALF_1024 + sign + spec.centre) * _EACH_HALF
    rounds = operands.k_tile_units(config) * format_.unit_groups // 4
    some_words = nl.local_array(u32, rows * 2 * parts)

    @nl.device_function
    def two_weights(quad: u32, selector: u32, of_part: u32, row: i64) -> u32:
        integers = nl.subtract_halves(nl.permute(quad, _HIGH_BYTES, selector), zeros)
        if has_offset:
            return nl.fma_halves(integers, nl.low_halves(of_part), nl.high_halves(of_part))
        factors = nl.high_halves(of_part) if row & 1 else nl.low_halves(of_part)
        return nl.fma_halves(integers, factors, u32(_NEGATIVE_ZEROS))

    @nl.device_function
    def unpack(
        weights: Pointer[u32], groups: i32, k_block: i64, scales: Any, fragments: Pointer[u32]
    ) -> None:
        passed = some_words()
        for row in nl.unroll(rows):
            for at in nl.unroll(2 * parts):
                group = 2 * k_block + at // parts
                if has_offset or not row & 1:
                    own = scales[(row * rounds + group // 4) * parts + at % parts]
                    passed[2 * row * parts + at] = nl.shuffle_in_four(own, group & 3)
                else:
                    passed[2 * row * parts + at] = passed[2 * (row - 1) * parts + at]
        for row in nl.unroll(rows):
            for step in nl.unroll(4):
                unit, group = locate(weights, row, 2 * k_block + step // 2)
                quad = u32(codes(unit, _own_quad(group, step & 1, gap)) ^ sign * EACH_BYTE)
                of_part = passed[2 * row * parts + step * parts // 2]
                own_words = fragments + (row // 2 * FRAGMENT_WORDS + 4 * step + row % 2)
                own_words[0] = two_weights(quad, _FIRST_PAIR, of_part, row)
                own_words[2] = two_weights(quad, _SECOND_PAIR, of_part, row)

    return Decoding(unpack, _make_read_scales(operands, config, rounds), rows * rounds * parts)


def _exact_16_bits(operands: Operands, config: TileConfig) -> Decoding:
    locate, gap, rows = _make_locate(operands, config), operands.quad_gap, 2 * config.row_blocks
    floats = make_read_weights(operands.format)
    pack = nl.floats_to_halves if operands.code == nl.FLOAT16_CODE else nl.floats_to_bfloat16s

    @nl.device_function
    def unpack(
        weights: Pointer[u32], groups: i32, k_block: i64, scales: Any, fragments: Pointer[u32]
    ) -> None:
        for row in nl.unroll(rows):
            for step in nl.unroll(4):
                unit, _ = locate(weights, row, 2 * k_block + step // 2)
                if gap == IN_ORDER:
                    word = 8 * (step & 1) | nl.lane_index() & 3
                    first, second = unit[word], unit[word | 4]
                else:
                    a, b, c, d = floats(unit, _own_quad(0, step & 1, gap))
                    first, second = pack(a, b), pack(c, d)
                exists = i32(2 * k_block + step // 2) < groups
                own = fragments + (row // 2 * FRAGMENT_WORDS + 4 * step + row % 2)
                own[0], own[2] = (first, second) if exists else (u32(0), u32(0))

    return Decoding(unpack, _no_scales)


def _float32(operands: Operands, config: TileConfig) -> Decoding:
    locate, gap, rows = _make_locate(operands, config), operands.quad_gap, 2 * config.row_blocks
    floats = make_read_weights(operands.format)

    @nl.device_function
    def unpack(
        weights: Pointer[u32], groups: i32, k_block: i64, scales: Any, fragments: Pointer[u32]
    ) -> None:
        """A step takes half a quad."""
        for row in nl.unroll(rows):
            unit, group = locate(weights, row, k_block)
            for number in nl.unroll(2):
                quad = floats(unit, _own_quad(group, number, gap))
                own = fragments + (row // 2 * FRAGMENT_WORDS + 8 * number + row % 2)
                for i in nl.unroll(QUAD):
                    own[2 * i] = nl.float_bits(quad[i]) if i32(k_block) < groups else 0

    return Decoding(unpack, _no_scales)


def decoding_for(operands: Operands, config: TileConfig) -> Decoding:
    if operands.code == nl.FLOAT32_CODE:
        return _float32(operands, config)
    return (_scaled_halves if operands.is_scaled else _exact_16_bits)(operands, config)
