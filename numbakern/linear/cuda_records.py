"""Activations to records on the GPU."""

from typing import Any

from numbakern.linear.format import GROUP, GROUP_QUADS, QUAD
from numbakern.linear.records import HALF_WORDS, SCALE, Records, record_of, scale_for
from numbakern.runtime.cuda.collectives import block_max, warp_count, warp_max_by_shuffles
from numbakern.runtime.cuda.kernel import cuda_kernel
from numbakern.runtime.cuda.ptx import (
    WARP,
    block_number,
    dp4a,
    floats_to_halves,
    grid_thread,
    load_4_words,
    permute,
    round_to_int,
    store_4_words,
    thread_number,
    wait_for_inputs,
)
from numbakern.runtime.dtypes import KERNEL_FLOATS
from numbakern.runtime.language import (
    Pointer,
    bits_to_float,
    f32,
    float_bits,
    helper,
    i32,
    i64,
    local_array,
    to_float,
    u32,
)
from numbakern.runtime.operands import FLOAT32_CODE, Floats, read_float
from numbakern.runtime.unrolling import unroll

_THREADS = 128
_one_quad = local_array(f32, QUAD)
_FLOAT_KINDS = len(KERNEL_FLOATS)
_TOKEN_THREADS, _PAIRS = 512, 8
_PAIR_GAP = 2 * _TOKEN_THREADS
_some_pairs = local_array(f32, 2 * _PAIRS)


@helper
def _read_pairs(
    x: Floats, start: i64, left: i64, count: i64, gap: i64, values: Pointer[f32]
) -> None:
    """Pairs that start `gap` apart. Zeros follow the `left` values that exist from `start` on."""
    last = i32(min(max(left, 0), count * gap) - 1)
    for code in unroll(_FLOAT_KINDS):  # with no branch between them, loads are in flight together
        if x.code == code and last >= 0:
            known = Floats(x.data + start * (4 if code == FLOAT32_CODE else 2), i32(code))
            for i in unroll(2 * count):
                values[i] = read_float(known, min(u32(i // 2 * gap + i % 2), u32(last)))
    for i in unroll(2 * count):
        values[i] = values[i] if i32(i // 2 * gap + i % 2) <= last else f32(0)


@helper
def _sum_word(code_sum: i32, scale: f32, centre: i32) -> u32:
    return u32(-centre * code_sum if centre else float_bits(scale * to_float(code_sum)))


@cuda_kernel(_THREADS)
def fill_records(x: Floats, columns: i64, records: Records, token_blocks: i32) -> None:
    """x: [tokens, columns]. `token_blocks` blocks own a token, and a thread owns four inputs."""
    token = i64(u32(block_number()) // u32(token_blocks))
    number = grid_thread() - token * token_blocks * _THREADS
    group, in_group, values = number >> 3, number & GROUP_QUADS - 1, _one_quad()
    record, (_, parts, centre) = record_of(records, token, group), records.recipe
    wait_for_inputs()
    left, peak = columns - number * QUAD if token < records.tokens else 0, i32(0)
    _read_pairs(x, token * columns + number * QUAD, left, QUAD // 2, 2, values)
    for i in unroll(QUAD):
        peak = max(peak, i32(float_bits(values[i]) & 0x7FFFFFFF))
    scale, inverse = scale_for(warp_max_by_shuffles(peak, 1, GROUP_QUADS))
    low = permute(round_to_int(values[0] * inverse), round_to_int(values[1] * inverse), 0x40)
    high = permute(round_to_int(values[2] * inverse), round_to_int(values[3] * inverse), 0x40)
    codes = permute(low, high, 0x5410)
    half_sum = warp_count(dp4a(codes, 0x01010101, 0), 1, GROUP_QUADS // 2)
    code_sum = warp_count(half_sum, GROUP_QUADS // 2, GROUP_QUADS)
    if group >= records.groups:
        return
    if not parts:
        store_4_words(record + in_group * QUAD, load_4_words(values))
        return
    record[in_group] = codes
    if in_group == 0:
        first = _sum_word(half_sum if parts == 2 else code_sum, scale, centre)
        second = _sum_word(i32(code_sum - half_sum), scale, centre)
        store_4_words(record + SCALE, (u32(float_bits(scale)), first, second, u32(0)))


def make_records(place: Any, x: Floats, columns: int, records: Records) -> None:
    set_size = records.recipe.set_size
    token_blocks = -(-records.groups * GROUP_QUADS // _THREADS)
    blocks = -(-records.tokens // set_size) * set_size * token_blocks
    fill_records.launch(place, blocks, x, columns, records, token_blocks)


@cuda_kernel(_TOKEN_THREADS, 2)
def fill_half_records(
    x: Floats, columns: i64, records: Records, gap: i32, divisors: Pointer[f32]
) -> None:
    """x: [tokens, columns]. divisors: [tokens], padded. A block reads its token twice."""
    token, set_size, values = i64(block_number()), records.recipe.set_size, _some_pairs()
    present, peak = columns if token < records.tokens else 0, i32(0)
    first, stride = i64(2 * thread_number()), _PAIRS * _PAIR_GAP
    wait_for_inputs()
    for column in range(first, present, stride):
        _read_pairs(x, token * columns + column, present - column, _PAIRS, _PAIR_GAP, values)
        for i in unroll(2 * _PAIRS):
            peak = max(peak, i32(float_bits(values[i]) & 0x7F800000))
    # This brings the largest value between 2**14 and 2**15. NaN and infinity stay what they are.
    exponent = max(block_max(peak, _TOKEN_THREADS // WARP) - (14 << 23), 1 << 23)
    divisors[token], inverse = bits_to_float(exponent), bits_to_float((254 << 23) - exponent)
    in_set = token & set_size - 1
    quad, in_quad = thread_number() >> 1 & GROUP_QUADS - 1, thread_number() & 1
    record = records.words + ((token - in_set) * records.groups + in_set) * HALF_WORDS
    words = record + (2 * (quad if gap == 1 else 2 * (quad & 3) + (quad >> 2)) + in_quad)
    for column in range(first, records.groups * GROUP, stride):
        _read_pairs(x, token * columns + column, present - column, _PAIRS, _PAIR_GAP, values)
        for pair in unroll(_PAIRS):
            group = column // GROUP + pair * (_TOKEN_THREADS // HALF_WORDS)
            if group < records.groups:
                halves = floats_to_halves(
                    values[2 * pair] * inverse, values[2 * pair + 1] * inverse
                )
                words[group * set_size * HALF_WORDS] = halves


def make_half_records(
    place: Any, x: Floats, columns: int, records: Records, gap: int, divisors: Any
) -> None:
    blocks = -(-records.tokens // records.recipe.set_size) * records.recipe.set_size
    fill_half_records.launch(place, blocks, x, columns, records, gap, divisors)
