"""The matrix product on the CPU."""

from collections.abc import Callable
from typing import Any

from numbakern.linear.cpu_tiles import TILE_ROWS
from numbakern.linear.format import GROUP, GROUP_QUADS, QUAD, Format, no_offset
from numbakern.linear.records import (
    PRODUCTS,
    ROUNDED_WORDS,
    SCALE,
    SCALED_SUM,
    SUM,
    Records,
    record_of,
    record_words,
    scale_for,
)
from numbakern.linear.tiles import Tiles
from numbakern.runtime.cpu.byte_dot import byte_dot
from numbakern.runtime.cpu.floats import ROUNDING_BIAS
from numbakern.runtime.cpu.kernel import CpuKernel
from numbakern.runtime.cpu.simd import (
    LINE,
    FloatVec,
    Vec,
    WordVec,
    largest,
    load,
    prefetch,
    resize,
    splat,
    store,
    total,
    view,
)
from numbakern.runtime.cpu.threads import get_num_threads
from numbakern.runtime.kernel import variants_from
from numbakern.runtime.language import (
    Pointer,
    address_of,
    cast,
    f32,
    fma,
    helper,
    i8,
    i32,
    i64,
    local_array,
    to_float,
    u8,
    u32,
)
from numbakern.runtime.operands import FLOAT32_CODE, Floats, read_float, write_float
from numbakern.runtime.place import Place
from numbakern.runtime.unrolling import unroll

#: How far ahead of the weights in use to prefetch, in bytes.
_AHEAD = 2048
#: A task's weights stay in L2 from one set of tokens to the next.
_TASK_BYTES = 256 << 10

_GroupFloats, _GroupInts = Vec(f32, GROUP), Vec(i32, GROUP)
_one_group, _group_codes = local_array(f32, GROUP), local_array(WordVec, GROUP_QUADS)


@CpuKernel
def make_records(token: i64, x: Floats, columns: i64, records: Records) -> None:
    """x: [tokens, columns]. A task owns one token's records."""
    staged = _one_group()
    for group in range(records.groups):
        start, record = token * columns + group * GROUP, record_of(records, token, group)
        present = min(columns - group * GROUP, GROUP) if token < records.tokens else 0
        if present == GROUP and x.code == FLOAT32_CODE:
            values = load(_GroupFloats, cast(x.data, f32) + start)
        else:
            store(staged, splat(_GroupFloats, 0))
            for i in range(present):
                staged[i] = read_float(x, start + i)
            values = load(_GroupFloats, staged)
        if not records.rounds:
            store(record, values)
            continue
        scale, inverse = scale_for(largest(view(_GroupInts, values) & 0x7FFFFFFF))
        codes = resize(i8, view(_GroupInts, values * inverse + f32(ROUNDING_BIAS)))
        code_sum = total(resize(i32, codes))
        store(record, codes)
        cast(record, f32)[SCALE], cast(record, f32)[SCALED_SUM] = scale, scale * to_float(code_sum)
        record[SUM] = code_sum


def _rounded_adder(format_: Any, set_size: int) -> Callable[..., Any]:
    codes = format_.codes
    quad, scale_of, offset_of = codes.quad, codes.scale, codes.offset or no_offset
    dot, has_offset = byte_dot(GROUP_QUADS, codes.lowest, codes.highest), bool(codes.offset)

    @helper
    def add_group(unit: Any, group: i64, inputs: Pointer[u32], totals: Any) -> None:
        words = _group_codes()
        for number in unroll(GROUP_QUADS):
            words[number] = quad(unit, group * GROUP_QUADS + number)
        scale, offset = scale_of(unit, group), offset_of(unit, group)
        for token in unroll(set_size):
            record = inputs + token * ROUNDED_WORDS
            part = to_float(dot(words, record, record[SUM])) * scale
            totals[token] = fma(part, cast(record, f32)[SCALE], totals[token])
            if has_offset:
                totals[token] = fma(offset, cast(record, f32)[SCALED_SUM], totals[token])

    return add_group


