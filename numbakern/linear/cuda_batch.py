"""The product for several tokens on the GPU. `cuda_steps` has its arithmetic.

Where rows and tokens are too few to fill the GPU, the inputs are cut into *slices*. Each slice's
sums then go to scratch memory, and a last kernel adds them in order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.linear.cuda_records import make_records
from numbakern.linear.cuda_steps import BANDS, Step, step_for
from numbakern.linear.cuda_tiles import TILE_ROWS, unit_loader
from numbakern.linear.decoding import table_stager
from numbakern.linear.format import Format
from numbakern.linear.ggml_types import FORMATS, QUANTIZED
from numbakern.linear.records import Records, recipe_for, record_bytes, record_of, record_words
from numbakern.linear.tiles import Tiles
from numbakern.runtime.cuda.collectives import lane_number, warp_number
from numbakern.runtime.cuda.kernel import CudaKernel, cuda_kernel
from numbakern.runtime.cuda.ptx import (
    WARP,
    block_number,
    finish_copies,
    grid_thread,
    prefetch_span,
    shared_array,
    start_copy,
    sync_block,
    sync_warp,
    thread_number,
    wait_for_inputs,
)
from numbakern.runtime.cuda.tensor_cores import COLUMNS
from numbakern.runtime.kernel import variants_from
from numbakern.runtime.language import Pointer, cast, f32, helper, i32, i64, local_array, u8, u32
from numbakern.runtime.operands import (
    FLOAT32_CODE,
    Floats,
    floats,
    read_float_or_zero,
    write_float,
)
from numbakern.runtime.unrolling import span, unroll

#: A block has a thread for each of its rows.
_ROWS = 128
_FEW, _MANY, _FLOAT_SET = 16, 64, 32
#: For each size of set, the blocks whose registers fit a processor.
_RESIDENT = {_FEW: 4, _MANY: 3, _FLOAT_SET: 3}
#: How far ahead of its loads each tile is fetched into L2.
_AHEAD_BYTES = 1024
#: Words from one token's results to the next token's, which spreads them over the banks.
_RESULT_STRIDE = WARP + 4


class Cut(NamedTuple):
    """How a product is shared among blocks."""

    sets: u32
    slices: u32
    slice_units: i32


def _input_copier(step: Step, set_size: int, words: int) -> Callable[..., Any]:
    """Make ``copy_inputs(shared, records)``, by which a block starts to copy a step's records."""
    stride, count = step.stride, step.groups * set_size * words

    @helper
    def copy_inputs(shared: Pointer[u32], records: Pointer[u32]) -> None:
        for turn in unroll(-(-count // (4 * _ROWS))):
            word = u32(4 * (turn * _ROWS + thread_number()))
            if word < count:
                padding = word // u32(words) * (stride - words)
                start_copy(shared + u32(word + padding), records + word)

    return copy_inputs


@helper
def _write_eight_tokens(
    sums: Pointer[f32],
    staged: Pointer[f32],
    out: Floats,
    first: i64,
    rows: i64,
    tokens: i32,
    shift: f32,
) -> None:
    """A warp trades its sums through `staged`, so that each lane writes its own row."""
    lane = lane_number()
    own = staged + (2 * (lane & 3) * _RESULT_STRIDE + (lane >> 2))
    for at in unroll(4 * BANDS):
        own[(at & 1) * _RESULT_STRIDE + (at >> 1) * 8] = sums[at]
    sync_warp()
    for token in span(0, min(tokens, COLUMNS), 1):
        write_float(out, first + token * rows, staged[token * _RESULT_STRIDE + lane] + shift)
    sync_warp()


@variants_from(
    [
        *((format_, True, size) for format_ in QUANTIZED for size in (_FEW, _MANY)),
        *((format_, False, _FLOAT_SET) for format_ in FORMATS),
    ]
)
def multiplier(format_: Format, rounds: bool, set_size: int) -> CudaKernel:
    step, unit_words = step_for(format_, rounds, set_size), format_.unit_words
    groups, stride, unpack, add_group = step
    load_unit, stage_table = unit_loader(unit_words), table_stager(format_)
    copy_inputs = _input_copier(step, set_size, record_words(rounds))
    unit_groups, unit_steps = format_.unit_groups, format_.unit_groups // groups
    tile_words, step_words = unit_words * TILE_ROWS, groups * set_size * record_words(rounds)
    ahead = -(-_AHEAD_BYTES // (4 * tile_words))
    set_words, warp_words = set_size * stride, WARP * stride
    all_inputs = shared_array(u32, 2 * groups * set_words)
    all_weights = shared_array(u32, _ROWS * groups * stride)
    one_unit, one_set = local_array(u32, unit_words), local_array(f32, set_size)

    @helper
    def add_units(
        source: Pointer[u32],
        units: i32,
        records: Pointer[u32],
        weights: Pointer[u32],
        sums: Pointer[f32],
    ) -> None:
        """While a step is multiplied, the next one's records and weights are on their way."""
        row, unit, steps = i32(thread_number() & TILE_ROWS - 1), one_unit(), i32(units * unit_steps)
        copy_inputs(all_inputs(), records)
        load_unit(source, row, unit)
        turn = i32(1)  # a bit for each step of a unit: LLVM would make a counter a register index
        for number in span(0, steps, 1):
            for in_unit in unroll(unit_steps):
                if unit_steps == 1 or turn & 1 << in_unit:
                    for group in unroll(groups):
                        record = weights + (group * warp_words + lane_number() * stride)
                        unpack(unit, in_unit * groups + group, record)
            finish_copies()
            sync_block()
            following, records = i32(number + 1), records + step_words
            turn = i32(2 * turn if following & unit_steps - 1 else 1)
            if following < steps:
                copy_inputs(all_inputs() + (following & 1) * groups * set_words, records)
                if following & unit_steps - 1 == 0:
                    source = source + tile_words
                    load_unit(source, row, unit)
                    if row == 0 and following + ahead * unit_steps < steps:
                        prefetch_span(cast(source + ahead * tile_words, u8), 4 * tile_words)
            inputs = all_inputs() + (number & 1) * groups * set_words
            for group in span(0, groups, 1):
                add_group(weights + group * warp_words, inputs + group * set_words, sums)
            sync_warp()

    @cuda_kernel(_ROWS, _RESIDENT[set_size])
    def multiply(tiles: Tiles, records: Records, cut: Cut, bias: Floats, out: Floats) -> None:
        """out: [slices, tokens, rows]. A block owns `_ROWS` rows of one slice, for one set."""
        job, token_set = u32(u32(block_number()) // cut.sets), u32(block_number()) % cut.sets
        panel, slice_ = job // cut.slices, i64(job % cut.slices)
        row, first_token = i64(panel) * _ROWS + thread_number(), i64(token_set) * set_size
        first_unit = slice_ * cut.slice_units
        units = i32(min(tiles.units - first_unit, cut.slice_units))
        tile = min(row, tiles.rows - 1) // TILE_ROWS
        source = tiles.words + (tile * tiles.units + first_unit) * tile_words
        if row & TILE_ROWS - 1 == 0 and units:
            prefetch_span(cast(source, u8), 4 * tile_words * min(units, ahead + 1))
        stage_table()
        weights, sums = all_weights() + warp_number() * groups * warp_words, one_set()
        for at in unroll(set_size):
            sums[at] = f32(0)
        wait_for_inputs()
        if units:
            inputs = record_of(records, first_token, first_unit * unit_groups)
            add_units(source, units, inputs, weights, sums)
        shift = read_float_or_zero(bias, min(row, tiles.rows - 1))
        tokens = i32(records.tokens - first_token if row < tiles.rows else 0)
        first = (slice_ * records.tokens + first_token) * tiles.rows + row
        for eight in unroll(set_size // COLUMNS):
            own, start = sums + eight * 4 * BANDS, first + eight * COLUMNS * tiles.rows
            left = i32(tokens - eight * COLUMNS)
            _write_eight_tokens(own, cast(weights, f32), out, start, tiles.rows, left, shift)

    return multiply


@cuda_kernel(_ROWS)
def add_slices(
    sums: Pointer[f32], slices: i32, results: i32, rows: u32, bias: Floats, out: Floats
) -> None:
    """sums: [slices, results]. out: [results / rows, rows]. A thread owns a result."""
    wait_for_inputs()
    result, total = grid_thread(), f32(0)
    if result < results:
        for slice_ in range(slices):
            total += sums[slice_ * results + result]
        write_float(out, result, total + read_float_or_zero(bias, u32(result) % rows))


def _cut(place: Any, tiles: Tiles, tokens: int, set_size: int) -> tuple[Cut, int]:
    """The cut, and its blocks."""
    sets = -(-tokens // set_size)
    blocks, units = sets * -(-tiles.rows // _ROWS), max(tiles.units, 1)
    room = max(place.gpu.multiprocessors * _RESIDENT[set_size] // blocks, 1)
    slice_units = -(-units // room)
    slices = -(-units // slice_units)
    return Cut(sets, slices, slice_units), blocks * slices


def multiply(
    place: Any,
    format_: Format,
    rounds: bool,
    tiles: Tiles,
    x: Floats,
    tokens: int,
    bias: Floats,
    out: Floats,
) -> None:
    set_size = _FLOAT_SET if not rounds else _FEW if tokens <= 2 * _FEW else _MANY
    (cut, blocks), results = _cut(place, tiles, tokens, set_size), tokens * tiles.rows
    groups, recipe = tiles.units * format_.unit_groups, recipe_for(format_, rounds, set_size)
    sum_bytes = 4 * cut.slices * results if cut.slices > 1 else 0
    words, sums = place.scratch(record_bytes(tokens, groups, recipe), sum_bytes)
    records, kernel = Records(words, tokens, groups, recipe), multiplier(format_, rounds, set_size)
    make_records(place, x, tiles.columns, records)
    if cut.slices == 1:
        kernel.launch(place, blocks, tiles, records, cut, bias, out)
        return
    kernel.launch(place, blocks, tiles, records, cut, floats(None), Floats(sums, FLOAT32_CODE))
    add_slices.launch(place, -(-results // _ROWS), sums, cut.slices, results, tiles.rows, bias, out)
