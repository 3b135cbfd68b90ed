"""The matrix product on the GPU."""

from collections.abc import Callable
from typing import Any

from numbakern.linear.cuda_tiles import PIECE, TILE_ROWS
from numbakern.linear.format import GROUP, GROUP_QUADS, QUAD, Format, no_offset, offset_adder
from numbakern.linear.records import (
    PRODUCTS,
    ROUNDED_WORDS,
    SCALE,
    SCALED_FRONT,
    SET_SIZES,
    Records,
    record_of,
    record_words,
    scale_for,
)
from numbakern.linear.tiles import Tiles
from numbakern.runtime.cuda.collectives import (
    lane_number,
    warp_count,
    warp_max_by_shuffles,
    warp_number,
    warp_sum,
)
from numbakern.runtime.cuda.kernel import CudaKernel, cuda_kernel
from numbakern.runtime.cuda.ptx import (
    WARP,
    block_number,
    block_size,
    dp4a,
    grid_thread,
    load_2_words,
    load_4_words,
    permute,
    prefetch_span,
    round_to_int,
    shared_array,
    store_4_words,
    stream_4_words,
    sync_block,
    thread_number,
    wait_for_inputs,
)
from numbakern.runtime.kernel import variants_from
from numbakern.runtime.language import (
    Pointer,
    address_of,
    cast,
    f32,
    float_bits,
    fma,
    helper,
    i32,
    i64,
    local_array,
    to_float,
    u8,
    u32,
    word_to_float,
)
from numbakern.runtime.operands import Floats, read_float, write_float
from numbakern.runtime.unrolling import unroll

_RECORD_THREADS = 128
_MOST_WARPS = 4
#: The units that a warp works on side by side.
_SLICES = WARP // TILE_ROWS
#: A lane loads about this many words before it uses any.
_WORDS_IN_FLIGHT = 36
#: Enough warps on each processor to keep memory busy, and few enough to all be running.
_WARPS_PER_PROCESSOR = 20
#: Weights fetched into L2 while the records are still being made.
_HEAD_START_BYTES = 8 << 20

_one_quad, _one_set = local_array(f32, QUAD), local_array(f32, max(SET_SIZES))
_partials = shared_array(f32, _MOST_WARPS * max(SET_SIZES) * TILE_ROWS)


