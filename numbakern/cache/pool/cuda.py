"""Adding up each bag's rows on the GPU."""

from collections.abc import Callable
from typing import Any

from numbakern.cache import requests
from numbakern.cache.pool import Pooling, describe_bag
from numbakern.cache.requests import Request
from numbakern.cache.row_types import HEADER_BYTES
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8, u32

_WARPS, _BLOCKS_PER_SM = 4, 8
_THREADS = _WARPS * nl.WARP
#: With a mean length over this, the longest bags would keep single warps busy after all the rest.
_LONG_BAG = 48
#: The columns that a lane adds up are a quad.
_QUAD, _QUAD_SHIFT = 4, 2
_WARP_SHIFT = nl.WARP.bit_length() - 1
#: Plus a byte's number, the selector with which `permute` widens that byte to a word.
_WIDEN_BYTE = 0x4440
#: A lane loads this many words before it uses any.
_WORDS_IN_FLIGHT = 16
_read_header = nl.global_loads[8 * HEADER_BYTES]
_one_quad, _partials = nl.local_array(f32, _QUAD), nl.shared_array(f32, _QUAD * _THREADS)


def _make_decoder(bits: int) -> tuple[int, Callable[..., Any], Callable[..., Any]]:
    """The words that a quad takes, ``load(row, quad, words)`` and ``value(words, column)``."""
    read_codes = nl.global_loads[_QUAD * min(bits, 8)]

    @nl.device_function
    def load_fp32(row: Pointer[u8], quad: i32, words: Pointer[u32]) -> None:
        words[0], words[1], words[2], words[3] = nl.load_4_words(row + 16 * quad)

    @nl.device_function
    def load_fp16(row: Pointer[u8], quad: i32, words: Pointer[u32]) -> None:
        words[0], words[1] = nl.load_2_words(row + 8 * quad)

    @nl.device_function
    def load_codes(row: Pointer[u8], quad: i32, words: Pointer[u32]) -> None:
        words[0] = read_codes(nl.address_of(row) + (HEADER_BYTES + _QUAD * bits // 8 * quad))

    @nl.device_function
    def fp32_value(words: Pointer[u32], column: i64) -> f32:
        return nl.word_to_float(words[column])

    @nl.device_function
    def fp16_value(words: Pointer[u32], column: i64) -> f32:
        return nl.halves_to_floats(words[column >> 1])[column & 1]

    @nl.device_function
    def code_value(words: Pointer[u32], column: i64) -> f32:
        if bits == 8:
            return nl.to_float(nl.permute(words[0], 0, _WIDEN_BYTE + column))
        return nl.to_float(words[0] >> bits * column & (1 << bits) - 1)

    return {32: (4, load_fp32, fp32_value), 16: (2, load_fp16, fp16_value)}.get(
        bits, (1, load_codes, code_value)
    )


def _make_add_rows(bits: int) -> Callable[..., Any]:
    quad_words, load, value = _make_decoder(bits)
    at_once = _WORDS_IN_FLIGHT // quad_words
    some_words = nl.local_array(u32, _WORDS_IN_FLIGHT)

    @nl.device_function
    def add_rows(
        address: i64, weight: f32, present: u32, group_size: i32, quad: i32, sums: Pointer[f32]
    ) -> f32:
        """Lane i brings a row's address and weight, which count if `present` has bit i.

        A group adds its own lanes' rows. Each lane gets back what its row's bias adds to a column.
        """
        words, header = some_words(), _read_header(address) if bits <= 8 else u32(0)
        first = i32(nl.lane_index() & -group_size)
        left = u32(present >> first & (1 << group_size) - 1)
        while nl.ballot(left):
            for row in nl.unroll(at_once):
                load(nl.cast(nl.shuffle(address, first + row), u8), quad, words + row * quad_words)
            nl.sync_warp()  # without it, fewer of the loads are issued before the first is used
            scale = nl.half_to_float(header) * weight if bits <= 8 else weight
            for row in nl.unroll(at_once):
                factor = nl.shuffle(scale, first + row)
                for i in nl.unroll(_QUAD):
                    total = nl.fma(value(words + row * quad_words, i), factor, sums[i])
                    sums[i] = total if u32(left & 1 << row) else sums[i]
            first, left = i32(first + at_once), u32(left >> at_once)
        has_bias = bits <= 8 and present >> nl.lane_index() & 1 != 0
        return nl.half_to_float(header >> 16) * weight if has_bias else f32(0)

    return add_rows


_add_fp32, _add_fp16, _add_int8, _add_int4, _add_int2 = map(_make_add_rows, (32, 16, 8, 4, 2))


@nl.device_function
def _add_positions(
    request: Request,
    pooling: Pooling,
    bits: i32,
    positions: tuple[i64, i64, i32],
    group_size: i32,
    quad: i32,
    sums: Pointer[f32],
) -> None:
    """Sum 32 rows at a time, from a start to an end by a stride. All groups get the same sums."""
    (position, end, stride), lane, bias = positions, nl.lane_index(), f32(0)
    for i in nl.unroll(_QUAD):
        sums[i] = f32(0)
    while position < end:
        address, weight = 0, f32(1)
        if position + lane < end:
            address = request.addresses[position + lane]
            if nl.address_of(pooling.weights):
                weight = pooling.weights[position + lane]
        position, present = position + stride, nl.ballot(address != 0)
        if not present:
            continue
        spare = nl.shuffle(address, nl.trailing_zeros(present))  # so that no load needs a branch
        address = address or spare
        if bits == 8:
            bias += _add_int8(address, weight, present, group_size, quad, sums)
        elif bits == 4:
            bias += _add_int4(address, weight, present, group_size, quad, sums)
        elif bits == 2:
            bias += _add_int2(address, weight, present, group_size, quad, sums)
        elif bits == 16:
            _add_fp16(address, weight, present, group_size, quad, sums)
        else:
            _add_fp32(address, weight, present, group_size, quad, sums)
    bias = nl.warp_sum(bias, 1, nl.WARP)
    if group_size < nl.WARP:
        for i in nl.unroll(_QUAD):
            sums[i] = nl.warp_sum(sums[i], group_size, nl.WARP)
    for i in nl.unroll(_QUAD):
        sums[i] += bias


@nl.device_function
def _add_across_warps(sums: Pointer[f32]) -> None:
    """The block's first warp gets the total."""
    own = _partials() + nl.thread_index()
    for i in nl.unroll(_QUAD):
        own[i * _THREADS] = sums[i]
    nl.sync_block()
    if nl.warp_index() == 0:
        for i in nl.unroll(_QUAD):
            for warp in nl.unroll(_WARPS - 1):
                sums[i] += own[i * _THREADS + (warp + 1) * nl.WARP]
    nl.sync_block()


@jit.cuda_kernel(_THREADS, _BLOCKS_PER_SM)
def pool_bags(request: Request, pooling: Pooling, bags: i64, are_long: i32) -> None:
    """Embedding bag: out[bag] = factor * sum of weight * row, over the bag's positions.

    pooling.out: [batch, columns], or [positions, columns] without pooling. A warp owns a bag, or a
    block does if they `are_long`. A lane owns four columns.

    A group of lanes spans a row. Narrow rows make several groups, whose sums are added at the end.
    """
    nl.wait_for_inputs()
    bag, sums = i64(nl.block_index()) if are_long else nl.grid_thread() >> _WARP_SHIFT, _one_quad()
    if bag >= bags:
        return
    feature, first, end, start, factor = describe_bag(request, pooling, bag)
    member, stride = (
        (nl.thread_index(), i32(_THREADS)) if are_long else (nl.lane_index(), i32(nl.WARP))
    )
    bits, dim, group_size = i32(feature[requests.BITS]), i32(feature[requests.DIM]), i32(1)
    last_quad = i32((dim - 1) >> _QUAD_SHIFT)
    while group_size < nl.WARP and group_size <= last_quad:
        group_size = i32(2 * group_size)
    for first_quad in nl.span(0, last_quad + 1, nl.WARP):
        quad = i32(first_quad + (member & group_size - 1))
        positions = first + (member & -nl.WARP), end, stride
        _add_positions(request, pooling, bits, positions, group_size, min(quad, last_quad), sums)
        if are_long:
            _add_across_warps(sums)
        for i in nl.unroll(_QUAD):
            if member < group_size and quad * _QUAD + i < dim:
                nl.write_float(pooling.out, start + quad * _QUAD + i, sums[i] * factor)


def launch_pool(context: Any, request: Request, pooling: Pooling, bags: int, widest: int) -> None:
    are_long = request.positions > _LONG_BAG * bags
    blocks = bags if are_long else nl.ceil_div(bags, _WARPS)
    context.launch(pool_bags, blocks, request, pooling, bags, are_long)
