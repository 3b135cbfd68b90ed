"""The matrix product on the CPU."""

from collections.abc import Callable
from typing import Any

from numbakern.linear.cpu_tiles import TILE_ROWS
from numbakern.linear.format import GROUP, GROUP_QUADS, QUAD, Format, no_offset, offset_adder
from numbakern.linear.records import (
    PRODUCTS,
    ROUNDED_WORDS,
    SCALE,
    SCALED_FRONT,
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
    IntVec,
    Vec,
    WordVec,
    finish,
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

#: The least distance to prefetch ahead, in bytes. It is also a unit at least, or the lines would
#: be needed before the other streams have had their turns.
_AHEAD = 1024
#: A task reads this many distant tiles by turns, which keeps more of memory in flight than one.
_STREAMS = 4
#: A task's weights stay in L2 from one set of tokens to the next.
_TASK_BYTES = 256 << 10

_GroupFloats, _GroupInts = Vec(f32, GROUP), Vec(i32, GROUP)
_FrontCodes = Vec(i8, GROUP // 2)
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
        front_sum = total(resize(i32, load(_FrontCodes, record)))
        cast(record, f32)[SCALED_FRONT], record[SUM] = scale * to_float(front_sum), code_sum


def _prefetcher(format_: Format) -> Callable[..., Any]:
    """Make ``fetch_ahead(unit, group)``. A whole unit's lines in one burst would stall the core."""
    lines, groups = -(-4 * format_.unit_words * TILE_ROWS // LINE), format_.unit_groups
    ahead = max(_AHEAD, lines * LINE)

    @helper
    def fetch_ahead(unit: Pointer[Any], group: i64) -> None:
        for step in unroll(-(-lines // groups)):
            line = group * lines // groups + step
            if line < (group + 1) * lines // groups:
                prefetch(cast(unit, u8) + (ahead + line * LINE))

    return fetch_ahead


def _rounded_adder(format_: Any, set_size: int) -> Callable[..., Any]:
    """Make ``add_unit(unit, inputs, totals)``, for rounded records."""
    quad, lowest, highest, scale, offset, part_scale, _, parts = format_.codes
    blocks = format_.unit_blocks
    block_groups = format_.block_groups
    part_quads = GROUP_QUADS // parts
    add_offsets, has_offset = offset_adder(format_.codes), offset is not no_offset
    dot, fetch_ahead = byte_dot(part_quads, lowest, highest), _prefetcher(format_)
    one_set = local_array(FloatVec, set_size)
    for_each_part = local_array(WordVec, block_groups * parts)

    @helper
    def add_block(
        unit: Pointer[Any], block: i64, inputs: Pointer[u32], totals: Pointer[Any]
    ) -> None:
        words, scales, sums = _group_codes(), for_each_part(), one_set()
        first = block * block_groups
        for token in unroll(set_size * has_offset):
            shift = splat(FloatVec, -0.0)
            for group in unroll(block_groups):
                record = cast(inputs, f32) + ((first + group) * set_size + token) * ROUNDED_WORDS
                shift = add_offsets(
                    unit, first + group, record[SCALED_SUM], record[SCALED_FRONT], shift
                )
            totals[token] = fma(offset(unit, block), shift, totals[token])
            finish(totals[token])
        for part in unroll(block_groups * parts):  # together, since parts share most of this work
            scales[part] = splat(WordVec, part_scale(unit, first * parts + part))
        for token in unroll(set_size):
            sums[token] = splat(FloatVec, -0.0)
        for group in unroll(block_groups):
            fetch_ahead(unit, first + group)
            for number in unroll(GROUP_QUADS):
                words[number] = quad(unit, (first + group) * GROUP_QUADS + number)
            for token in unroll(set_size):
                shared = inputs + ((first + group) * set_size + token) * ROUNDED_WORDS
                products = splat(IntVec, 0)
                for part in unroll(parts):
                    at, factors = part * part_quads, scales[group * parts + part]
                    products += dot(words + at, shared + at, shared[SUM], factors)
                sums[token] = fma(to_float(products), cast(shared, f32)[SCALE], sums[token])
                finish(sums[token])
        for token in unroll(set_size):
            totals[token] = fma(scale(unit, block), sums[token], totals[token])

    @helper
    def add_unit(unit: Pointer[Any], inputs: Pointer[u32], totals: Pointer[Any]) -> None:
        for block in unroll(blocks):
            add_block(unit, block, inputs, totals)

    return add_unit


def _precise_adder(format_: Format, set_size: int) -> Callable[..., Any]:
    """Make ``add_unit(unit, inputs, totals)``, for records of floats."""
    weights, groups, fetch_ahead = format_.weights, format_.unit_groups, _prefetcher(format_)
    one_set = local_array(FloatVec, set_size)

    @helper
    def add_unit(unit: Pointer[Any], inputs: Pointer[u32], totals: Pointer[Any]) -> None:
        parts = one_set()  # short sums keep the rounding error down
        for group in range(groups):  # unrolled, this would take many seconds to compile
            fetch_ahead(unit, group)
            for token in unroll(set_size):
                parts[token] = splat(FloatVec, 0)
            for number in unroll(GROUP_QUADS):
                a, b, c, d = weights(unit, group * GROUP_QUADS + number)
                for token in unroll(set_size):
                    x = cast(inputs, f32) + ((group * set_size + token) * GROUP + number * QUAD)
                    parts[token] = fma(
                        a, x[0], fma(b, x[1], fma(c, x[2], fma(d, x[3], parts[token])))
                    )
            for token in unroll(set_size):
                totals[token] += parts[token]

    return add_unit


@variants_from(PRODUCTS)
def multiplier(format_: Format, rounds: bool, set_size: int) -> CpuKernel:
    add_unit = (_rounded_adder if rounds else _precise_adder)(format_, set_size)
    unit_words = format_.unit_words
    unit_records = format_.unit_groups * set_size * record_words(rounds)
    one_set = local_array(FloatVec, set_size)
    set_for_each_stream = local_array(FloatVec, _STREAMS * set_size)

    @helper
    def add_to_sums(unit: Pointer[Any], inputs: Pointer[u32], sums: Pointer[Any]) -> None:
        totals = one_set()  # in registers, which `sums` cannot be
        for token in unroll(set_size):
            totals[token] = sums[token]
        add_unit(unit, inputs, totals)
        for token in unroll(set_size):
            sums[token] = totals[token]

    @CpuKernel
    def multiply(
        task: i64, tiles: Tiles, run: i64, records: Records, bias: Floats, out: Floats
    ) -> None:
        """out: [tokens, rows]. A task owns `_STREAMS` runs of `run` rows, and a lane owns a row."""
        sums = set_for_each_stream()
        row_words = tiles.units * unit_words
        start = task * _STREAMS * run
        for first_token in range(0, records.tokens, set_size):
            inputs = record_of(records, first_token, 0)
            tokens = min(records.tokens - first_token, set_size)
            for first_row in range(start, start + run, TILE_ROWS):
                streams = min((tiles.rows - first_row + run - 1) // run, _STREAMS)
                for at in unroll(_STREAMS * set_size):
                    sums[at] = splat(FloatVec, 0)
                for unit in range(tiles.units):
                    for stream in range(streams):
                        tile = cast(tiles.words + (first_row + stream * run) * row_words, WordVec)
                        add_to_sums(
                            tile + unit * unit_words,
                            inputs + unit * unit_records,
                            sums + stream * set_size,
                        )
                for stream in range(streams):
                    for token in range(tokens):
                        results = cast(sums + (stream * set_size + token), f32)
                        _write_rows(
                            results,
                            first_row + stream * run,
                            tiles.rows,
                            bias,
                            out,
                            first_token + token,
                        )

    return multiply


@helper
def _write_rows(
    results: Pointer[f32], first_row: i64, rows: i64, bias: Floats, out: Floats, token: i64
) -> None:
    for row in range(first_row, min(first_row + TILE_ROWS, rows)):
        shift = read_float(bias, row) if address_of(bias.data) else f32(0)
        write_float(out, token * rows + row, results[row - first_row] + shift)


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
    task_tiles = min(_TASK_BYTES // max(tile_bytes, 1), count // (4 * get_num_threads()))
    run = max(task_tiles // _STREAMS, 1) * TILE_ROWS
    kernel = multiplier(format_, bool(records.rounds), records.set_size)
    nanoseconds = padded * count * tile_bytes / 16
    kernel.launch(-(-tiles.rows // (_STREAMS * run)), nanoseconds, tiles, run, records, bias, out)
