"""Quantizing activations on the GPU."""

from typing import Any

from numbakern.linear import formats
from numbakern.linear.activations import HALF_WORDS, SCALE, Activations, locate_group, scale_for
from numbakern.linear.formats import GROUP, GROUP_QUADS, MANTISSA_BITS, QUAD
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import KERNEL_FLOATS
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32

_THREADS = 128
_one_quad = nl.local_array(f32, QUAD)
_FLOAT_KINDS = len(KERNEL_FLOATS)
_TOKEN_THREADS, _PAIRS = 512, 8
_PAIR_GAP = 2 * _TOKEN_THREADS
_some_pairs = nl.local_array(f32, 2 * _PAIRS)
#: Selectors for `nl.permute`, which join the lowest byte of two words, or the lowest two.
_LOW_BYTES, _LOW_PAIRS = 0x40, 0x5410
#: Halves put a token's largest value between 2**14 and 2**15. NaN and infinity stay what they are.
_TOP_EXPONENT = 14 << MANTISSA_BITS
#: The bits of the smallest normal float32, and the sum of those of a power of two and its inverse.
_SMALLEST_NORMAL, _INVERSE_SUM = 1 << MANTISSA_BITS, 254 << MANTISSA_BITS


@nl.device_function
def read_pairs(
    x: nl.Floats, start: i64, left: i64, count: i64, gap: i64, values: Pointer[f32]
) -> None:
    """Pairs that start `gap` apart. Zeros follow the `left` values that exist from `start` on."""
    last = i32(min(max(left, 0), count * gap) - 1)
    # A copy of the loop for each dtype: with no branch between them, loads are in flight together.
    for code in nl.unroll(_FLOAT_KINDS):
        if x.code == code and last >= 0:
            known = nl.Floats(x.data + start * (4 if code == nl.FLOAT32_CODE else 2), i32(code))
            for i in nl.unroll(2 * count):
                values[i] = nl.read_float(known, min(u32(i // 2 * gap + i % 2), u32(last)))
    for i in nl.unroll(2 * count):
        values[i] = values[i] if i32(i // 2 * gap + i % 2) <= last else f32(0)


@nl.device_function
def _two_codes(values: Pointer[f32], inverse: f32) -> u32:
    first, second = nl.round_to_int(values[0] * inverse), nl.round_to_int(values[1] * inverse)
    return nl.permute(first, second, _LOW_BYTES)


@nl.device_function
def _sum_word(code_sum: i32, scale: f32, centre: i32) -> u32:
    return u32(-centre * code_sum if centre else nl.float_bits(scale * nl.to_float(code_sum)))


@nl.device_function
def write_quad(values: Pointer[f32], xq: Activations, x_group: Pointer[u32], number: i64) -> None:
    """Write a token's numbered quad into its group. A whole warp calls it, for quads in order."""
    in_group, amax, (_, parts, centre) = number & GROUP_QUADS - 1, i32(0), xq.layout
    for i in nl.unroll(QUAD):
        amax = max(amax, i32(nl.float_bits(values[i]) & formats.MAGNITUDE_MASK))
    scale, inverse = scale_for(nl.warp_max_by_shuffles(amax, 1, GROUP_QUADS))
    codes = nl.permute(_two_codes(values, inverse), _two_codes(values + 2, inverse), _LOW_PAIRS)
    quad_sum = nl.dp4a(codes, formats.EACH_BYTE, 0)
    half_sum = nl.warp_integer_sum_by_shuffles(quad_sum, 1, GROUP_QUADS // 2)
    code_sum = nl.warp_integer_sum_by_shuffles(half_sum, GROUP_QUADS // 2, GROUP_QUADS)
    if number >> 3 >= xq.groups:
        return
    if not parts:
        nl.store_4_words(x_group + in_group * QUAD, nl.load_4_words(values))
        return
    x_group[in_group] = codes
    if in_group == 0:
        first = _sum_word(half_sum if parts == 2 else code_sum, scale, centre)
        second = _sum_word(i32(code_sum - half_sum), scale, centre)
        nl.store_4_words(x_group + SCALE, (u32(nl.float_bits(scale)), first, second, u32(0)))


@jit.cuda_kernel(_THREADS)
def quantize_activations(x: nl.Floats, columns: i64, xq: Activations, token_blocks: i32) -> None:
    """Write x[M, K] as int8 or float32 groups.

    `token_blocks` thread blocks own a token, eight lanes a group, and a thread four inputs.
    """
    token = i64(u32(nl.block_index()) // u32(token_blocks))
    number = nl.grid_thread() - token * token_blocks * _THREADS
    x_group, values = locate_group(xq, token, number >> 3), _one_quad()
    nl.wait_for_inputs()
    left = columns - number * QUAD if token < xq.tokens else 0
    read_pairs(x, token * columns + number * QUAD, left, QUAD // 2, 2, values)
    write_quad(values, xq, x_group, number)


def prepare_activations(context: Any, x: nl.Floats, columns: int, xq: Activations) -> None:
    tile_tokens = xq.layout.tile_tokens
    token_blocks = nl.ceil_div(xq.groups * GROUP_QUADS, _THREADS)
    blocks = nl.ceil_div(xq.tokens, tile_tokens) * tile_tokens * token_blocks
    context.launch(quantize_activations, blocks, x, columns, xq, token_blocks)


@nl.device_function
def divisor_for(largest_exponent: i32) -> tuple[f32, f32]:
    """A token's power of two and its inverse, from the exponent bits of its largest value."""
    exponent = max(largest_exponent - _TOP_EXPONENT, _SMALLEST_NORMAL)
    return nl.bits_to_float(exponent), nl.bits_to_float(_INVERSE_SUM - exponent)


@nl.device_function
def locate_halves(xq: Activations, token: i64, quad: i64, gap: i32) -> Pointer[u32]:
    """The two words of a quad in a token's first group."""
    in_tile = token & xq.layout.tile_tokens - 1
    x_group = xq.words + ((token - in_tile) * xq.groups + in_tile) * HALF_WORDS
    return x_group + 2 * (quad if gap == 1 else 2 * (quad & 3) + (quad >> 2))


@jit.cuda_kernel(_TOKEN_THREADS, 2)
def activations_to_halves(
    x: nl.Floats, columns: i64, xq: Activations, gap: i32, divisors: Pointer[f32]
) -> None:
    """Write x[M, K] / divisors[M] as groups of halves, and the divisors, padded to token tiles.

    A thread block owns a token. It reads it twice: for its largest exponent, and to convert it.
    """
    token, tile_tokens, values = i64(nl.block_index()), xq.layout.tile_tokens, _some_pairs()
    present, amax = columns if token < xq.tokens else 0, i32(0)
    first, stride = i64(2 * nl.thread_index()), _PAIRS * _PAIR_GAP
    nl.wait_for_inputs()
    for column in range(first, present, stride):
        read_pairs(x, token * columns + column, present - column, _PAIRS, _PAIR_GAP, values)
        for i in nl.unroll(2 * _PAIRS):
            amax = max(amax, i32(nl.float_bits(values[i]) & formats.EXPONENT_MASK))
    divisors[token], inverse = divisor_for(nl.block_max(amax, _TOKEN_THREADS // nl.WARP))
    quad, in_quad = nl.thread_index() >> 1 & GROUP_QUADS - 1, nl.thread_index() & 1
    words = locate_halves(xq, token, quad, gap) + in_quad
    for column in range(first, xq.groups * GROUP, stride):
        read_pairs(x, token * columns + column, present - column, _PAIRS, _PAIR_GAP, values)
        for pair in nl.unroll(_PAIRS):
            group = column // GROUP + pair * (_TOKEN_THREADS // HALF_WORDS)
            if group < xq.groups:
                low, high = values[2 * pair] * inverse, values[2 * pair + 1] * inverse
                words[group * tile_tokens * HALF_WORDS] = nl.floats_to_halves(low, high)


def prepare_halves(
    context: Any, x: nl.Floats, columns: int, xq: Activations, gap: int, divisors: Any
) -> None:
    tile_tokens = xq.layout.tile_tokens
    blocks = nl.ceil_div(xq.tokens, tile_tokens) * tile_tokens
    context.launch(activations_to_halves, blocks, x, columns, xq, gap, divisors)
