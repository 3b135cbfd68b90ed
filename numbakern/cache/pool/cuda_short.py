"""Pooling many bags of about one row on the GPU.

A warp for each would leave too few rows in flight, since each waits for three loads in turn.
"""

from collections.abc import Callable
from typing import Any

from numbakern.cache import requests
from numbakern.cache.pool import Pooling, describe_bag
from numbakern.cache.pool.cuda_rows import QUAD, QUAD_SHIFT, make_decoder
from numbakern.cache.pool.cuda_splits import Splits, list_pieces
from numbakern.cache.requests import Request
from numbakern.cache.row_types import FP8, FP16, FP32, INT2, INT4, INT8, INT8_F32
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8, u32

_THREADS, _BLOCKS_PER_SM = 256, 4
#: The quads that a thread adds up at once.
_QUADS = 4
_some_sums, _some_words = nl.local_array(f32, _QUADS * QUAD), nl.local_array(u32, _QUADS * QUAD)


def _make_add_row(row_type: int) -> Callable[..., Any]:
    quad_words, has_header, read_header, scale_and_bias, load, value = make_decoder(row_type)
    has_bias = has_header or row_type == INT8_F32

    @nl.device_function
    def add_row(row: tuple[i64, f32, i32], quad: i32, step: i32, sums: Pointer[f32]) -> None:
        """`row` is an address, a weight and a dim. A quad past the row's last repeats that."""
        address, weight, dim = row
        words, header = _some_words(), read_header(address, dim)
        for number in nl.unroll(_QUADS):
            own = i32(min(quad + number * step, (dim - 1) >> QUAD_SHIFT))
            load(nl.cast(address, u8), own, words + number * quad_words)
        scale, bias = scale_and_bias(header, weight)
        for at in nl.unroll(_QUADS * QUAD):
            code = value(words + (at >> QUAD_SHIFT) * quad_words, at & QUAD - 1)
            sums[at] = nl.fma(code, scale, sums[at] + bias if has_bias else sums[at])

    return add_row


_add_fp32, _add_fp16, _add_fp8, _add_int8, _add_int4, _add_int2, _add_int8_f32 = map(
    _make_add_row, (FP32, FP16, FP8, INT8, INT4, INT2, INT8_F32)
)


@nl.device_function
def _bits(value: f32) -> u32:
    return u32(nl.float_bits(value))


@nl.device_function
def _write_quad(out: nl.Floats, at: i64, columns: i32, sums: Pointer[f32], factor: f32) -> None:
    """`columns` are left in the row."""
    a, b, c, d = sums[0] * factor, sums[1] * factor, sums[2] * factor, sums[3] * factor
    target = nl.cast(out.data, f32) + at
    if out.code == nl.FLOAT32_CODE and columns >= QUAD and nl.address_of(target) & 15 == 0:
        nl.store_4_words(target, (_bits(a), _bits(b), _bits(c), _bits(d)))
    else:
        for i in nl.span(0, min(columns, QUAD), 1):
            nl.write_float(out, at + i, a if i == 0 else b if i == 1 else c if i == 2 else d)


@jit.cuda_kernel(_THREADS, _BLOCKS_PER_SM)
def pool_short_bags(
    request: Request, pooling: Pooling, splits: Splits, bags: i64, group_shift: i32
) -> None:
    """Embedding bag: out[bag] = factor * sum of weight * row, over the bag's positions.

    pooling.out: [batch, columns], or [positions, columns] without pooling. A group of
    ``1 << group_shift`` threads owns a bag, and its members take the row's quads in turn.
    """
    nl.wait_for_inputs()
    bag, step, sums = nl.grid_thread() >> group_shift, i32(1 << group_shift), _some_sums()
    if bag >= bags:
        return
    feature, first, end, start, factor = describe_bag(request, pooling, bag)
    member, dim = i32(nl.thread_index() & step - 1), i32(feature[requests.DIM])
    if end - first > splits.longest:
        if member == 0:
            list_pieces(splits, bag, end - first)
        return
    row_type = i32(feature[requests.ROW_TYPE])
    for quad in nl.span(member, (dim + QUAD - 1) >> QUAD_SHIFT, _QUADS * step):
        for i in nl.unroll(_QUADS * QUAD):
            sums[i] = f32(0)
        for position in nl.span(first, end, 1):
            weight = pooling.weights[position] if nl.address_of(pooling.weights) else f32(1)
            row = request.addresses[position], weight, dim
            if not row[0]:
                continue
            if row_type == FP16:
                _add_fp16(row, quad, step, sums)
            elif row_type == INT8:
                _add_int8(row, quad, step, sums)
            elif row_type == INT4:
                _add_int4(row, quad, step, sums)
            elif row_type == INT2:
                _add_int2(row, quad, step, sums)
            elif row_type == FP32:
                _add_fp32(row, quad, step, sums)
            elif row_type == FP8:
                _add_fp8(row, quad, step, sums)
            else:
                _add_int8_f32(row, quad, step, sums)
        for number in nl.unroll(_QUADS):
            column = i32((quad + number * step) * QUAD)
            _write_quad(
                pooling.out, start + column, i32(dim - column), sums + number * QUAD, factor
            )


def launch_short(
    context: Any, request: Request, pooling: Pooling, splits: Splits, bags: int
) -> None:
    group_shift = (min(nl.ceil_div(splits.widest, _QUADS * QUAD), nl.WARP) - 1).bit_length()
    blocks = nl.ceil_div(bags, _THREADS >> group_shift)
    context.launch(pool_short_bags, blocks, request, pooling, splits, bags, group_shift)
