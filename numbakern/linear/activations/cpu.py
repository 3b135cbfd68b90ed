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
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Lanes, Pointer, f32, i8, i32, i64, u16

_GroupFloats, _GroupInts = nl.Vec(f32, GROUP), nl.Vec(i32, GROUP)
_HalfGroupCodes = nl.Vec(i8, GROUP // 2)
_one_group = nl.local_array(f32, GROUP)


def _float_loader(lanes: int) -> Callable[..., Any]:
    singles, halves = nl.Vec(f32, lanes), nl.Vec(u16, lanes)

    @nl.device_function
    def load_floats(source: nl.Floats, start: i64) -> Lanes:
        if source.code == nl.FLOAT32_CODE:
            return nl.load(singles, nl.cast(source.data, f32) + start)
        bits = nl.resize(i32, nl.load(halves, nl.cast(source.data, u16) + start))
        return (
            nl.half_to_float(bits)
            if source.code == nl.FLOAT16_CODE
            else nl.word_to_float(bits << 16)
        )

    return load_floats


_load_group, _load_tile = _float_loader(GROUP), _float_loader(TILE_ROWS)


@jit.CpuKernel
def fill_records(token_set: i64, x: nl.Floats, columns: i64, records: Records) -> None:
    """x: [tokens, columns]. A task owns a set's records."""
    staged, (set_size, parts, centre) = _one_group(), records.recipe
    for group in range(records.groups):
        for token in range(token_set * set_size, (token_set + 1) * set_size):
            start, record = token * columns + group * GROUP, record_of(records, token, group)
            present = min(columns - group * GROUP, GROUP) if token < records.tokens else 0
            if present == GROUP:
                values = _load_group(x, start)
            else:
                nl.store(staged, nl.splat(_GroupFloats, 0))
                for i in range(present):
                    staged[i] = nl.read_float(x, start + i)
                values = nl.load(_GroupFloats, staged)
            if not parts:
                nl.store(record, values)
                continue
            scale, inverse = scale_for(nl.reduce_max(nl.bitcast(_GroupInts, values) & 0x7FFFFFFF))
            nl.store(
                record,
                nl.resize(i8, nl.bitcast(_GroupInts, values * inverse + f32(nl.ROUNDING_BIAS))),
            )
            nl.cast(record, f32)[SCALE] = scale
            front = nl.resize(i32, nl.load(_HalfGroupCodes, record))
            back = nl.resize(i32, nl.load(_HalfGroupCodes, record + 4))
            for part in nl.unroll(2):
                codes = back if part else front if parts == 2 else front + back
                if centre:
                    record[SUMS + part] = nl.starting_sum(codes, centre)
                else:
                    nl.cast(record, f32)[SUMS + part] = scale * nl.to_float(nl.reduce_add(codes))


def make_records(
    context: CpuContext, x: nl.Floats, tokens: int, columns: int, groups: int, recipe: Recipe
) -> Any:
    (words,) = context.scratch(record_bytes(tokens, groups, recipe))
    records = Records(words, tokens, groups, recipe)
    context.launch(
        fill_records,
        nl.ceil_div(tokens, recipe.set_size),
        tokens * (columns // 2),
        x,
        columns,
        records,
    )
    return records


@nl.device_function
def write_tile(
    sums: Pointer[Any], first_row: i64, rows: i64, bias: nl.Floats, out: nl.Floats, token: i64
) -> None:
    """out: [tokens, rows]. `sums` points to a vector with a tile's results for one token."""
    start = token * rows + first_row
    if first_row + TILE_ROWS > rows:
        for lane in range(rows - first_row):
            shift = nl.read_float_or_zero(bias, first_row + lane)
            nl.write_float(out, start + lane, nl.cast(sums, f32)[lane] + shift)
        return
    results = sums[0] + _load_tile(bias, first_row) if nl.address_of(bias.data) else sums[0]
    if out.code == nl.FLOAT32_CODE:
        nl.store(nl.cast(out.data, f32) + start, results)
    elif out.code == nl.FLOAT16_CODE:
        nl.store(nl.cast(out.data, u16) + start, nl.resize(u16, nl.float_to_half(results)))
    else:
        nearest = nl.select(
            results == results, nl.nearest_bfloat16(nl.bitcast(nl.IntVec, results)), 0x7FC0
        )
        nl.store(nl.cast(out.data, u16) + start, nl.resize(u16, nearest))


@nl.device_function
def fetch_results(first_row: i64, rows: i64, out: nl.Floats, token: i64) -> None:
    """Ask for the line that `write_tile` will write, which is a whole row from the last token's."""
    nl.prefetch_far(
        out.data + (token * rows + first_row) * (4 if out.code == nl.FLOAT32_CODE else 2)
    )
