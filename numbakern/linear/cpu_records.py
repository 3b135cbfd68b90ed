"""Activations to records, and sums to results, on the CPU."""

from collections.abc import Callable
from typing import Any

from numbakern.linear.cpu_tiles import TILE_ROWS
from numbakern.linear.format import GROUP
from numbakern.linear.records import (
    SCALE,
    SUMS,
    Recipe,
    Records,
    record_bytes,
    record_of,
    scale_for,
)
from numbakern.runtime.cpu.byte_dot import starting_sum
from numbakern.runtime.cpu.kernel import CpuKernel
from numbakern.runtime.cpu.simd import (
    IntVec,
    Vec,
    largest,
    load,
    prefetch_far,
    resize,
    select,
    splat,
    store,
    total,
    view,
)
from numbakern.runtime.language import (
    ROUNDING_BIAS,
    Lanes,
    Pointer,
    address_of,
    cast,
    f32,
    float_to_half,
    half_to_float,
    helper,
    i8,
    i32,
    i64,
    local_array,
    to_float,
    u16,
    word_to_float,
)
from numbakern.runtime.operands import (
    FLOAT16_CODE,
    FLOAT32_CODE,
    Floats,
    nearest_bfloat16,
    read_float,
    read_float_or_zero,
    write_float,
)
from numbakern.runtime.place import Place
from numbakern.runtime.unrolling import unroll

_GroupFloats, _GroupInts = Vec(f32, GROUP), Vec(i32, GROUP)
_HalfGroupCodes = Vec(i8, GROUP // 2)
_one_group = local_array(f32, GROUP)


def _float_loader(lanes: int) -> Callable[..., Any]:
    singles, halves = Vec(f32, lanes), Vec(u16, lanes)

    @helper
    def load_floats(source: Floats, start: i64) -> Lanes:
        if source.code == FLOAT32_CODE:
            return load(singles, cast(source.data, f32) + start)
        bits = resize(i32, load(halves, cast(source.data, u16) + start))
        return half_to_float(bits) if source.code == FLOAT16_CODE else word_to_float(bits << 16)

    return load_floats


_load_group, _load_tile = _float_loader(GROUP), _float_loader(TILE_ROWS)


@CpuKernel
def fill_records(token_set: i64, x: Floats, columns: i64, records: Records) -> None:
    """x: [tokens, columns]. A task owns a set's records."""
    staged, (set_size, parts, centre) = _one_group(), records.recipe
    for group in range(records.groups):
        for token in range(token_set * set_size, (token_set + 1) * set_size):
            start, record = token * columns + group * GROUP, record_of(records, token, group)
            present = min(columns - group * GROUP, GROUP) if token < records.tokens else 0
            if present == GROUP:
                values = _load_group(x, start)
            else:
                store(staged, splat(_GroupFloats, 0))
                for i in range(present):
                    staged[i] = read_float(x, start + i)
                values = load(_GroupFloats, staged)
            if not parts:
                store(record, values)
                continue
            scale, inverse = scale_for(largest(view(_GroupInts, values) & 0x7FFFFFFF))
            store(record, resize(i8, view(_GroupInts, values * inverse + f32(ROUNDING_BIAS))))
            cast(record, f32)[SCALE] = scale
            front = resize(i32, load(_HalfGroupCodes, record))
            back = resize(i32, load(_HalfGroupCodes, record + 4))
            for part in unroll(2):
                codes = back if part else front if parts == 2 else front + back
                if centre:
                    record[SUMS + part] = starting_sum(codes, centre)
                else:
                    cast(record, f32)[SUMS + part] = scale * to_float(total(codes))


def make_records(
    place: Place, x: Floats, tokens: int, columns: int, groups: int, recipe: Recipe
) -> Any:
    (words,) = place.scratch(record_bytes(tokens, groups, recipe))
    records = Records(words, tokens, groups, recipe)
    fill_records.launch(-(-tokens // recipe.set_size), tokens * columns / 2, x, columns, records)
    return records


@helper
def write_tile(
    sums: Pointer[Any], first_row: i64, rows: i64, bias: Floats, out: Floats, token: i64
) -> None:
    """out: [tokens, rows]. `sums` points to a vector with a tile's results for one token."""
    start = token * rows + first_row
    if first_row + TILE_ROWS > rows:
        for lane in range(rows - first_row):
            shift = read_float_or_zero(bias, first_row + lane)
            write_float(out, start + lane, cast(sums, f32)[lane] + shift)
        return
    results = sums[0] + _load_tile(bias, first_row) if address_of(bias.data) else sums[0]
    if out.code == FLOAT32_CODE:
        store(cast(out.data, f32) + start, results)
    elif out.code == FLOAT16_CODE:
        store(cast(out.data, u16) + start, resize(u16, float_to_half(results)))
    else:
        nearest = select(results == results, nearest_bfloat16(view(IntVec, results)), 0x7FC0)
        store(cast(out.data, u16) + start, resize(u16, nearest))


@helper
def fetch_results(first_row: i64, rows: i64, out: Floats, token: i64) -> None:
    """Ask for the line that `write_tile` will write, which is a whole row from the last token's."""
    prefetch_far(out.data + (token * rows + first_row) * (4 if out.code == FLOAT32_CODE else 2))
