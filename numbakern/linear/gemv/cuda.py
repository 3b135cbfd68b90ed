"""The product for one token on the GPU. Weights are decoded in registers, as they stream past."""

from collections.abc import Callable
from typing import Any

from numbakern.linear.cuda_records import make_records
from numbakern.linear.cuda_tiles import TILE_ROWS, unit_loader
from numbakern.linear.decoding import decoder_of, table_stager, weight_reader
from numbakern.linear.format import GROUP_QUADS, QUAD, Format
from numbakern.linear.ggml_types import FORMATS
from numbakern.linear.records import (
    ROUNDED_WORDS,
    SCALE,
    Records,
    recipe_for,
    record_bytes,
    record_words,
)
from numbakern.linear.tiles import Tiles
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8, u32

_MOST_WARPS = 8
#: The blocks that share a processor, which bounds their registers.
_RESIDENT = 5
#: The units that a warp works on side by side.
_SLICES = nl.WARP // TILE_ROWS
#: With this many words between them, their records lie in different banks.
_GAP = 4
#: Weights fetched into L2 while the records are still being made.
_HEAD_START_BYTES = 4 << 20

_partials = nl.shared_array(f32, _MOST_WARPS * TILE_ROWS)


def _rounded_adder(format_: Any) -> Callable[..., Any]:
    """Make ``add_unit(unit, inputs, total)``, for rounded records."""
    described, decoder = format_.codes, decoder_of(format_)
    codes, scale, offset = decoder.signed_codes, decoder.scale, decoder.offset
    part_scale, part_offset, parts = described.part_scale, described.part_offset, described.parts
    has_centre, has_offset = described.centre > 0, described.offset is not None
    blocks, block_groups = format_.unit_blocks, format_.block_groups

    @nl.device_function
    def dot(unit: Pointer[u32], group: i64, record: Pointer[u32], starts: Any) -> i32:
        total = products = i32(0)
        for half in nl.unroll(2):
            x = nl.load_4_words(record + 4 * half)
            if half < parts:
                products = i32(starts[half] if has_centre else 0)
            for i in nl.unroll(4):
                products = nl.dp4a(codes(unit, group * GROUP_QUADS + 4 * half + i), x[i], products)
            if half == 1 or parts == 2:
                total = i32(total + products * part_scale(unit, (2 * group + half) * parts >> 1))
        return total

    @nl.device_function
    def add_unit(unit: Pointer[u32], inputs: Pointer[u32], total: f32) -> f32:
        for block in nl.unroll(blocks):
            scaled = shift = f32(-0.0)
            for in_block in nl.unroll(block_groups):
                group = block * block_groups + in_block
                record = inputs + group * ROUNDED_WORDS
                x_scale, first, second, _ = nl.load_4_words(record + SCALE)
                products = nl.to_float(dot(unit, group, record, (first, second)))
                scaled = nl.fma(products, nl.word_to_float(x_scale), scaled)
                for part in nl.unroll(parts):
                    factor = nl.to_float(part_offset(unit, group * parts + part))
                    shift = nl.fma(factor, nl.word_to_float(second if part else first), shift)
            total = nl.fma(scale(unit, block), scaled, total)
            if has_offset:
                total = nl.fma(offset(unit, block), shift, total)
        return total

    return add_unit


def _plain_adder(format_: Format) -> Callable[..., Any]:
    """Make ``add_unit(unit, inputs, total)``, for records of floats."""
    weights = weight_reader(format_)

    @nl.device_function
    def add_unit(unit: Pointer[u32], inputs: Pointer[u32], total: f32) -> f32:
        part = f32(0)  # short sums keep the rounding error down
        for number in nl.unroll(GROUP_QUADS):
            quad, x = weights(unit, number), nl.load_4_words(inputs + number * QUAD)
            for i in nl.unroll(QUAD):
                part = nl.fma(quad[i], nl.word_to_float(x[i]), part)
        return total + part

    return add_unit


def _warps_for(format_: Format) -> int:
    """Long blocks need the registers that fewer warps leave."""
    return _MOST_WARPS if format_.block_groups <= 1 else _MOST_WARPS // 2


def _units_at_once(format_: Format) -> int:
    """Small units are loaded two at a time, to keep memory busy."""
    return 2 if format_.unit_words <= 10 else 1


