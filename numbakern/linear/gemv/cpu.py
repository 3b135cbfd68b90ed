"""The product for one token on the CPU. Weights are decoded in registers, as they stream past."""

from collections.abc import Callable
from typing import Any

from numbakern.linear.cpu_records import make_records, write_tile
from numbakern.linear.cpu_tiles import TILE_ROWS, prefetcher
from numbakern.linear.decoding import decoder_of, weight_reader
from numbakern.linear.format import GROUP, GROUP_QUADS, QUAD, Format
from numbakern.linear.ggml_types import FORMATS
from numbakern.linear.records import ROUNDED_WORDS, SCALE, SUMS, recipe_for, record_words
from numbakern.linear.tiles import Tiles
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Lanes, Pointer, f32, i64, u32

#: A task reads this many distant tiles by turns, which keeps more of memory in flight than one.
_STREAMS = 2
#: Tasks are long, since each starts with nothing prefetched, but several let threads end together.
_TASK_BYTES, _TASKS_PER_THREAD = 1 << 20, 8
#: A *stretch* of groups is unrolled together. It is a whole block, unless each lane loads its own
#: codes from a grid: that makes 2,000 instructions, which run faster as a loop.
_GATHERING_GROUPS = 2
_for_each_stream = nl.local_array(nl.FloatVec, _STREAMS)


