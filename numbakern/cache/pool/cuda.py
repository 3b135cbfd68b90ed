"""Adding up each bag's rows on the GPU."""

from collections.abc import Callable
from typing import Any

from numbakern.cache import requests
from numbakern.cache.pool import Pooling, describe_bag
from numbakern.cache.pool.cuda_rows import QUAD, QUAD_SHIFT, make_decoder
from numbakern.cache.requests import Request
from numbakern.cache.row_types import FP8, FP16, FP32, INT2, INT4, INT8, INT8_F32
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8, u32

_WARPS, _BLOCKS_PER_SM = 4, 8
_THREADS = _WARPS * nl.WARP
#: With a mean length over this, the longest bags would keep single warps busy after all the rest.
_LONG_BAG = 48
_WARP_SHIFT = nl.WARP.bit_length() - 1
#: A lane loads this many words before it uses any.
_WORDS_IN_FLIGHT = 16
_one_quad, _partials = nl.local_array(f32, QUAD), nl.shared_array(f32, QUAD * _THREADS)


def _make_add_rows(row_type: int) -> Callable[..., Any]:
    quad_words, has_header, read_header, scale_and_bias, load, value = make_decoder(row_type)
    at_once = _WORDS_IN_FLIGHT // quad_words
    some_words = nl.local_array(u32, _WORDS_IN_FLIGHT)

    @nl.device_function
    def add_rows(
        rows: tuple[i64, f32, u32], dim: i32, group_size: i32, quad: i32, sums: Pointer[f32]
    ) -> f32:
        """Lane i brings a row's address and weight, which count if `present` has bit i.

        A group adds its own lanes' rows. Each lane gets back what its row's bias adds to a column.
        """
        address, weight, present = rows
        words, header = some_words(), read_header(address, dim)
        first = i32(nl.lane_index() & -group_size)
        left = u32(present >> first & (1 << group_size) - 1)
        while nl.ballot(left):
            for row in nl.unroll(at_once):
                load(nl.cast(nl.shuffle(address, first + row), u8), quad, words + row * quad_words)
            nl.sync_warp()  # without it, fewer of the loads are issued before the first is used
            scale, bias = scale_and_bias(header, weight)
            for row in nl.unroll(at_once):
                factor = nl.shuffle(scale, first + row)
                # Added first, as in torch, it leaves a lone row's values only one rounding.
                offset = nl.shuffle(bias, first + row) if row_type == INT8_F32 else f32(0)
                for i in nl.unroll(QUAD):
                    before = sums[i] + offset if row_type == INT8_F32 else sums[i]
                    total = nl.fma(value(words + row * quad_words, i), factor, before)
                    sums[i] = total if u32(left & 1 << row) else sums[i]
            first, left = i32(first + at_once), u32(left >> at_once)
        has_bias = has_header and present >> nl.lane_index() & 1 != 0
        return scale_and_bias(header, weight)[1] if has_bias else f32(0)

    return add_rows


_add_fp32, _add_fp16, _add_fp8, _add_int8, _add_int4, _add_int2, _add_int8_f32 = map(
    _make_add_rows, (FP32, FP16, FP8, INT8, INT4, INT2, INT8_F32)
)


@nl.device_function
def _add_positions(
    request: Request,
    pooling: Pooling,
    row_type: i32,
    dim: i32,
    positions: tuple[i64, i64, i32],
    group_size: i32,
    quad: i32,
    sums: Pointer[f32],
) -> None:
    """Sum 32 rows at a time, from a start to an end by a stride. All groups get the same sums."""
    (position, end, stride), lane, bias = positions, nl.lane_index(), f32(0)
    for i in nl.unroll(QUAD):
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
        rows = address or spare, weight, present
        if row_type == INT8:
            bias += _add_int8(rows, dim, group_size, quad, sums)
        elif row_type == INT4:
            bias += _add_int4(rows, dim, group_size, quad, sums)
        elif row_type == INT2:
            bias += _add_int2(rows, dim, group_size, quad, sums)
        elif row_type == FP16:
            _add_fp16(rows, dim, group_size, quad, sums)
        elif row_type == FP32:
            _add_fp32(rows, dim, group_size, quad, sums)
        elif row_type == FP8:
            _add_fp8(rows, dim, group_size, quad, sums)
        else:
            _add_int8_f32(rows, dim, group_size, quad, sums)
    bias = nl.warp_sum(bias, 1, nl.WARP)
    if group_size < nl.WARP:
        for i in nl.unroll(QUAD):
            sums[i] = nl.warp_sum(sums[i], group_size, nl.WARP)
    for i in nl.unroll(QUAD):
        sums[i] += bias


@nl.device_function
def _add_across_warps(sums: Pointer[f32]) -> None:
    """The block's first warp gets the total."""
    own = _partials() + nl.thread_index()
    for i in nl.unroll(QUAD):
        own[i * _THREADS] = sums[i]
    nl.sync_block()
    if nl.warp_index() == 0:
        for i in nl.unroll(QUAD):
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
    row_type, dim, group_size = i32(feature[requests.ROW_TYPE]), i32(feature[requests.DIM]), i32(1)
    last_quad = i32((dim - 1) >> QUAD_SHIFT)
    while group_size < nl.WARP and group_size <= last_quad:
        group_size = i32(2 * group_size)
    for first_quad in nl.span(0, last_quad + 1, nl.WARP):
        quad = i32(first_quad + (member & group_size - 1))
        positions = first + (member & -nl.WARP), end, stride
        _add_positions(
            request, pooling, row_type, dim, positions, group_size, min(quad, last_quad), sums
        )
        if are_long:
            _add_across_warps(sums)
        for i in nl.unroll(QUAD):
            if member < group_size and quad * QUAD + i < dim:
                nl.write_float(pooling.out, start + quad * QUAD + i, sums[i] * factor)


def launch_pool(context: Any, request: Request, pooling: Pooling, bags: int, widest: int) -> None:
    are_long = request.positions > _LONG_BAG * bags
    blocks = bags if are_long else nl.ceil_div(bags, _WARPS)
    context.launch(pool_bags, blocks, request, pooling, bags, are_long)
