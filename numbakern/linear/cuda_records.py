"""Activations to records on the GPU."""

from typing import Any

from numbakern.linear.format import GROUP_QUADS, QUAD
from numbakern.linear.records import SCALE, Records, record_of, scale_for
from numbakern.runtime.cuda.collectives import warp_count, warp_max_by_shuffles
from numbakern.runtime.cuda.kernel import cuda_kernel
from numbakern.runtime.cuda.ptx import (
    block_number,
    dp4a,
    grid_thread,
    load_4_words,
    permute,
    round_to_int,
    store_4_words,
    wait_for_inputs,
)
from numbakern.runtime.language import f32, float_bits, helper, i32, i64, local_array, to_float, u32
from numbakern.runtime.operands import Floats, read_float
from numbakern.runtime.unrolling import unroll

_THREADS = 128
_one_quad = local_array(f32, QUAD)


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
    peak = i32(0)
    for i in unroll(QUAD):
        is_present = (number * QUAD + i < columns) & (token < records.tokens)
        values[i] = read_float(x, token * columns + number * QUAD + i) if is_present else f32(0)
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