def _dot_for(codes: Any) -> Any:
    """Any signs are given to the inputs, so that the codes stay unsigned."""
    return nl.byte_dot(GROUP_QUADS // codes.parts, codes.lowest, codes.highest, codes.centre)


def _rounded_adder(format_: Any) -> Callable[..., Any]:
    """Make ``add_unit(unit, inputs, total)``, for rounded records."""
    described, decoder, dot = format_.codes, decoder_of(format_), _dot_for(format_.codes)
    codes, give_signs = decoder.codes, decoder.give_signs
    scale, offset, has_offset = decoder.scale, decoder.offset, described.offset is not None
    part_scale, part_offset, parts = described.part_scale, described.part_offset, described.parts
    prepare, add, run, centre = dot.prepare, dot.add, dot.run, dot.centre
    blocks, block_groups = format_.unit_blocks, format_.block_groups
    part_quads = GROUP_QUADS // parts
    fetch_ahead = prefetcher(format_, format_.unit_weights // QUAD)
    stretch = _GATHERING_GROUPS if described.grid and not nl.VNNI else block_groups
    stretch_words = format_.unit_words * stretch // format_.unit_groups
    for_each_part = nl.local_array(nl.WordVec, stretch * parts)

    @nl.device_function
    def group_products(
        unit: Pointer[Any], turn: i64, group: i64, record: Pointer[u32], factors: Pointer[Any]
    ) -> Lanes:
        """For the group that comes `turn` stretches after `group`."""
        products = nl.splat(nl.IntVec, 0)
        for part in nl.unroll(parts):
            partial = nl.splat(nl.IntVec, record[SUMS + part] if centre else 0)
            for step in nl.unroll(part_quads):
                at = part * part_quads + step
                number = (turn * stretch + group) * GROUP_QUADS + at
                fetch_ahead(unit + turn * stretch_words, group * GROUP_QUADS + at)
                inputs = give_signs(unit, number, nl.splat(nl.WordVec, record[at]))
                partial = add(partial, prepare(codes(unit, number)), inputs)
                if step % run == run - 1:
                    products += nl.widen_sums(partial, factors[part])
                    partial = nl.splat(nl.IntVec, 0)
        return products

    @nl.device_function
    def add_block(unit: Pointer[Any], block: i64, inputs: Pointer[u32], total: Lanes) -> Lanes:
        first, factors = block * block_groups, for_each_part()
        if has_offset:
            shift = nl.splat(nl.FloatVec, -0.0)
            for part in nl.unroll(block_groups * parts):
                record = nl.cast(inputs, f32) + (first + part // parts) * ROUNDED_WORDS
                factor = nl.to_float(part_offset(unit, first * parts + part))
                shift = nl.fma(factor, record[SUMS + part % parts], shift)
            total = nl.fma(offset(unit, block), shift, total)
            nl.materialize(total)
        scaled = nl.splat(nl.FloatVec, -0.0)
        for turn in nl.span(0, block_groups // stretch, 1):
            start = first + turn * stretch
            for part in nl.unroll(stretch * parts):  # together, since parts share most of this work
                factors[part] = nl.splat(nl.WordVec, part_scale(unit, start * parts + part))
            for group in nl.unroll(stretch):
                codes_record = inputs + (start + group) * ROUNDED_WORDS
                products = group_products(
                    unit, turn, first + group, codes_record, factors + group * parts
                )
                scaled = nl.fma(nl.to_float(products), nl.cast(codes_record, f32)[SCALE], scaled)
                nl.materialize(scaled)
        return nl.fma(scale(unit, block), scaled, total)

    @nl.device_function
    def add_unit(unit: Pointer[Any], inputs: Pointer[u32], total: Lanes) -> Lanes:
        for block in nl.unroll(blocks):
            total = add_block(unit, block, inputs, total)
        return total

    return add_unit


def _plain_adder(format_: Format) -> Callable[..., Any]:
    """Make ``add_unit(unit, inputs, total)``, for records of floats."""
    weights, fetch_ahead = weight_reader(format_), prefetcher(format_, GROUP_QUADS)

    @nl.device_function
    def add_unit(unit: Pointer[Any], inputs: Pointer[u32], total: Lanes) -> Lanes:
        even = odd = nl.splat(nl.FloatVec, -0.0)  # short sums keep the rounding error down
        for number in nl.unroll(GROUP // QUAD):
            fetch_ahead(unit, number)
            (a, b, c, d), x = weights(unit, number), nl.cast(inputs, f32) + number * QUAD
            even, odd = (
                nl.fma(c, x[2], nl.fma(a, x[0], even)),
                nl.fma(d, x[3], nl.fma(b, x[1], odd)),
            )
            nl.materialize(even)  # lines that are read in order are fetched sooner
            nl.materialize(odd)
        return total + (even + odd)

    return add_unit


@jit.variants(FORMATS)
def multiplier(format_: Format) -> jit.CpuKernel:
    rounds, unit_words = format_.codes is not None, format_.unit_words
    add_unit = (_rounded_adder if rounds else _plain_adder)(format_)
    unit_records = format_.unit_groups * record_words(rounds)

    @jit.CpuKernel
    def multiply(
        task: i64, tiles: Tiles, run: i64, inputs: Pointer[u32], bias: nl.Floats, out: nl.Floats
    ) -> None:
        """out: [rows]. A task owns `_STREAMS` runs of `run` rows, and a lane owns a row."""
        sums, row_words, start = _for_each_stream(), tiles.units * unit_words, task * _STREAMS * run
        for first_row in range(start, start + run, TILE_ROWS):
            streams = min((tiles.rows - first_row + run - 1) // run, _STREAMS)
            for stream in nl.unroll(_STREAMS):
                sums[stream] = nl.splat(nl.FloatVec, 0)
            for unit in range(tiles.units):
                for stream in range(streams):
                    tile = nl.cast(tiles.words + (first_row + stream * run) * row_words, nl.WordVec)
                    records = inputs + unit * unit_records
                    sums[stream] = add_unit(tile + unit * unit_words, records, sums[stream])
            for stream in range(streams):
                write_tile(sums + stream, first_row + stream * run, tiles.rows, bias, out, 0)

    return multiply


def multiply(
    context: CpuContext,
    format_: Format,
    tiles: Tiles,
    x: nl.Floats,
    bias: nl.Floats,
    out: nl.Floats,
) -> None:
    centre = _dot_for(format_.codes).centre if format_.codes else 0
    groups, recipe = tiles.units * format_.unit_groups, recipe_for(format_, True, 1, centre)
    records = make_records(context, x, 1, tiles.columns, groups, recipe)
    count, tile_bytes = (
        nl.ceil_div(tiles.rows, TILE_ROWS),
        TILE_ROWS * tiles.units * format_.unit_bytes,
    )
    fewest_tasks = _TASKS_PER_THREAD * context.threads
    task_tiles = min(_TASK_BYTES // max(tile_bytes, 1), count // fewest_tasks)
    run = max(task_tiles // _STREAMS, 1) * TILE_ROWS
    tasks, nanoseconds = nl.ceil_div(tiles.rows, _STREAMS * run), count * tile_bytes // 16
    context.launch(multiplier(format_), tasks, nanoseconds, tiles, run, records.words, bias, out)