def _round_loader(unit_words: int, unit_records: int, at_once: int) -> Callable[..., Any]:
    """Make ``load_round(source, inputs, first, units, words, staged)``.

    Eight lanes ask for their next units and for those units' records, and wait once for all.
    """
    load_unit, (turns, rest) = unit_loader(unit_words), divmod(unit_records, 4 * TILE_ROWS)

    @nl.device_function
    def unit_at(first: i32, step: i64, units: i32) -> i64:
        return i64(min(i32(first + step * _SLICES), i32(units - 1)))

    @nl.device_function
    def load_round(
        source: Pointer[u32],
        inputs: Pointer[u32],
        first: i32,
        units: i32,
        words: Pointer[u32],
        staged: Pointer[u32],
    ) -> None:
        row = i32(nl.thread_index() & TILE_ROWS - 1)
        for step in nl.unroll(at_once):
            unit = source + unit_at(first, step, units) * unit_words * TILE_ROWS
            load_unit(unit, row, words + step * unit_words)
        nl.sync_warp()  # placed here, it also keeps the assembler from moving a load past the wait
        for step in nl.unroll(at_once):
            target = staged + 4 * row + step * _SLICES * (unit_records + _GAP)
            records = inputs + unit_at(first, step, units) * unit_records + 4 * row
            for turn in nl.unroll(turns + 1):
                if turn < turns or (rest and 4 * row < rest):
                    nl.copy_async(
                        target + turn * 4 * TILE_ROWS, records + turn * 4 * TILE_ROWS, True
                    )
        nl.wait_for_copies()
        nl.sync_warp()

    return load_round


@jit.variants(FORMATS)
def multiplier(format_: Format) -> jit.CudaKernel:
    rounds, unit_words = format_.codes is not None, format_.unit_words
    add_unit = (_rounded_adder if rounds else _plain_adder)(format_)
    unit_records, at_once = format_.unit_groups * record_words(rounds), _units_at_once(format_)
    load_round = _round_loader(unit_words, unit_records, at_once)
    stage_table = table_stager(format_)
    warps, record_stride = _warps_for(format_), unit_records + _GAP
    some_units = nl.local_array(u32, at_once * unit_words)
    all_records = nl.shared_array(u32, warps * _SLICES * at_once * record_stride)

    @jit.cuda_kernel(warps * nl.WARP, _RESIDENT)
    def multiply(
        tiles: Tiles, inputs: Pointer[u32], head_start: i32, bias: nl.Floats, out: nl.Floats
    ) -> None:
        """out: [rows]. A block owns a tile.

        A lane owns a row, and each eight lanes take every so-manyth unit of it.
        """
        source = tiles.words + nl.block_index() * tiles.units * unit_words * TILE_ROWS
        if nl.thread_index() == 0 and head_start:
            nl.prefetch_span(nl.cast(source, u8), head_start)
        stage_table()
        row, slice_, units = (
            nl.lane_index() % TILE_ROWS,
            nl.lane_index() // TILE_ROWS,
            i32(tiles.units),
        )
        first, words, total = i32(nl.warp_index() * _SLICES * at_once), some_units(), f32(0)
        staged = all_records() + (first + slice_) * record_stride
        nl.wait_for_inputs()
        for start in nl.span(first, units, nl.block_size() // TILE_ROWS * at_once):
            load_round(source, inputs, i32(start + slice_), units, words, staged)
            for step in nl.unroll(at_once):
                records = staged + step * _SLICES * record_stride
                added = add_unit(words + step * unit_words, records, total)
                total = added if i32(start + slice_ + step * _SLICES) < units else total
        total = nl.warp_sum(total, TILE_ROWS, nl.WARP)
        if nl.lane_index() < TILE_ROWS:
            _partials()[nl.warp_index() * TILE_ROWS + row] = total
        nl.sync_block()
        out_row = nl.block_index() * TILE_ROWS + row
        if nl.thread_index() < TILE_ROWS and out_row < tiles.rows:
            total = f32(0)
            for at in nl.span(row, nl.block_size() // _SLICES, TILE_ROWS):
                total += _partials()[at]
            nl.write_float(out, out_row, total + nl.read_float_or_zero(bias, out_row))

    return multiply


def multiply(
    context: Any, format_: Format, tiles: Tiles, x: nl.Floats, bias: nl.Floats, out: nl.Floats
) -> None:
    recipe = recipe_for(format_, True, 1, format_.codes.centre if format_.codes else 0)
    groups, count = tiles.units * format_.unit_groups, nl.ceil_div(tiles.rows, TILE_ROWS)
    (inputs,) = context.scratch(record_bytes(1, groups, recipe))
    make_records(context, x, tiles.columns, Records(inputs, 1, groups, recipe))
    useful = -(-tiles.units // (_SLICES * _units_at_once(format_)))
    threads = max(min(useful, _warps_for(format_)), 1) * nl.WARP
    tile_bytes = 4 * TILE_ROWS * tiles.units * format_.unit_words
    head_start = min(_HEAD_START_BYTES // count & -512, tile_bytes)
    context.launch(
        multiplier(format_), count, tiles, inputs, head_start, bias, out, threads=threads
    )
