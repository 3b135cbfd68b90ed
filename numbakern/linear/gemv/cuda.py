"""GEMV on the GPU, with `dp4a`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.linear import activations
from numbakern.linear.activations import INT8_WORDS, SCALE, Activations, Layout
from numbakern.linear.activations.cuda import prepare_activations
from numbakern.linear.formats import GROUP_QUADS, QUAD, WORD_BYTES, Format
from numbakern.linear.formats.decoding import decoder_of, make_read_weights, make_stage_table
from numbakern.linear.formats.ggml import FORMATS
from numbakern.linear.repack import Tiles
from numbakern.linear.repack.cuda import COPY_WORDS, TILE_ROWS, make_load_unit
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8, u32

_MOST_WARPS = 8
#: The thread blocks that share an SM, which bounds their registers.
_BLOCKS_PER_SM = 5
#: The units that a warp works on side by side.
_WARP_UNITS = nl.WARP // TILE_ROWS
#: With this many words between them, their staged activations lie in different banks.
_PADDING = 4
#: The words that eight lanes copy at once.
_LINE = TILE_ROWS * COPY_WORDS
#: Weights fetched into L2 while the activations are still being quantized.
_PREFETCH_BYTES, _PREFETCH_MULTIPLE = 4 << 20, 512
#: A unit is small up to this size.
_SMALL_UNIT_WORDS = 10

_partials = nl.shared_array(f32, _MOST_WARPS * TILE_ROWS)


class Choices(NamedTuple):
    """The experts that one token chose, of one stack or of two that are alike."""

    ids: nl.Integers  # absent for a single matrix
    k: u32
    experts: i32
    expert_tiles: u32
    expert_words: i64
    #: From the first stack's tiles to the second's.
    second_words: i64
    second_bias: nl.Floats


_ONE_MATRIX = Choices(nl.IN_ORDER, 0, 0, 0, 0, 0, nl.floats(None))


@nl.device_function
def _find_choice(choices: Choices) -> tuple[i64, i64, i64, i64]:
    """This thread block's row of out, its choice, that choice's expert, and its tile there."""
    if not nl.address_of(choices.ids.data):
        return i64(0), i64(0), i64(0), i64(nl.block_index())
    product, tile = divmod(u32(nl.block_index()), choices.expert_tiles)
    choice = i64(product) - (i64(choices.k) if product >= choices.k else 0)
    return i64(product), choice, nl.read_integer(choices.ids, choice), i64(tile)


def _make_add_int8_unit(format_: Any) -> Callable[..., Any]:
    """Make ``add_unit(unit, inputs, total)``, for int8 activations."""
    spec, decoder = format_.codes, decoder_of(format_)
    codes, scale, offset = decoder.signed_codes, decoder.scale, decoder.offset
    integer_scale, part_offset, parts = decoder.integer_scale, spec.part_offset, spec.parts
    part_factor, has_float_parts = decoder.part_factor, spec.part_bits_to_float is not None
    has_centre, has_offset = spec.centre > 0, spec.offset is not None
    blocks, block_groups = format_.unit_blocks, format_.block_groups

    @nl.device_function
    def dot(unit: Pointer[u32], group: i64, x_group: Pointer[u32], starts: Any) -> f32:
        total, products, weighed = i32(0), i32(0), f32(-0.0)
        for half in nl.unroll(2):
            x = nl.load_4_words(x_group + 4 * half)
            if half < parts:
                products = i32(starts[half] if has_centre else 0)
            for i in nl.unroll(4):
                products = nl.dp4a(codes(unit, group * GROUP_QUADS + 4 * half + i), x[i], products)
            if half == 1 or parts == 2:
                part = (2 * group + half) * parts >> 1
                total = i32(total + products * integer_scale(unit, part))
                if has_float_parts:
                    weighed = nl.fma(nl.to_float(products), part_factor(unit, part), weighed)
        return weighed if has_float_parts else nl.to_float(total)

    @nl.device_function
    def add_unit(unit: Pointer[u32], inputs: Pointer[u32], total: f32) -> f32:
        for block in nl.unroll(blocks):
            scaled = shift = f32(-0.0)
            for in_block in nl.unroll(block_groups):
                group = block * block_groups + in_block
                x_group = inputs + group * INT8_WORDS
                x_scale, first, second, _ = nl.load_4_words(x_group + SCALE)
                products = dot(unit, group, x_group, (first, second))
                scaled = nl.fma(products, nl.word_to_float(x_scale), scaled)
                for part in nl.unroll(parts):
                    factor = nl.to_float(part_offset(unit, group * parts + part))
                    shift = nl.fma(factor, nl.word_to_float(second if part else first), shift)
            total = nl.fma(scale(unit, block), scaled, total)
            if has_offset:
                total = nl.fma(offset(unit, block), shift, total)
        return total

    return add_unit


def _make_add_float_unit(format_: Format) -> Callable[..., Any]:
    """Make ``add_unit(unit, inputs, total)``, for float32 activations."""
    weights = make_read_weights(format_)

    @nl.device_function
    def add_unit(unit: Pointer[u32], inputs: Pointer[u32], total: f32) -> f32:
        partial = f32(0)  # short sums keep the rounding error down
        for number in nl.unroll(GROUP_QUADS):
            quad, x = weights(unit, number), nl.load_4_words(inputs + number * QUAD)
            for i in nl.unroll(QUAD):
                partial = nl.fma(quad[i], nl.word_to_float(x[i]), partial)
        return total + partial

    return add_unit


def _warps_for(format_: Format) -> int:
    """Blocks of 256 weights need the registers that fewer warps leave."""
    return _MOST_WARPS if format_.block_groups <= 1 else _MOST_WARPS // 2


def _units_at_once(format_: Format) -> int:
    """Small units are loaded two at a time, to keep memory busy."""
    return 2 if format_.unit_words <= _SMALL_UNIT_WORDS else 1


def _make_load_units(unit_words: int, x_unit_words: int, at_once: int) -> Callable[..., Any]:
    """Make ``load_units(source, inputs, first, units, words, staged)``.

    Eight lanes ask for their next units and for the matching activations, and wait once for all.
    """
    load_unit, (copies, rest) = make_load_unit(unit_words), divmod(x_unit_words, _LINE)

    @nl.device_function
    def unit_at(first: i32, number: i64, units: i32) -> i64:
        return i64(min(i32(first + number * _WARP_UNITS), i32(units - 1)))

    @nl.device_function
    def load_units(
        source: Pointer[u32],
        inputs: Pointer[u32],
        first: i32,
        units: i32,
        words: Pointer[u32],
        staged: Pointer[u32],
    ) -> None:
        row = i32(nl.thread_index() & TILE_ROWS - 1)
        for number in nl.unroll(at_once):
            unit = source + unit_at(first, number, units) * unit_words * TILE_ROWS
            load_unit(unit, row, words + number * unit_words)
        nl.sync_warp()  # placed here, it also keeps the assembler from moving a load past the wait
        for number in nl.unroll(at_once):
            target = staged + COPY_WORDS * row + number * _WARP_UNITS * (x_unit_words + _PADDING)
            x_unit = inputs + unit_at(first, number, units) * x_unit_words + COPY_WORDS * row
            for copy in nl.unroll(copies + 1):
                if copy < copies or (rest and COPY_WORDS * row < rest):
                    nl.copy_async(target + copy * _LINE, x_unit + copy * _LINE, True)
        nl.wait_for_copies()
        nl.sync_warp()

    return load_units


@nl.device_function
def _write_result(total: f32, rows: i64, bias: nl.Floats, out: nl.Floats, choices: Choices) -> None:
    """The choice is looked up again, which keeps it out of the main loop's registers."""
    product, choice, expert, tile = _find_choice(choices)
    row, own_bias = tile * TILE_ROWS + nl.thread_index(), bias
    if product != choice:
        own_bias = choices.second_bias
    if row < rows:
        shift = nl.read_float_or_zero(own_bias, expert * rows + row)
        nl.write_float(out, product * rows + row, total + shift)


