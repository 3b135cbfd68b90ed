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
from numbakern.runtime.cpu.byte_dot import byte_dot, widen
from numbakern.runtime.cpu.features import VNNI
from numbakern.runtime.cpu.kernel import CpuKernel
from numbakern.runtime.cpu.simd import FloatVec, IntVec, WordVec, finish, splat
from numbakern.runtime.cpu.threads import get_num_threads
from numbakern.runtime.kernel import variants
from numbakern.runtime.language import (
    Lanes,
    Pointer,
    cast,
    f32,
    fma,
    helper,
    i64,
    local_array,
    to_float,
    u32,
)
from numbakern.runtime.operands import Floats
from numbakern.runtime.place import Place
from numbakern.runtime.unrolling import span, unroll

#: A task reads this many distant tiles by turns, which keeps more of memory in flight than one.
_STREAMS = 2
#: Tasks are long, since each starts with nothing prefetched, but several let threads end together.
_TASK_BYTES, _TASKS_PER_THREAD = 1 << 20, 8
#: A *stretch* of groups is unrolled together. It is a whole block, unless each lane loads its own
#: codes from a grid: that makes 2,000 instructions, which run faster as a loop.
_GATHERING_GROUPS = 2
_for_each_stream = local_array(FloatVec, _STREAMS)


def _dot_for(codes: Any) -> Any:
    """Any signs are given to the inputs, so that the codes stay unsigned."""
    return byte_dot(GROUP_QUADS // codes.parts, codes.lowest, codes.highest, codes.centre)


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
    stretch = _GATHERING_GROUPS if described.grid and not VNNI else block_groups
    stretch_words = format_.unit_words * stretch // format_.unit_groups
    for_each_part = local_array(WordVec, stretch * parts)

    @helper
    def group_products(
        unit: Pointer[Any], turn: i64, group: i64, record: Pointer[u32], factors: Pointer[Any]
    ) -> Lanes:
        """For the group that comes `turn` stretches after `group`."""
        products = splat(IntVec, 0)
        for part in unroll(parts):
            partial = splat(IntVec, record[SUMS + part] if centre else 0)
            for step in unroll(part_quads):
                at = part * part_quads + step
                number = (turn * stretch + group) * GROUP_QUADS + at
                fetch_ahead(unit + turn * stretch_words, group * GROUP_QUADS + at)
                inputs = give_signs(unit, number, splat(WordVec, record[at]))
                partial = add(partial, prepare(codes(unit, number)), inputs)
                if step % run == run - 1:
                    products += widen(partial, factors[part])
                    partial = splat(IntVec, 0)
        return products

    @helper
    def add_block(unit: Pointer[Any], block: i64, inputs: Pointer[u32], total: Lanes) -> Lanes:
        first, factors = block * block_groups, for_each_part()
        if has_offset:
            shift = splat(FloatVec, -0.0)
            for part in unroll(block_groups * parts):
                record = cast(inputs, f32) + (first + part // parts) * ROUNDED_WORDS
                factor = to_float(part_offset(unit, first * parts + part))
                shift = fma(factor, record[SUMS + part % parts], shift)
            total = fma(offset(unit, block), shift, total)
            finish(total)
        scaled = splat(FloatVec, -0.0)
        for turn in span(0, block_groups // stretch, 1):
            start = first + turn * stretch
            for part in unroll(stretch * parts):  # together, since parts share most of this work
                factors[part] = splat(WordVec, part_scale(unit, start * parts + part))
            for group in unroll(stretch):
                codes_record = inputs + (start + group) * ROUNDED_WORDS
                products = group_products(
                    unit, turn, first + group, codes_record, factors + group * parts
                )
                scaled = fma(to_float(products), cast(codes_record, f32)[SCALE], scaled)
                finish(scaled)
        return fma(scale(unit, block), scaled, total)

    @helper
    def add_unit(unit: Pointer[Any], inputs: Pointer[u32], total: Lanes) -> Lanes:
        for block in unroll(blocks):
            total = add_block(unit, block, inputs, total)
        return total

    return add_unit


def _plain_adder(format_: Format) -> Callable[..., Any]:
    """Make ``add_unit(unit, inputs, total)``, for records of floats."""
    weights, fetch_ahead = weight_reader(format_), prefetcher(format_, GROUP_QUADS)

    @helper
    def add_unit(unit: Pointer[Any], inputs: Pointer[u32], total: Lanes) -> Lanes:
        even = odd = splat(FloatVec, -0.0)  # short sums keep the rounding error down
        for number in unroll(GROUP // QUAD):
            fetch_ahead(unit, number)
            (a, b, c, d), x = weights(unit, number), cast(inputs, f32) + number * QUAD
            even, odd = fma(c, x[2], fma(a, x[0], even)), fma(d, x[3], fma(b, x[1], odd))
            finish(even)  # lines that are read in order are fetched sooner
            finish(odd)
        return total + (even + odd)

    return add_unit


@variants(FORMATS)
def multiplier(format_: Format) -> CpuKernel:
    rounds, unit_words = format_.codes is not None, format_.unit_words
    add_unit = (_rounded_adder if rounds else _plain_adder)(format_)
    unit_records = format_.unit_groups * record_words(rounds)

    @CpuKernel
    def multiply(
        task: i64, tiles: Tiles, run: i64, inputs: Pointer[u32], bias: Floats, out: Floats
    ) -> None:
        """out: [rows]. A task owns `_STREAMS` runs of `run` rows, and a lane owns a row."""
        sums, row_words, start = _for_each_stream(), tiles.units * unit_words, task * _STREAMS * run
        for first_row in range(start, start + run, TILE_ROWS):
            streams = min((tiles.rows - first_row + run - 1) // run, _STREAMS)
            for stream in unroll(_STREAMS):
                sums[stream] = splat(FloatVec, 0)
            for unit in range(tiles.units):
                for stream in range(streams):
                    tile = cast(tiles.words + (first_row + stream * run) * row_words, WordVec)
                    records = inputs + unit * unit_records
                    sums[stream] = add_unit(tile + unit * unit_words, records, sums[stream])
            for stream in range(streams):
                write_tile(sums + stream, first_row + stream * run, tiles.rows, bias, out, 0)

    return multiply


def multiply(
    place: Place, format_: Format, tiles: Tiles, x: Floats, bias: Floats, out: Floats
) -> None:
    centre = _dot_for(format_.codes).centre if format_.codes else 0
    groups, recipe = tiles.units * format_.unit_groups, recipe_for(format_, True, 1, centre)
    records = make_records(place, x, 1, tiles.columns, groups, recipe)
    count, tile_bytes = -(-tiles.rows // TILE_ROWS), TILE_ROWS * tiles.units * format_.unit_bytes
    fewest_tasks = _TASKS_PER_THREAD * get_num_threads()
    task_tiles = min(_TASK_BYTES // max(tile_bytes, 1), count // fewest_tasks)
    run = max(task_tiles // _STREAMS, 1) * TILE_ROWS
    tasks, nanoseconds = -(-tiles.rows // (_STREAMS * run)), count * tile_bytes / 16
    multiplier(format_).launch(tasks, nanoseconds, tiles, run, records.words, bias, out)