def _precise_adder(format_: Format, set_size: int) -> Callable[..., Any]:
    weights, one_set = format_.weights, local_array(FloatVec, set_size)

    @helper
    def add_group(unit: Any, group: i64, inputs: Pointer[u32], totals: Any) -> None:
        parts = one_set()  # short sums keep the rounding error down
        for token in unroll(set_size):
            parts[token] = splat(FloatVec, 0)
        for number in unroll(GROUP_QUADS):
            a, b, c, d = weights(unit, group * GROUP_QUADS + number)
            for token in unroll(set_size):
                x = cast(inputs, f32) + (token * GROUP + number * QUAD)
                parts[token] = fma(a, x[0], fma(b, x[1], fma(c, x[2], fma(d, x[3], parts[token]))))
        for token in unroll(set_size):
            totals[token] += parts[token]

    return add_group


@variants_from(PRODUCTS)
def multiplier(format_: Format, rounds: bool, set_size: int) -> CpuKernel:
    add_group = (_rounded_adder if rounds else _precise_adder)(format_, set_size)
    unit_words, groups = format_.unit_words, format_.unit_weights // GROUP
    set_words, one_set = set_size * record_words(rounds), local_array(FloatVec, set_size)
    group_lines = -(-unit_words * 4 * TILE_ROWS // (groups * LINE))
    # Unrolling turns a format's shifts into constants, but the precise form of a large unit would
    # then take many seconds to compile.
    unrolled = groups if rounds else 1

    @CpuKernel
    def multiply(
        task: i64, tiles: Tiles, task_tiles: i64, records: Records, bias: Floats, out: Floats
    ) -> None:
        """out: [tokens, rows]. A task owns `task_tiles` tiles, and a lane owns a row."""
        totals, end = one_set(), min((task + 1) * task_tiles * TILE_ROWS, tiles.rows)
        for first_token in range(0, records.tokens, set_size):
            for first_row in range(task * task_tiles * TILE_ROWS, end, TILE_ROWS):
                unit = cast(tiles.words + first_row * tiles.units * unit_words, WordVec)
                inputs = record_of(records, first_token, 0)
                for token in unroll(set_size):
                    totals[token] = splat(FloatVec, 0)
                for _ in range(tiles.units):
                    for first_group in range(0, groups, unrolled):
                        for step in unroll(unrolled):
                            group = first_group + step
                            for line in unroll(group_lines):
                                prefetch(
                                    cast(unit, u8) + (_AHEAD + (group * group_lines + line) * LINE)
                                )
                            add_group(unit, group, inputs + group * set_words, totals)
                    unit, inputs = unit + unit_words, inputs + groups * set_words
                for token in unroll(set_size):
                    if first_token + token < records.tokens:
                        start = (first_token + token) * tiles.rows
                        _write_rows(totals[token], first_row, end, bias, out, start)

    return multiply


_one_tile = local_array(f32, TILE_ROWS)


@helper
def _write_rows(
    totals: Any, first_row: i64, end: i64, bias: Floats, out: Floats, start: i64
) -> None:
    results = _one_tile()
    store(results, totals)
    for row in range(first_row, min(first_row + TILE_ROWS, end)):
        shift = read_float(bias, row) if address_of(bias.data) else f32(0)
        write_float(out, start + row, results[row - first_row] + shift)


def multiply(
    place: Place,
    format_: Format,
    tiles: Tiles,
    x: Floats,
    records: Records,
    bias: Floats,
    out: Floats,
) -> None:
    sets = -(-records.tokens // records.set_size)
    padded = sets * records.set_size
    make_records.launch(padded, padded * tiles.columns // 2, x, tiles.columns, records)
    count = -(-tiles.rows // TILE_ROWS)
    tile_bytes = TILE_ROWS * tiles.units * format_.unit_bytes
    task_tiles = max(min(_TASK_BYTES // max(tile_bytes, 1), count // (4 * get_num_threads())), 1)
    kernel = multiplier(format_, bool(records.rounds), records.set_size)
    nanoseconds = padded * count * tile_bytes / 16
    kernel.launch(-(-count // task_tiles), nanoseconds, tiles, task_tiles, records, bias, out)