@cuda_kernel(_RECORD_THREADS)
def make_records(x: Floats, columns: i64, records: Records, token_blocks: i32) -> None:
    """x: [tokens, columns]. `token_blocks` blocks own a token, and a thread owns four inputs."""
    token = i64(u32(block_number()) // u32(token_blocks))
    number = grid_thread() - token * token_blocks * _RECORD_THREADS
    group, in_group, values = number >> 3, number & GROUP_QUADS - 1, _one_quad()
    record = record_of(records, token, group)
    wait_for_inputs()
    peak = i32(0)
    for i in unroll(QUAD):
        is_present = (number * QUAD + i < columns) & (token < records.tokens)
        values[i] = read_float(x, token * columns + number * QUAD + i) if is_present else f32(0)
    for i in unroll(QUAD):
        peak = max(peak, i32(float_bits(values[i]) & 0x7FFFFFFF))
    scale, inverse = scale_for(warp_max_by_shuffles(peak, 1, GROUP_QUADS))
    low = permute(round_to_int(values[0] * inverse), round_to_int(values[1] * inverse), 0x40)
    high = permute(round_to_int(values[2] * inverse), round_to_int(values[3] * inverse), 0x40)
    codes = permute(low, high, 0x5410)
    half_sum = warp_count(dp4a(codes, 0x01010101, 0), 1, GROUP_QUADS // 2)
    code_sum = warp_count(half_sum, GROUP_QUADS // 2, GROUP_QUADS)
    if group >= records.groups:
        return
    if not records.rounds:
        store_4_words(record + in_group * QUAD, load_4_words(values))
        return
    record[in_group] = codes
    if in_group == 0:
        whole = float_bits(scale * to_float(code_sum))
        front = float_bits(scale * to_float(half_sum))
        store_4_words(record + SCALE, (float_bits(scale), whole, front, code_sum))


def _rounded_adder(format_: Any, set_size: int) -> Callable[..., Any]:
    """Make ``add_unit(unit, inputs, totals)``, for rounded records."""
    quad, _, _, scale, offset, part_scale, _, parts = format_.codes
    blocks, block_groups = format_.unit_blocks, format_.block_groups
    add_offsets, has_offset = offset_adder(format_.codes), offset is not no_offset

    @helper
    def dot(unit: Pointer[u32], group: i64, record: Pointer[u32]) -> i32:
        total = products = i32(0)
        for half in unroll(2):
            x = load_4_words(record + 4 * half)
            for i in unroll(4):
                products = dp4a(quad(unit, group * GROUP_QUADS + 4 * half + i), x[i], products)
            if half == 1 or parts == 2:
                factor = part_scale(unit, (2 * group + half) * parts >> 1)
                total, products = i32(total + products * factor), i32(0)
        return total

    @helper
    def add_unit(unit: Pointer[u32], inputs: Pointer[u32], totals: Pointer[f32]) -> None:
        scaled, shifted = _one_set(), _one_set()
        for block in unroll(blocks):
            for token in unroll(set_size):
                scaled[token] = shifted[token] = f32(0)
            for in_block in unroll(block_groups):
                group = block * block_groups + in_block
                for token in unroll(set_size):
                    record = inputs + (group * set_size + token) * ROUNDED_WORDS
                    x_scale, x_sum = load_2_words(record + SCALE)
                    products = to_float(dot(unit, group, record))
                    scaled[token] = fma(products, word_to_float(x_scale), scaled[token])
                    front = cast(record, f32)[SCALED_FRONT]
                    shifted[token] = add_offsets(
                        unit, group, word_to_float(x_sum), front, shifted[token]
                    )
            for token in unroll(set_size):
                totals[token] = fma(scale(unit, block), scaled[token], totals[token])
                if has_offset:
                    totals[token] = fma(offset(unit, block), shifted[token], totals[token])

    return add_unit


def _precise_adder(format_: Format, set_size: int) -> Callable[..., Any]:
    """Make ``add_unit(unit, inputs, totals)``, for records of floats."""
    weights, groups = format_.weights, format_.unit_groups

    @helper
    def add_unit(unit: Pointer[u32], inputs: Pointer[u32], totals: Pointer[f32]) -> None:
        for group in unroll(groups):
            for token in unroll(set_size):
                record, part = inputs + (group * set_size + token) * GROUP, f32(0)
                for number in unroll(GROUP_QUADS):
                    quad = weights(unit, group * GROUP_QUADS + number)
                    x = load_4_words(record + number * QUAD)
                    for i in unroll(QUAD):
                        part = fma(quad[i], word_to_float(x[i]), part)
                totals[token] += part  # short sums keep the rounding error down

    return add_unit


def _units_at_once(format_: Format) -> int:
    return max(_WORDS_IN_FLIGHT // format_.unit_words, 1)


@variants_from(PRODUCTS)
def multiplier(format_: Format, rounds: bool, set_size: int) -> CudaKernel:
    add_unit = (_rounded_adder if rounds else _precise_adder)(format_, set_size)
    unit_words = format_.unit_words
    groups = format_.unit_groups
    at_once = _units_at_once(format_)
    set_words, pieces = set_size * record_words(rounds), unit_words // PIECE
    some_units = local_array(u32, at_once * unit_words)

    @helper
    def load_unit(source: Pointer[u32], row: i32, words: Pointer[u32]) -> None:
        for piece in unroll(pieces):
            loaded = stream_4_words(address_of(source + (piece * TILE_ROWS + row) * PIECE))
            for i in unroll(PIECE):
                words[piece * PIECE + i] = loaded[i]
        for single in unroll(unit_words - pieces * PIECE):
            words[pieces * PIECE + single] = source[(pieces * PIECE + single) * TILE_ROWS + row]

    @cuda_kernel(_MOST_WARPS * WARP, _WARPS_PER_PROCESSOR // _MOST_WARPS)
    def multiply(
        tiles: Tiles, records: Records, sets: u32, head_start: i32, bias: Floats, out: Floats
    ) -> None:
        """out: [tokens, rows]. A block owns a tile and a set of tokens.

        A lane owns a row, and each eight lanes take every so-manyth unit of it.
        """
        tile = i64(u32(block_number()) // sets)
        first_token = i64(u32(block_number()) % sets) * set_size
        source = tiles.words + tile * tiles.units * unit_words * TILE_ROWS
        if thread_number() == 0 and head_start:
            prefetch_span(cast(source, u8), head_start)
        row, stride = i32(thread_number() & TILE_ROWS - 1), i32(block_size() // TILE_ROWS)
        inputs, words, totals = record_of(records, first_token, 0), some_units(), _one_set()
        for token in unroll(set_size):
            totals[token] = f32(0)
        wait_for_inputs()
        unit = i64(thread_number() // TILE_ROWS)
        while unit < tiles.units:
            for step in unroll(at_once):
                clamped = min(unit + step * stride, tiles.units - 1)
                load_unit(source + clamped * unit_words * TILE_ROWS, row, words + step * unit_words)
            for step in unroll(at_once):
                if step == 0 or unit < tiles.units:
                    add_unit(words + step * unit_words, inputs + unit * groups * set_words, totals)
                unit += stride
        for token in unroll(set_size):
            part = warp_sum(totals[token], TILE_ROWS, WARP)
            if lane_number() < TILE_ROWS:
                _partials()[(warp_number() * set_size + token) * TILE_ROWS + row] = part
        sync_block()
        token, out_row = first_token + thread_number() // TILE_ROWS, tile * TILE_ROWS + row
        if (
            thread_number() < set_size * TILE_ROWS
            and token < records.tokens
            and out_row < tiles.rows
        ):
            result = f32(0)
            for warp in range(block_size() // WARP):
                result += _partials()[warp * set_size * TILE_ROWS + thread_number()]
            shift = read_float(bias, out_row) if address_of(bias.data) else f32(0)
            write_float(out, token * tiles.rows + out_row, result + shift)

    return multiply


def multiply(
    place: Any,
    format_: Format,
    tiles: Tiles,
    x: Floats,
    records: Records,
    bias: Floats,
    out: Floats,
) -> None:
    sets, count = -(-records.tokens // records.set_size), -(-tiles.rows // TILE_ROWS)
    token_blocks = -(-records.groups * GROUP_QUADS // _RECORD_THREADS)
    record_blocks = sets * records.set_size * token_blocks
    make_records.launch(place, record_blocks, x, tiles.columns, records, token_blocks)
    # The number of warps fixes the order of the sum, so it must not depend on the tokens.
    useful = -(-tiles.units // (_SLICES * _units_at_once(format_)))
    warps = max(
        min(place.gpu.multiprocessors * _WARPS_PER_PROCESSOR // count, useful, _MOST_WARPS), 1
    )
    tile_bytes = 4 * TILE_ROWS * tiles.units * format_.unit_words
    head_start = min(_HEAD_START_BYTES // count & -512, tile_bytes) if sets == 1 else 0
    kernel = multiplier(format_, bool(records.rounds), records.set_size)
    kernel.launch(
        place, count * sets, tiles, records, sets, head_start, bias, out, threads=warps * WARP
    )
