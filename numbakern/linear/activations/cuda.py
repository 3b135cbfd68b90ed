"""Activations to records on the GPU."""

from typing import Any

from numbakern.linear.format import GROUP, GROUP_QUADS, QUAD
from numbakern.linear.records import HALF_WORDS, SCALE, Records, record_of, scale_for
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


@nl.device_function
def _read_pairs(
    x: nl.Floats, start: i64, left: i64, count: i64, gap: i64, values: Pointer[f32]
) -> None:
    """Pairs that start `gap` apart. Zeros follow the `left` values that exist from `start` on."""
    last = i32(min(max(left, 0), count * gap) - 1)
    for code in nl.unroll(
        _FLOAT_KINDS
    ):  # with no branch between them, loads are in flight together
        if x.code == code and last >= 0:
            known = nl.Floats(x.data + start * (4 if code == nl.FLOAT32_CODE else 2), i32(code))
            for i in nl.unroll(2 * count):
                values[i] = nl.read_float(known, min(u32(i // 2 * gap + i % 2), u32(last)))
    for i in nl.unroll(2 * count):
        values[i] = values[i] if i32(i // 2 * gap + i % 2) <= last else f32(0)


@nl.device_function
def _sum_word(code_sum: i32, scale: f32, centre: i32) -> u32:
    return u32(-centre * code_sum if centre else nl.float_bits(scale * nl.to_float(code_sum)))


@jit.cuda_kernel(_THREADS)
def fill_records(x: nl.Floats, columns: i64, records: Records, token_blocks: i32) -> None:
    """x: [tokens, columns]. `token_blocks` blocks own a token, and a thread owns four inputs."""
    token = i64(u32(nl.block_index()) // u32(token_blocks))
    number = nl.grid_thread() - token * token_blocks * _THREADS
    group, in_group, values = number >> 3, number & GROUP_QUADS - 1, _one_quad()
    record, (_, parts, centre) = record_of(records, token, group), records.recipe
    nl.wait_for_inputs()
    left, peak = columns - number * QUAD if token < records.tokens else 0, i32(0)
    _read_pairs(x, token * columns + number * QUAD, left, QUAD // 2, 2, values)
    for i in nl.unroll(QUAD):
        peak = max(peak, i32(nl.float_bits(values[i]) & 0x7FFFFFFF))
    scale, inverse = scale_for(nl.warp_max_by_shuffles(peak, 1, GROUP_QUADS))
    low = nl.permute(
        nl.round_to_int(values[0] * inverse), nl.round_to_int(values[1] * inverse), 0x40
    )
    high = nl.permute(
        nl.round_to_int(values[2] * inverse), nl.round_to_int(values[3] * inverse), 0x40
    )
    codes = nl.permute(low, high, 0x5410)
    half_sum = nl.warp_integer_sum_by_shuffles(nl.dp4a(codes, 0x01010101, 0), 1, GROUP_QUADS // 2)
    code_sum = nl.warp_integer_sum_by_shuffles(half_sum, GROUP_QUADS // 2, GROUP_QUADS)
    if group >= records.groups:
        return
    if not parts:
        nl.store_4_words(record + in_group * QUAD, nl.load_4_words(values))
        return
    record[in_group] = codes
    if in_group == 0:
        first = _sum_word(half_sum if parts == 2 else code_sum, scale, centre)
        second = _sum_word(i32(code_sum - half_sum), scale, centre)
        nl.store_4_words(record + SCALE, (u32(nl.float_bits(scale)), first, second, u32(0)))


def make_records(context: Any, x: nl.Floats, columns: int, records: Records) -> None:
    set_size = records.recipe.set_size
    token_blocks = -(-records.groups * GROUP_QUADS // _THREADS)
    blocks = nl.ceil_div(records.tokens, set_size) * set_size * token_blocks
    context.launch(fill_records, blocks, x, columns, records, token_blocks)


@jit.cuda_kernel(_TOKEN_THREADS, 2)
def fill_half_records(
    x: nl.Floats, columns: i64, records: Records, gap: i32, divisors: Pointer[f32]
) -> None:
    """x: [tokens, columns]. divisors: [tokens], padded. A block reads its token twice."""
    token, set_size, values = i64(nl.block_index()), records.recipe.set_size, _some_pairs()
    present, peak = columns if token < records.tokens else 0, i32(0)
    first, stride = i64(2 * nl.thread_index()), _PAIRS * _PAIR_GAP
    nl.wait_for_inputs()
    for column in range(first, present, stride):
        _read_pairs(x, token * columns + column, present - column, _PAIRS, _PAIR_GAP, values)
        for i in nl.unroll(2 * _PAIRS):
            peak = max(peak, i32(nl.float_bits(values[i]) & 0x7F800000))
    # This brings the largest value between 2**14 and 2**15. NaN and infinity stay what they are.
    exponent = max(nl.block_max(peak, _TOKEN_THREADS // nl.WARP) - (14 << 23), 1 << 23)
    divisors[token], inverse = nl.bits_to_float(exponent), nl.bits_to_float((254 << 23) - exponent)
    in_set = token & set_size - 1
    quad, in_quad = nl.thread_index() >> 1 & GROUP_QUADS - 1, nl.thread_index() & 1
    record = records.words + ((token - in_set) * records.groups + in_set) * HALF_WORDS
    words = record + (2 * (quad if gap == 1 else 2 * (quad & 3) + (quad >> 2)) + in_quad)
    for column in range(first, records.groups * GROUP, stride):
        _read_pairs(x, token * columns + column, present - column, _PAIRS, _PAIR_GAP, values)
        for pair in nl.unroll(_PAIRS):
            group = column // GROUP + pair * (_TOKEN_THREADS // HALF_WORDS)
            if group < records.groups:
                halves = nl.floats_to_halves(
                    values[2 * pair] * inverse, values[2 * pair + 1] * inverse
                )
                words[group * set_size * HALF_WORDS] = halves


def make_half_records(
    context: Any, x: nl.Floats, columns: int, records: Records, gap: int, divisors: Any
) -> None:
    blocks = nl.ceil_div(records.tokens, records.recipe.set_size) * records.recipe.set_size
    context.launch(fill_half_records, blocks, x, columns, records, gap, divisors)