@jit.variants(FORMATS)
def gemv_kernel(format_: Format) -> jit.CudaKernel:
    quantize_x, unit_words = format_.codes is not None, format_.unit_words
    add_unit = (_make_add_int8_unit if quantize_x else _make_add_float_unit)(format_)
    x_unit_words = format_.unit_groups * activations.group_words(quantize_x)
    at_once = _units_at_once(format_)
    load_units = _make_load_units(unit_words, x_unit_words, at_once)
    stage_table = make_stage_table(format_)
    warps, x_unit_stride = _warps_for(format_), x_unit_words + _PADDING
    some_units = nl.local_array(u32, at_once * unit_words)
    all_staged = nl.shared_array(u32, warps * _WARP_UNITS * at_once * x_unit_stride)

    @jit.cuda_kernel(warps * nl.WARP, _BLOCKS_PER_SM)
    def gemv(
        tiles: Tiles,
        inputs: Pointer[u32],
        prefetch_bytes: i32,
        bias: nl.Floats,
        out: nl.Floats,
        choices: Choices,
    ) -> None:
        """GEMV: out[N] = W[N, K] @ x[K] + bias[N].

        A thread block owns a tile of 8 rows, and lane l has row l % 8. Each 8 lanes stride over the
        units of K, and their sums are added at the end.

        With `choices`, there are inputs[k, K] and bias[E, N], and out is [stacks, k, N].
        """
        source = tiles.words + nl.block_index() * tiles.units * unit_words * TILE_ROWS
        if nl.thread_index() == 0 and prefetch_bytes:
            nl.prefetch_span(nl.cast(source, u8), prefetch_bytes)
        stage_table()
        row, in_warp = nl.lane_index() % TILE_ROWS, nl.lane_index() // TILE_ROWS
        units = i32(tiles.units)
        first, words, total = i32(nl.warp_index() * _WARP_UNITS * at_once), some_units(), f32(0)
        staged = all_staged() + (first + in_warp) * x_unit_stride
        nl.wait_for_inputs()
        if nl.address_of(choices.ids.data):
            product, choice, expert, tile = _find_choice(choices)
            if not 0 <= expert < choices.experts:
                return
            stack = tiles.words + (0 if product == choice else choices.second_words)
            in_matrix = tile * tiles.units * unit_words * TILE_ROWS
            source = stack + (expert * choices.expert_words + in_matrix)
            inputs = inputs + choice * tiles.units * x_unit_words
        for start in nl.span(first, units, nl.block_size() // TILE_ROWS * at_once):
            load_units(source, inputs, i32(start + in_warp), units, words, staged)
            for number in nl.unroll(at_once):
                x_unit = staged + number * _WARP_UNITS * x_unit_stride
                added = add_unit(words + number * unit_words, x_unit, total)
                total = added if i32(start + in_warp + number * _WARP_UNITS) < units else total
        total = nl.warp_sum(total, TILE_ROWS, nl.WARP)
        if nl.lane_index() < TILE_ROWS:
            _partials()[nl.warp_index() * TILE_ROWS + row] = total
        nl.sync_block()
        if nl.thread_index() < TILE_ROWS:
            total = f32(0)
            for at in nl.span(row, nl.block_size() // _WARP_UNITS, TILE_ROWS):
                total += _partials()[at]
            _write_result(total, tiles.rows, bias, out, choices)

    return gemv


def layout_of(format_: Format) -> Layout:
    return activations.layout_for(format_, True, 1, format_.codes.centre if format_.codes else 0)


def _threads_for(format_: Format, tiles: Tiles) -> int:
    useful_warps = nl.ceil_div(tiles.units, _WARP_UNITS * _units_at_once(format_))
    return max(min(useful_warps, _warps_for(format_)), 1) * nl.WARP


def gemv(
    context: Any, format_: Format, tiles: Tiles, x: nl.Floats, bias: nl.Floats, out: nl.Floats
) -> None:
    layout, threads = layout_of(format_), _threads_for(format_, tiles)
    groups, tile_count = tiles.units * format_.unit_groups, nl.ceil_div(tiles.rows, TILE_ROWS)
    (inputs,) = context.scratch(activations.activation_bytes(1, groups, layout))
    prepare_activations(context, x, tiles.columns, Activations(inputs, 1, groups, layout))
    tile_bytes = WORD_BYTES * TILE_ROWS * tiles.units * format_.unit_words
    prefetch_bytes = min(_PREFETCH_BYTES // tile_count & -_PREFETCH_MULTIPLE, tile_bytes)
    arguments = tiles, inputs, prefetch_bytes, bias, out, _ONE_MATRIX
    context.launch(gemv_kernel(format_), tile_count, *arguments, threads=threads)


def chosen_gemv(
    context: Any,
    format_: Format,
    tiles: Any,
    inputs: Any,
    bias: nl.Floats,
    out: nl.Floats,
    ids: nl.Integers,
    k: int,
    experts: int,
    expert_words: int,
    second: tuple[Any, nl.Floats] | None,
) -> None:
    """One token's products with k experts, and with the same ones of any `second` stack."""
    tile_count, (other, second_bias) = nl.ceil_div(tiles.rows, TILE_ROWS), second or (tiles, bias)
    second_words = (other.words.address - tiles.words.address) // WORD_BYTES
    choices = Choices(ids, k, experts, tile_count, expert_words, second_words, second_bias)
    blocks, threads = k * (2 * tile_count if second else tile_count), _threads_for(format_, tiles)
    arguments = tiles, inputs, 0, bias, out, choices
    context.launch(gemv_kernel(format_), blocks, *arguments, threads=threads)
