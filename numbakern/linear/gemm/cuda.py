"""The product for several tokens on the GPU. `cuda_step` introduces its arithmetic.

Where rows and tokens are too few to fill the GPU, the inputs are cut into *slices*. Each slice's
sums then go to scratch memory, and a last kernel adds them in order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.linear.cuda_forms import CODES, FLOATS, HALVES, Form, form_for, laps_in_a_slice
from numbakern.linear.cuda_records import make_half_records, make_records
from numbakern.linear.cuda_step import BANDS, Step, quad_gap
from numbakern.linear.cuda_tiles import TILE_ROWS, staged_words, unit_stager
from numbakern.linear.decoding import table_stager
from numbakern.linear.format import Format
from numbakern.linear.ggml_types import FORMATS, QUANTIZED
from numbakern.linear.records import Records, recipe_for
from numbakern.linear.tiles import Tiles
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32

#: A block has a thread for each of its rows.
_ROWS = 128
_TILES = nl.WARP // TILE_ROWS
#: Words from one token's results to the next token's, which spreads them over the banks.
_RESULT_STRIDE = nl.WARP + 4
_SUMS_IN_FLIGHT = 16
_some_sums = nl.local_array(f32, _SUMS_IN_FLIGHT)
#: Precise steps are long, so that unrolling them would only slow the compiler.
_in_a_loop = nl.device_function(lambda count: nl.span(0, count, 1))


class Cut(NamedTuple):
    """How a product is shared among blocks."""

    sets: u32
    slices: u32
    slice_units: i32


def _record_copier(words: int) -> Callable[..., Any]:
    """Make ``copy_records(shared, records)``, by which a block starts to copy that many words."""
    turns, rest = divmod(words, 4 * _ROWS)

    @nl.device_function
    def copy_records(shared: Pointer[u32], records: Pointer[u32]) -> None:
        own = i32(4 * nl.thread_index())
        for turn in nl.unroll(turns + 1):
            if turn < turns or (rest and own < rest):
                nl.copy_async(shared + own + turn * 4 * _ROWS, records + own + turn * 4 * _ROWS)

    return copy_records


def _units_adder(format_: Format, form: Form, step: Step) -> Callable[..., Any]:
    """Make ``add_units(source, units, records, staged, sums)``, which gives the row's level."""
    groups, unit_groups, lap_units = form.step_groups, format_.unit_groups, form.lap_units(format_)
    fragment_words, shared_words, unpack, add_group, raise_level, _ = step
    lap_steps, set_words = lap_units * unit_groups // groups, form.set_size * form.record_words
    tile_words, staged_tile = format_.unit_words * TILE_ROWS, staged_words(format_)
    stage_unit, copy_records = unit_stager(format_.unit_words), _record_copier(groups * set_words)
    both_buffers = nl.shared_array(u32, 2 * groups * set_words)
    all_shared = nl.shared_array(u32, _ROWS // nl.WARP * groups * shared_words or 1)
    some_fragments = nl.local_array(u32, groups * fragment_words)
    each_step = _in_a_loop if form is FLOATS else nl.unroll

    @nl.device_function
    def copy_lap(source: Pointer[u32], left: i32, staged: Pointer[u32]) -> None:
        """Past the end, a unit is repeated. It meets records of zeros."""
        tile, row = nl.lane_index() // TILE_ROWS, i32(nl.thread_index() & TILE_ROWS - 1)
        own = staged + tile * staged_tile
        for number in nl.unroll(lap_units):
            unit = source + number * tile_words if number == 0 or number < left else source
            stage_unit(unit, row, own + number * _TILES * staged_tile)

    @nl.device_function
    def add_units(
        source: Pointer[u32],
        left: i32,
        records: Pointer[u32],
        staged: Pointer[u32],
        sums: Pointer[f32],
    ) -> i32:
        """While a step is multiplied, the next one's records and weights are on their way."""
        fragments, buffer, level = some_fragments(), i32(0), i32(0)
        shared = all_shared() + nl.warp_index() * groups * shared_words
        copy_lap(source, left, staged)
        copy_records(both_buffers(), records)
        while left > 0:
            source, left = source + lap_units * tile_words, i32(left - lap_units)
            for in_lap in each_step(lap_steps):
                nl.wait_for_copies()
                nl.sync_block()
                inputs, records = both_buffers() + buffer, records + groups * set_words
                buffer, is_last = i32(groups * set_words - buffer), in_lap == lap_steps - 1
                if left > 0 or not is_last:
                    copy_records(both_buffers() + buffer, records)
                if in_lap == 0:
                    level = raise_level(staged, level, sums)
                for number in nl.unroll(groups):
                    unit, group = divmod(u32(in_lap * groups + number), u32(unit_groups))
                    units = staged + unit * _TILES * staged_tile
                    own = fragments + number * fragment_words
                    unpack(units, i64(group), level, own, shared + number * shared_words)
                nl.sync_warp()
                if left > 0 and is_last:
                    copy_lap(source, left, staged)
                for number in nl.unroll(groups):
                    own, first = fragments + number * fragment_words, inputs + number * set_words
                    add_group(own, shared + number * shared_words, first, sums)
        return level

    return add_units


@nl.device_function
def _write_eight_columns(
    sums: Pointer[f32],
    staged: Pointer[f32],
    repeats: i64,
    out: nl.Floats,
    first: i64,
    rows: i64,
    tokens: i32,
    shift: f32,
) -> None:
    """A warp trades its sums through `staged`, so that each lane writes its own row."""
    lane = nl.lane_index()
    own = staged + (2 * (lane & 3) * _RESULT_STRIDE + (lane >> 2))
    for at in nl.unroll(4 * BANDS):
        own[(at & 1) * _RESULT_STRIDE + (at >> 1) * 8] = sums[at]
    nl.sync_warp()
    for token in nl.span(0, min(tokens, nl.MMA_COLUMNS // repeats), 1):
        total = staged[token * repeats * _RESULT_STRIDE + lane]
        nl.write_float(out, first + token * rows, total + shift)
    nl.sync_warp()


@jit.variants_from(
    [
        *((format_, form) for format_ in QUANTIZED for form in (*CODES, HALVES)),
        *((format_, FLOATS) for format_ in FORMATS),
    ]
)
def multiplier(format_: Format, form: Form) -> jit.CudaKernel:
    step, stage_table = form.make_step(format_, form.set_size), table_stager(format_)
    add_units, finish = _units_adder(format_, form, step), step.finish
    warp_words = form.lap_units(format_) * _TILES * staged_words(format_)
    set_size, columns = form.set_size, max(form.set_size, nl.MMA_COLUMNS)
    tile_words, unit_groups = format_.unit_words * TILE_ROWS, format_.unit_groups
    record_words, one_set = form.record_words, nl.local_array(f32, columns)
    all_weights = nl.shared_array(u32, _ROWS // nl.WARP * warp_words)

    @jit.cuda_kernel(_ROWS, form.resident)
    def multiply(
        tiles: Tiles,
        records: Records,
        divisors: Pointer[f32],
        cut: Cut,
        bias: nl.Floats,
        out: nl.Floats,
    ) -> None:
        """out: [slices, tokens, rows]. A block owns `_ROWS` rows of one slice, for one set.

        divisors: [tokens], padded to whole sets. Only records of halves have them.
        """
        job, token_set = u32(u32(nl.block_index()) // cut.sets), u32(nl.block_index()) % cut.sets
        panel, slice_ = job // cut.slices, i64(job % cut.slices)
        row, first_token = i64(panel) * _ROWS + nl.thread_index(), i64(token_set) * set_size
        first_unit = slice_ * cut.slice_units
        units = i32(min(tiles.units - first_unit, cut.slice_units))
        tile = min(row, tiles.rows - 1) // TILE_ROWS
        source = tiles.words + (tile * tiles.units + first_unit) * tile_words
        first_record = first_token * records.groups + first_unit * unit_groups * set_size
        stage_table()
        weights, sums = all_weights() + nl.warp_index() * warp_words, one_set()
        for at in nl.unroll(columns):
            sums[at] = f32(0)
        nl.wait_for_inputs()
        if units:
            inputs = records.words + first_record * record_words
            finish(add_units(source, units, inputs, weights, sums), divisors + first_token, sums)
        shift, staged = nl.read_float_or_zero(bias, min(row, tiles.rows - 1)), nl.cast(weights, f32)
        tokens = i32(records.tokens - first_token if row < tiles.rows else 0)
        first = (slice_ * records.tokens + first_token) * tiles.rows + row
        for eight in nl.unroll(columns // nl.MMA_COLUMNS):
            own, start = sums + eight * 4 * BANDS, first + eight * nl.MMA_COLUMNS * tiles.rows
            left, repeats = i32(tokens - eight * nl.MMA_COLUMNS), columns // set_size
            _write_eight_columns(own, staged, repeats, out, start, tiles.rows, left, shift)

    return multiply


@jit.cuda_kernel(_ROWS)
def add_slices(
    sums: Pointer[f32], slices: i32, results: i32, rows: u32, bias: nl.Floats, out: nl.Floats
) -> None:
    """sums: [slices, results]. out: [results / rows, rows]. A thread owns a result."""
    nl.wait_for_inputs()
    result, total, values = nl.grid_thread(), f32(0), _some_sums()
    if result < results:
        for first in nl.span(0, slices, _SUMS_IN_FLIGHT):
            for i in nl.unroll(_SUMS_IN_FLIGHT):
                at = u32((first + i) * results + result)
                values[i] = sums[at] if i32(slices - first) > i else f32(0)
            for i in nl.unroll(_SUMS_IN_FLIGHT):
                total += values[i]
        nl.write_float(out, result, total + nl.read_float_or_zero(bias, u32(result) % rows))


def multiply(
    context: Any,
    format_: Format,
    rounds: bool,
    tiles: Tiles,
    x: nl.Floats,
    tokens: int,
    bias: nl.Floats,
    out: nl.Floats,
) -> None:
    form, results = form_for(rounds, tokens), tokens * tiles.rows
    sets, lap_units = nl.ceil_div(tokens, form.set_size), form.lap_units(format_)
    blocks, laps = sets * nl.ceil_div(tiles.rows, _ROWS), nl.ceil_div(tiles.units, lap_units)
    lap_inputs, processors = lap_units * format_.unit_weights, context.gpu.multiprocessors
    slice_laps = laps_in_a_slice(processors, form.resident, blocks, laps or 1, lap_inputs)
    slices = nl.ceil_div(laps, slice_laps) or 1
    cut, blocks = Cut(sets, slices, slice_laps * lap_units), blocks * slices
    groups, padded = laps * lap_units * format_.unit_groups, sets * form.set_size
    words, divisors, sums = context.scratch(
        4 * padded * groups * form.record_words,
        4 * padded,
        4 * slices * results if slices > 1 else 0,
    )
    centre = format_.codes.centre if format_.codes else 0
    records = Records(words, tokens, groups, recipe_for(format_, rounds, form.set_size, centre))
    if form is HALVES:
        make_half_records(context, x, tiles.columns, records, quad_gap(format_), divisors)
    else:
        make_records(context, x, tiles.columns, records)
    kernel = multiplier(format_, form)
    if slices == 1:
        context.launch(kernel, blocks, tiles, records, divisors, cut, bias, out)
        return
    partial = nl.Floats(sums, nl.FLOAT32_CODE)
    context.launch(kernel, blocks, tiles, records, divisors, cut, nl.floats(None), partial)
    context.launch(
        add_slices, nl.ceil_div(results, _ROWS), sums, slices, results, tiles.rows, bias, out
    )
