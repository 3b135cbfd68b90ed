"""Adding up each bag's rows on the CPU."""

from collections.abc import Callable
from typing import Any

from numbakern.cache.requests import BITS, DIM, ROW_BYTES, Pooling, Request, open_bag, row_at
from numbakern.cache.row_types import HEADER_BYTES
from numbakern.cache.sets import State
from numbakern.runtime.cpu.features import LANES
from numbakern.runtime.cpu.kernel import CpuKernel
from numbakern.runtime.cpu.simd import (
    FloatVec,
    Vec,
    load,
    prefetch_bytes,
    resize,
    store,
    unpack_bits,
)
from numbakern.runtime.language import (
    Pointer,
    address_of,
    cast,
    f32,
    fma,
    half_to_float,
    helper,
    i64,
    local_array,
    to_float,
    u8,
    u16,
    u32,
    word_to_float,
)
from numbakern.runtime.operands import write_float
from numbakern.runtime.place import Place

#: Columns that are summed in one go. Wider rows take several.
_SPAN = 1024
#: How many rows ahead to prefetch.
_AHEAD = 16
#: About how many rows a task adds up.
_TASK_ROWS = 1024
_sums = local_array(f32, _SPAN)


def _float_adder(stored: Any, widen: Callable[..., Any]) -> Callable[..., Any]:
    Stored = Vec(stored)

    @helper
    def add_row(sums: Pointer[f32], row: Pointer[u8], column: i64, width: i64, weight: f32) -> None:
        values, whole = cast(row, stored) + column, width & -LANES
        for at in range(0, whole, LANES):
            some = widen(resize(u32, load(Stored, values + at)))
            store(sums + at, fma(some, weight, load(FloatVec, sums + at)))
        for at in range(whole, width):
            sums[at] = fma(widen(values[at]), weight, sums[at])

    return add_row


def _code_adder(bits: int) -> Callable[..., Any]:
    load_codes, mask = unpack_bits(bits), 2**bits - 1

    @helper
    def add_row(sums: Pointer[f32], row: Pointer[u8], column: i64, width: i64, weight: f32) -> None:
        scale, bias = (
            half_to_float(cast(row, u16)[0]) * weight,
            half_to_float(cast(row, u16)[1]) * weight,
        )
        codes, whole = row + (HEADER_BYTES + (column * bits >> 3)), width & -LANES
        for at in range(0, whole, LANES):
            some = to_float(load_codes(codes + (at * bits >> 3)))
            store(sums + at, fma(some, scale, bias) + load(FloatVec, sums + at))
        for at in range(whole, width):
            sums[at] += fma(to_float(codes[at * bits >> 3] >> (at * bits & 7) & mask), scale, bias)

    return add_row


_add_fp32, _add_fp16 = _float_adder(u32, word_to_float), _float_adder(u16, half_to_float)
_add_int8, _add_int4, _add_int2 = _code_adder(8), _code_adder(4), _code_adder(2)


@helper
def _add_row(
    bits: i64, sums: Pointer[f32], row: Pointer[u8], column: i64, width: i64, weight: f32
) -> None:
    if bits == 8:
        _add_int8(sums, row, column, width, weight)
    elif bits == 4:
        _add_int4(sums, row, column, width, weight)
    elif bits == 2:
        _add_int2(sums, row, column, width, weight)
    elif bits == 16:
        _add_fp16(sums, row, column, width, weight)
    else:
        _add_fp32(sums, row, column, width, weight)


@CpuKernel
def pool_bags(
    task: i64, state: State, request: Request, pooling: Pooling, bags: i64, task_bags: i64
) -> None:
    """A task owns `task_bags` bags, and their parts of the result."""
    sums = _sums()
    for bag in range(task * task_bags, min((task + 1) * task_bags, bags)):
        feature, first, end, start, factor = open_bag(request, pooling, bag)
        bits, size = feature[BITS], feature[ROW_BYTES]
        for column in range(0, feature[DIM], _SPAN):
            width = min(feature[DIM] - column, _SPAN)
            for at in range(width):
                sums[at] = f32(0)
            for position in range(first, end):
                # A row of the next feature gets a wrong address here, which a prefetch forgives.
                prefetch_bytes(
                    row_at(state, request, feature, min(position + _AHEAD, request.positions - 1)),
                    size,
                )
                row = row_at(state, request, feature, position)
                if address_of(row):
                    weight = pooling.weights[position] if address_of(pooling.weights) else f32(1)
                    _add_row(bits, sums, row, column, width, weight)
            for at in range(width):
                write_float(pooling.out, start + column + at, sums[at] * factor)


def pool(
    place: Place, state: State, request: Request, pooling: Pooling, bags: int, widest: int
) -> None:
    task_bags = max(_TASK_ROWS * bags // (request.positions + bags), 1)
    nanoseconds = (request.positions + bags) * (10 + widest / 8)
    pool_bags.launch(-(-bags // task_bags), nanoseconds, state, request, pooling, bags, task_bags)
