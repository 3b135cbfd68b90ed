"""Adding up each bag's rows on the CPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.cache.requests import BITS, DIM, ROW_BYTES, Pooling, Request, open_bag
from numbakern.cache.row_types import HEADER_BYTES
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, f32, i64, u8, u16, u32

#: Columns that are summed in one go. Wider rows take several.
_SPAN = 1024
#: How many rows ahead to prefetch into L1, a line at a time between the additions.
_AHEAD = 8
#: How far ahead to ask L2 for a bunch's rows all at once. Each is on another page, and only
#: prefetches that stand close together have their addresses translated in parallel.
_PAGES_AHEAD = 64
#: Of a longer row, only this much is asked for then.
_EARLY_BYTES = 1024
#: With short bags, writing the result is the larger part.
_BAGS_AHEAD = 4
#: About how many rows a task adds up.
_TASK_ROWS = 2048
#: Rows are added this many at a time, to sums that stay in registers meanwhile.
_BUNCH = 32
#: The vectors of sums in registers.
_REGISTERS = 8
_sums, _held_sums = nl.local_array(f32, _SPAN), nl.local_array(nl.FloatVec, _REGISTERS)


class _Bunch(NamedTuple):
    addresses: Pointer[i64]
    later_addresses: Pointer[i64]
    weights: Pointer[f32]  # or null
    size: i64


def _float_codec(stored: Any, widen: Callable[..., Any]) -> tuple[Any, Any, Any]:
    """Make ``header(row)``, which gives a scale and a bias, and ``vector(row, column)`` and
    ``scalar(row, column)``, which give the values that those apply to.
    """
    Stored = nl.Vec(stored)
    return (
        nl.device_function(lambda row: (f32(1), f32(0))),
        nl.device_function(
            lambda row, column: widen(
                nl.resize(u32, nl.load(Stored, nl.cast(row, stored) + column))
            )
        ),
        nl.device_function(lambda row, column: widen(nl.cast(row, stored)[column])),
    )


def _code_codec(bits: int) -> tuple[Any, Any, Any]:
    """`_float_codec`, for rows of codes."""
    load_codes, mask = nl.unpack_bits(bits), 2**bits - 1

    @nl.device_function
    def vector(row: Pointer[u8], column: i64) -> Any:
        return nl.to_float(load_codes(row + (HEADER_BYTES + (column * bits >> 3))))

    @nl.device_function
    def scalar(row: Pointer[u8], column: i64) -> f32:
        return nl.to_float(row[HEADER_BYTES + (column * bits >> 3)] >> (column * bits & 7) & mask)

    return nl.device_function(lambda row: nl.halves_to_floats(nl.cast(row, u32)[0])), vector, scalar


def _bunch_adder(bits: int, header: Any, vector: Any, scalar: Any) -> Callable[..., Any]:
    """Make ``add_bunch(bunch, sums, start, width)``, for `width` columns from `start`."""
    header_bytes = HEADER_BYTES if bits <= 8 else 0

    @nl.device_function
    def factors(bunch: _Bunch, number: i64) -> tuple[f32, f32]:
        scale, bias = header(nl.cast(bunch.addresses[number], u8))
        if not nl.address_of(bunch.weights):
            return scale, bias
        weight = bunch.weights[number]
        return scale * weight, bias * weight if header_bytes else bias

    @nl.device_function
    def add_vectors(bunch: _Bunch, sums: Pointer[f32], column: i64, vectors: i64) -> None:
        # `column` is whole vectors already. Masking it shows that to the compiler.
        held, biases, column = _held_sums(), f32(0), column & -nl.LANES
        last_byte = header_bytes + ((column + vectors * nl.LANES) * bits >> 3) - 1
        for i in nl.unroll(_REGISTERS):
            if i < vectors:
                held[i] = nl.load(nl.FloatVec, sums + i * nl.LANES)
        for number in nl.span(0, bunch.size, 1):
            later = nl.cast(bunch.later_addresses[number] + last_byte, u8)
            for line in nl.unroll(_REGISTERS * nl.LANES * bits // 8 // nl.CACHE_LINE + 1):
                if line * nl.CACHE_LINE < vectors * nl.LANES * bits // 8:
                    nl.prefetch(later + -line * nl.CACHE_LINE)
            if bunch.addresses[number]:
                scale, bias = factors(bunch, number)
                row, biases = nl.cast(bunch.addresses[number], u8), biases + bias
                for i in nl.unroll(_REGISTERS):
                    if i < vectors:
                        held[i] = nl.fma(vector(row, column + i * nl.LANES), scale, held[i])
        for i in nl.unroll(_REGISTERS):
            if i < vectors:
                nl.store(sums + i * nl.LANES, held[i] + biases)

    @nl.device_function
    def add_bunch(bunch: _Bunch, sums: Pointer[f32], start: i64, width: i64) -> None:
        wide, whole = width & -(_REGISTERS * nl.LANES), width & -nl.LANES
        for at in nl.span(0, wide, _REGISTERS * nl.LANES):
            add_vectors(bunch, sums + at, start + at, _REGISTERS)
        for at in nl.span(wide, whole, nl.LANES):
            add_vectors(bunch, sums + at, start + at, 1)
        for number in nl.span(0, bunch.size if whole < width else 0, 1):
            nl.prefetch(nl.cast(bunch.later_addresses[number], u8) + ((start + whole) * bits >> 3))
            if bunch.addresses[number]:
                scale, bias = factors(bunch, number)
                for at in nl.span(whole, width, 1):
                    sums[at] += nl.fma(
                        scalar(nl.cast(bunch.addresses[number], u8), start + at), scale, bias
                    )

    return add_bunch


_add_fp32 = _bunch_adder(32, *_float_codec(u32, nl.word_to_float))
_add_fp16 = _bunch_adder(16, *_float_codec(u16, nl.half_to_float))
_add_int8, _add_int4, _add_int2 = (_bunch_adder(bits, *_code_codec(bits)) for bits in (8, 4, 2))


@nl.device_function
def _bunch_at(request: Request, pooling: Pooling, first: i64, end: i64, last_byte: i64) -> _Bunch:
    size = min(end - first, _BUNCH)
    later = request.addresses + min(first + _AHEAD, request.positions - size)
    far = request.addresses + min(first + _PAGES_AHEAD, request.positions - size)
    for number in nl.span(0, size, 1):
        for at in nl.span(0, last_byte, nl.CACHE_LINE):
            nl.prefetch_far(nl.cast(far[number], u8) + at)
        nl.prefetch_far(nl.cast(far[number], u8) + last_byte)
    weights = pooling.weights + first if nl.address_of(pooling.weights) else pooling.weights
    return _Bunch(request.addresses + first, later, weights, size)


@nl.device_function
def _write(pooling: Pooling, start: i64, sums: Pointer[f32], width: i64, factor: f32) -> None:
    whole = width & -nl.LANES if pooling.out.code == nl.FLOAT32_CODE else 0
    for at in nl.span(0, whole, nl.LANES):
        out = nl.cast(pooling.out.data, f32) + (start + at)
        nl.prefetch(out + _BAGS_AHEAD * pooling.columns)
        nl.store(out, nl.load(nl.FloatVec, sums + at) * factor)
    for at in range(whole, width):
        nl.write_float(pooling.out, start + at, sums[at] * factor)


@jit.CpuKernel
def pool_bags(task: i64, request: Request, pooling: Pooling, bags: i64, task_bags: i64) -> None:
    """A task owns `task_bags` bags, and their parts of the result."""
    sums = _sums()
    for bag in range(task * task_bags, min((task + 1) * task_bags, bags)):
        feature, first, end, start, factor = open_bag(request, pooling, bag)
        last_byte = min(feature[ROW_BYTES], _EARLY_BYTES) - 1
        for column in nl.span(0, feature[DIM], _SPAN):
            width = min(feature[DIM] - column, _SPAN)
            for at in nl.span(0, width, nl.LANES):
                nl.store(sums + at, nl.splat(nl.FloatVec, 0))
            for position in range(first, end, _BUNCH):
                bunch = _bunch_at(request, pooling, position, end, last_byte)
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
            _write(pooling, start + column, sums, width, factor)


def pool(context: CpuContext, request: Request, pooling: Pooling, bags: int, widest: int) -> None:
    task_bags = max(_TASK_ROWS * bags // (request.positions + bags), 1)
    nanoseconds = (request.positions + bags) * (10 + widest // 8)
    context.launch(
        pool_bags, nl.ceil_div(bags, task_bags), nanoseconds, request, pooling, bags, task_bags
    )
