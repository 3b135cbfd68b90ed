"""Adding up each bag's rows on the CPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.cache.requests import BITS, DIM, ROW_BYTES, Pooling, Request, open_bag
from numbakern.cache.row_types import HEADER_BYTES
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
    Lanes,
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
from numbakern.runtime.unrolling import unroll

#: Columns that are summed in one go. Wider rows take several.
_SPAN = 1024
#: How many rows ahead to prefetch.
_AHEAD = 16
#: About how many rows a task adds up.
_TASK_ROWS = 1024
#: Rows are added this many at a time, to sums that stay in registers meanwhile.
_BUNCH = 8
#: The vectors of sums in registers.
_REGISTERS = 8
_sums, _held_sums = local_array(f32, _SPAN), local_array(FloatVec, _REGISTERS)
_addresses, _weights = local_array(i64, _BUNCH), local_array(f32, _BUNCH)


class _Bunch(NamedTuple):
    addresses: Pointer[i64]
    weights: Pointer[f32]
    size: i64


def _float_terms(stored: Any, widen: Callable[..., Any]) -> tuple[Any, Any]:
    """Make ``vector(row, column, weight)`` and ``scalar(...)``, which give weighted values."""
    Stored = Vec(stored)

    @helper
    def vector(row: Pointer[u8], column: i64, weight: f32) -> Any:
        return widen(resize(u32, load(Stored, cast(row, stored) + column))) * weight

    @helper
    def scalar(row: Pointer[u8], column: i64, weight: f32) -> f32:
        return widen(cast(row, stored)[column]) * weight

    return vector, scalar


def _code_terms(bits: int) -> tuple[Any, Any]:
    """`_float_terms`, for rows of codes."""
    load_codes, mask = unpack_bits(bits), 2**bits - 1

    @helper
    def decode(row: Pointer[u8], codes: Lanes, weight: f32) -> Lanes:
        scale, bias = half_to_float(cast(row, u16)[0]), half_to_float(cast(row, u16)[1])
        return fma(to_float(codes), scale * weight, bias * weight)

    @helper
    def vector(row: Pointer[u8], column: i64, weight: f32) -> Any:
        return decode(row, load_codes(row + (HEADER_BYTES + (column * bits >> 3))), weight)

    @helper
    def scalar(row: Pointer[u8], column: i64, weight: f32) -> f32:
        byte = row[HEADER_BYTES + (column * bits >> 3)]
        return decode(row, byte >> (column * bits & 7) & mask, weight)

    return vector, scalar


def _bunch_adder(vector: Callable[..., Any], scalar: Callable[..., Any]) -> Callable[..., Any]:
    """Make ``add_bunch(bunch, sums, start, width)``, for `width` columns from `start`."""

    @helper
    def add_vectors(bunch: _Bunch, sums: Pointer[f32], column: i64, vectors: i64) -> None:
        # `column` is whole vectors already. Masking it shows that to the compiler.
        held = _held_sums()
        for i in unroll(_REGISTERS):
            if i < vectors:
                held[i] = load(FloatVec, sums + i * LANES)
        for number in range(bunch.size):
            row, weight = cast(bunch.addresses[number], u8), bunch.weights[number]
            for i in unroll(_REGISTERS):
                if i < vectors:
                    held[i] += vector(row, (column & -LANES) + i * LANES, weight)
        for i in unroll(_REGISTERS):
            if i < vectors:
                store(sums + i * LANES, held[i])

    @helper
    def add_bunch(bunch: _Bunch, sums: Pointer[f32], start: i64, width: i64) -> None:
        wide, whole = width & -(_REGISTERS * LANES), width & -LANES
        for at in range(0, wide, _REGISTERS * LANES):
            add_vectors(bunch, sums + at, start + at, _REGISTERS)
        for at in range(wide, whole, LANES):
            add_vectors(bunch, sums + at, start + at, 1)
        for at in range(whole, width):
            for number in range(bunch.size):
                sums[at] += scalar(
                    cast(bunch.addresses[number], u8), start + at, bunch.weights[number]
                )

    return add_bunch


_add_fp32 = _bunch_adder(*_float_terms(u32, word_to_float))
_add_fp16 = _bunch_adder(*_float_terms(u16, half_to_float))
_add_int8, _add_int4, _add_int2 = (_bunch_adder(*_code_terms(bits)) for bits in (8, 4, 2))


@helper
def _gather(
    request: Request,
    pooling: Pooling,
    feature: Pointer[i64],
    first: i64,
    end: i64,
    empty: _Bunch,
) -> _Bunch:
    """Fill `empty` with these positions' rows, and prefetch later ones."""
    addresses, weights, size = empty
    for position in range(first, end):
        later = request.addresses[min(position + _AHEAD, request.positions - 1)]
        prefetch_bytes(cast(later, u8), feature[ROW_BYTES])
        addresses[size] = request.addresses[position]
        weights[size] = pooling.weights[position] if address_of(pooling.weights) else f32(1)
        size += addresses[size] != 0
    return _Bunch(addresses, weights, size)


@CpuKernel
def pool_bags(task: i64, request: Request, pooling: Pooling, bags: i64, task_bags: i64) -> None:
    """A task owns `task_bags` bags, and their parts of the result."""
    sums, empty = _sums(), _Bunch(_addresses(), _weights(), 0)
    for bag in range(task * task_bags, min((task + 1) * task_bags, bags)):
        feature, first, end, start, factor = open_bag(request, pooling, bag)
        for column in range(0, feature[DIM], _SPAN):
            width = min(feature[DIM] - column, _SPAN)
            for at in range(width):
                sums[at] = f32(0)
            for position in range(first, end, _BUNCH):
                bunch = _gather(
                    request, pooling, feature, position, min(position + _BUNCH, end), empty
                )
                if feature[BITS] == 8:
                    _add_int8(bunch, sums, column, width)
                elif feature[BITS] == 4:
                    _add_int4(bunch, sums, column, width)
                elif feature[BITS] == 2:
                    _add_int2(bunch, sums, column, width)
                elif feature[BITS] == 16:
                    _add_fp16(bunch, sums, column, width)
                else:
                    _add_fp32(bunch, sums, column, width)
            for at in range(width):
                write_float(pooling.out, start + column + at, sums[at] * factor)


def pool(place: Place, request: Request, pooling: Pooling, bags: int, widest: int) -> None:
    task_bags = max(_TASK_ROWS * bags // (request.positions + bags), 1)
    nanoseconds = (request.positions + bags) * (10 + widest / 8)
    pool_bags.launch(-(-bags // task_bags), nanoseconds, request, pooling, bags, task_bags)
