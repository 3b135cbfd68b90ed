"""Adding up each bag's rows on the CPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.cache import requests
from numbakern.cache.pool import UNPOOLED, Pooling, describe_bag
from numbakern.cache.probe.cpu import probe_resident_rows
from numbakern.cache.requests import LookupArgs, Request
from numbakern.cache.row_types import (
    BITS,
    FP8,
    FP8_MASK,
    FP8_SCALE,
    FP8_SHIFT,
    FP16,
    FP32,
    HEADER_BYTES,
    INT2,
    INT4,
    INT8,
    INT8_F32,
    NAMES,
    ROW_ALIGNMENT,
    SCALE_AND_BIAS_BYTES,
)
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, f32, i8, i64, u8, u16, u32

#: Columns that are summed in one go. Wider rows take several.
_TILE_COLUMNS = 1024
#: Rows are asked for twice: into L2 from far ahead, and into L1 from near. With AVX-512, a tile's
#: far rows are asked for at once, since those processors translate addresses in parallel only for
#: prefetches that stand close together. On the others, such a burst stalls the additions.
_IN_BURSTS = nl.VNNI
#: Those distances in rows, and the rows that are added while sums stay in registers.
_FAR_ROWS, _NEAR_ROWS, _TILE_ROWS = (64, 8, 32) if _IN_BURSTS else (24, 3, 128)
#: Outside bursts, memory delivers a row sooner if every other line is asked for only from here.
_STAGGERED_ROWS = 16
#: Of a longer row, only this much is asked for then.
_EARLY_BYTES = 1024
#: With short bags, writing the result is the larger part.
_BAGS_AHEAD = 4
#: About how many rows a task adds up.
_TASK_ROWS = 2048
#: The vectors of sums that one pass over a tile's rows holds: as many as are left of these.
_PASS_VECTORS = (128 // nl.LANES, 64 // nl.LANES, 1)
_MOST_VECTORS, _PASSES = _PASS_VECTORS[0], len(_PASS_VECTORS)
#: Those that stay in registers. Left to choose, the compiler moves them all for every row.
_REGISTERS = min(_MOST_VECTORS, 12)
#: A row takes this long, and a nanosecond more for so many columns.
_ROW_NANOSECONDS, _COLUMNS_PER_NANOSECOND = 10, 8
_BITS = tuple(BITS.values())
_sums, _held_sums = nl.local_array(f32, _TILE_COLUMNS), nl.local_array(nl.FloatVec, _REGISTERS)


class _Tile(NamedTuple):
    addresses: Pointer[i64]  # prefetches read up to `SPARE_ADDRESSES` past its size
    weights: Pointer[f32]  # or null
    size: i64
    dim: i64


def _make_decoder(row_type: int) -> tuple[Any, Any, Any]:
    """Make ``scale_and_bias(row, dim)``, and ``vector(row, column)`` and ``scalar(row, column)``,
    which give the values that those apply to.
    """
    bits, header = _BITS[row_type], _header_bytes(row_type)
    load_codes, Trailer = nl.unpack_bits(min(bits, 8)), nl.Vec(f32, 1)
    Words, Halves, Bytes = nl.Vec(u32), nl.Vec(u16), nl.Vec(i8)

    @nl.device_function
    def scale_and_bias(row: Pointer[u8], dim: i64) -> tuple[f32, f32]:
        if header:
            return nl.halves_to_floats(nl.cast(row, u32)[0])
        if row_type == INT8_F32:
            scale, bias = nl.load(Trailer, row + dim), nl.load(Trailer, row + (dim + 4))
            return nl.reduce_add(scale), nl.reduce_add(bias)
        return f32(FP8_SCALE if row_type == FP8 else 1), f32(0)

    def fp8_vector(row: Pointer[u8], column: i64) -> Any:
        halves = nl.resize(u16, nl.load(Bytes, row + column)) << FP8_SHIFT & FP8_MASK
        return nl.half_to_float(nl.resize(u32, halves))

    readers = {
        FP32: (
            lambda row, column: nl.word_to_float(nl.load(Words, row + 4 * column)),
            lambda row, column: nl.word_to_float(nl.cast(row, u32)[column]),
        ),
        FP16: (
            lambda row, column: nl.half_to_float(nl.resize(u32, nl.load(Halves, row + 2 * column))),
            lambda row, column: nl.half_to_float(nl.cast(row, u16)[column]),
        ),
        FP8: (
            fp8_vector,
            lambda row, column: nl.half_to_float(nl.cast(row, i8)[column] << FP8_SHIFT & FP8_MASK),
        ),
    }
    code_readers = (
        lambda row, column: nl.to_float(load_codes(row + (header + (column * bits >> 3)))),
        lambda row, column: nl.to_float(
            row[header + (column * bits >> 3)] >> (column * bits & 7) & (1 << bits) - 1
        ),
    )
    vector, scalar = map(nl.device_function, readers.get(row_type, code_readers))
    return scale_and_bias, vector, scalar


def _header_bytes(row_type: int) -> int:
    return HEADER_BYTES if row_type in (INT8, INT4, INT2) else 0


@nl.device_function
def _sum_at(held: Pointer[Any], sums: Pointer[f32], i: i64) -> Any:
    return held[i] if i < _REGISTERS else nl.load(nl.FloatVec, sums + i * nl.LANES)


@nl.device_function
def _keep_sum(held: Pointer[Any], sums: Pointer[f32], i: i64, total: Any) -> None:
    if i < _REGISTERS:
        held[i] = total
    else:
        nl.store(sums + i * nl.LANES, total)


def _make_add_tile(row_type: int) -> Callable[..., Any]:
    """Make ``add_tile(tile, sums, start, width)``, for `width` columns from `start`."""
    bits, header_bytes = _BITS[row_type], _header_bytes(row_type)
    scale_and_bias, vector, scalar = _make_decoder(row_type)
    extra_bytes = SCALE_AND_BIAS_BYTES.get(NAMES[row_type], 0)

    @nl.device_function
    def factors(tile: _Tile, number: i64, address: i64) -> tuple[f32, f32]:
        scale, bias = scale_and_bias(nl.cast(address, u8), tile.dim)
        if not nl.address_of(tile.weights):
            return scale, bias
        weight = tile.weights[number]
        return scale * weight, bias * weight if extra_bytes else bias

    @nl.device_function
    def prefetch_later(addresses: Pointer[i64], column: i64, vectors: i64) -> None:
        """The same columns of later rows, which are taken to start at a multiple of 16."""
        first, size = column * bits >> 3, extra_bytes + (vectors * nl.LANES * bits >> 3)
        near = addresses[_NEAR_ROWS] + first
        for line in nl.unroll(_MOST_VECTORS * nl.LANES * bits // 8 // nl.CACHE_LINE + 2):
            if (line - 1) * nl.CACHE_LINE < size - ROW_ALIGNMENT:
                at = max(size - 1 - line * nl.CACHE_LINE, 0)
                nl.prefetch(nl.cast(near, u8) + at)
                if not _IN_BURSTS:
                    far = addresses[_FAR_ROWS if line & 1 else _STAGGERED_ROWS] + first
                    nl.prefetch_far(nl.cast(far, u8) + at)

    @nl.device_function
    def add_vectors(tile: _Tile, sums: Pointer[f32], column: i64, vectors: i64) -> None:
        held, biases, number = _held_sums(), f32(0), 0
        for i in nl.unroll(_REGISTERS):
            if i < vectors:
                held[i] = nl.load(nl.FloatVec, sums + i * nl.LANES)
        while number < tile.size:
            address = tile.addresses[number]
            prefetch_later(tile.addresses + number, column, vectors)
            if address:
                scale, bias = factors(tile, number, address)
                row = nl.cast(address + (column * bits >> 3), u8)
                biases += bias if header_bytes else f32(0)
                for i in nl.unroll(_MOST_VECTORS):
                    if i < vectors:
                        total = _sum_at(held, sums, i)
                        if row_type == INT8_F32:  # in torch's order, to round as it does
                            total += bias
                        _keep_sum(held, sums, i, nl.fma(vector(row, i * nl.LANES), scale, total))
            number += 1
        for i in nl.unroll(_MOST_VECTORS):
            if i < vectors:
                nl.store(sums + i * nl.LANES, _sum_at(held, sums, i) + biases)

    @nl.device_function
    def add_tile(tile: _Tile, sums: Pointer[f32], start: i64, width: i64) -> None:
        whole = 0
        for size in nl.unroll(_PASSES):
            first, whole = whole, width & -(_PASS_VECTORS[size] * nl.LANES)
            for at in nl.span(first, whole, _PASS_VECTORS[size] * nl.LANES):
                add_vectors(tile, sums + at, start + at, _PASS_VECTORS[size])
        for number in nl.span(0, tile.size if whole < width else 0, 1):
            later = tile.addresses[number + (_NEAR_ROWS if _IN_BURSTS else _FAR_ROWS)]
            nl.prefetch(nl.cast(later, u8) + ((start + whole) * bits >> 3))
            if tile.addresses[number]:
                scale, bias = factors(tile, number, tile.addresses[number])
                for at in nl.span(whole, width, 1):
                    value = scalar(nl.cast(tile.addresses[number], u8), start + at)
                    sums[at] = nl.fma(value, scale, sums[at] + bias)

    return add_tile


@nl.device_function
def _prefetch_rows(addresses: Pointer[i64], count: i64, feature: Pointer[i64]) -> None:
    last_byte = min(feature[requests.ROW_BYTES], _EARLY_BYTES) - 1
    for number in nl.span(0, count, 1):
        for at in nl.span(0, last_byte, nl.CACHE_LINE):
            nl.prefetch_far(nl.cast(addresses[number], u8) + at)
        nl.prefetch_far(nl.cast(addresses[number], u8) + last_byte)


@nl.device_function
def _tile_at(
    request: Request, pooling: Pooling, first: i64, end: i64, feature: Pointer[i64]
) -> _Tile:
    size = min(end - first, _TILE_ROWS)
    if _IN_BURSTS:
        _prefetch_rows(request.addresses + (first + _FAR_ROWS), size, feature)
    weights = pooling.weights + first if nl.address_of(pooling.weights) else pooling.weights
    return _Tile(request.addresses + first, weights, size, feature[requests.DIM])


@nl.device_function
def _write(pooling: Pooling, start: i64, sums: Pointer[f32], width: i64, factor: f32) -> None:
    whole = width & -nl.LANES if pooling.out.code == nl.FLOAT32_CODE else 0
    for at in nl.span(0, whole, nl.LANES):
        out = nl.cast(pooling.out.data, f32) + (start + at)
        nl.prefetch(out + _BAGS_AHEAD * pooling.columns)
        nl.store(out, nl.load(nl.FloatVec, sums + at) * factor)
    for at in range(whole, width):
        nl.write_float(pooling.out, start + at, sums[at] * factor)


@jit.variants(NAMES)
def pool_kernel(name: str) -> jit.CpuKernel:
    """One kernel for all row types would take most of a first lookup's time to compile."""
    row_type = NAMES.index(name)
    add_tile = _make_add_tile(row_type)

    @jit.CpuKernel
    def pool_bags(
        task: i64,
        request: Request,
        pooling: Pooling,
        bags: i64,
        task_bags: i64,
        counters: Pointer[i64],
    ) -> None:
        """Embedding bag: out[bag] = factor * sum of weight * row, over the bag's positions.

        pooling.out: [batch, columns], or [positions, columns] without pooling. A task owns
        `task_bags` bags, and writes those of this row type. With a cache's `counters`, it first
        finds the addresses for them all.
        """
        sums, end_bag = _sums(), min((task + 1) * task_bags, bags)
        feature, first, _, _, _ = describe_bag(request, pooling, task * task_bags)
        if nl.address_of(counters):
            end = end_bag if pooling.mode == UNPOOLED else request.starts[end_bag]
            probe_resident_rows(request, first, end, counters)
        _prefetch_rows(
            request.addresses + first, min(request.positions - first, _FAR_ROWS), feature
        )
        for bag in range(task * task_bags, end_bag):
            feature, first, end, start, factor = describe_bag(request, pooling, bag)
            if feature[requests.ROW_TYPE] != row_type:
                continue
            for column in nl.span(0, feature[requests.DIM], _TILE_COLUMNS):
                width = min(feature[requests.DIM] - column, _TILE_COLUMNS)
                for at in nl.span(0, width, nl.LANES):
                    nl.store(sums + at, nl.splat(nl.FloatVec, 0))
                for position in range(first, end, _TILE_ROWS):
                    add_tile(
                        _tile_at(request, pooling, position, end, feature), sums, column, width
                    )
                _write(pooling, start + column, sums, width, factor)

    return pool_bags


def pool_bytes(positions: int, bags: int, widest: int, mode: int) -> int:
    """The scratch memory that `launch_pool` needs."""
    return 0


def launch_pool(
    context: CpuContext,
    args: LookupArgs,
    pooling: Pooling,
    bags: int,
    widest: int,
    row_types: set[str],
    memory: int,
) -> None:
    request = args.request
    task_bags = max(_TASK_ROWS * bags // (request.positions + bags), 1)
    nanoseconds = (request.positions + bags) * (
        _ROW_NANOSECONDS + widest // _COLUMNS_PER_NANOSECOND
    )
    tasks = nl.ceil_div(bags, task_bags)
    counters = nl.ABSENT if args.state.sets else args.state.counters
    for name in sorted(row_types):
        arguments = request, pooling, bags, task_bags, counters
        context.launch(pool_kernel(name), tasks, nanoseconds, *arguments)
        counters = nl.ABSENT
