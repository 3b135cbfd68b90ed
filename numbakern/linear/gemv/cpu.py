"""GEMV on the CPU, with VNNI, AVX2 or portable byte products."""

from collections.abc import Callable
from typing import Any

from numbakern.linear.activations import INT8_WORDS, SCALE, SUMS, Layout, group_words, layout_for
from numbakern.linear.activations.cpu import prepare_activations, write_tile
from numbakern.linear.formats import GROUP_QUADS, QUAD, Format
from numbakern.linear.formats.decoding import decoder_of, make_read_weights
from numbakern.linear.formats.ggml import FORMATS
from numbakern.linear.repack import Tiles
from numbakern.linear.repack.cpu import TILE_ROWS, make_prefetch
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Lanes, Pointer, f32, i64, u32

#: A task reads this many distant tiles by turns, which keeps more of memory in flight than one.
STREAMS = 2
#: Tasks are long, since each starts with nothing prefetched, but several let threads end together.
_FEWEST_TASK_BYTES, _MOST_TASK_BYTES, _TASKS_PER_THREAD = 256 << 10, 1 << 20, 8
#: A block's groups are all unrolled, unless each lane loads its own codes from a small grid. That
#: makes 2,000 instructions, which run faster as a loop over this many groups at a time.
_GATHERING_GROUPS = 2
BYTES_PER_NANOSECOND = 16
_for_each_stream = nl.local_array(nl.FloatVec, STREAMS)


def _dot_for(codes: Any) -> Any:
    """Any signs are given to the inputs, so that the codes stay unsigned."""
    return nl.byte_dot(GROUP_QUADS // codes.parts, codes.lowest, codes.highest, codes.centre)


def _make_add_int8_unit(format_: Any) -> Callable[..., Any]:
    """Make ``add_unit(unit, inputs, total)``, for int8 activations."""
    spec, decoder, dot = format_.codes, decoder_of(format_), _dot_for(format_.codes)
    codes, apply_signs = decoder.codes, decoder.apply_signs
    scale, offset, has_offset = decoder.scale, decoder.offset, spec.offset is not None
    integer_scale, part_offset, parts = decoder.integer_scale, spec.part_offset, spec.parts
    part_factor, has_float_parts = decoder.part_factor, spec.part_bits_to_float is not None
    prepare, add, run, centre = dot.prepare, dot.add, dot.run, dot.centre
    blocks, block_groups = format_.unit_blocks, format_.block_groups
    part_quads = GROUP_QUADS // parts
    prefetch = make_prefetch(format_, format_.unit_weights // QUAD)
    gathers = isinstance(spec.grid, nl.WordTable) and not nl.VNNI
    unrolled = _GATHERING_GROUPS if gathers else block_groups
    unrolled_words = format_.unit_words * unrolled // format_.unit_groups
    for_each_part = nl.local_array(nl.WordVec, unrolled * parts)

    @nl.device_function
    def group_products(
        unit: Pointer[Any], iteration: i64, group: i64, x_group: Pointer[u32], factors: Pointer[Any]
    ) -> Lanes:
        """The dot product of group ``iteration * unrolled + group``, with its parts' scales."""
        products, weighed = nl.splat(nl.IntVec, 0), nl.splat(nl.FloatVec, -0.0)
        for part in nl.unroll(parts):
            partial = nl.splat(nl.IntVec, x_group[SUMS + part] if centre else 0)
            for in_part in nl.unroll(part_quads):
                at = part * part_quads + in_part
                number = (iteration * unrolled + group) * GROUP_QUADS + at
                prefetch(unit + iteration * unrolled_words, group * GROUP_QUADS + at)
                inputs = apply_signs(unit, number, nl.splat(nl.WordVec, x_group[at]))
                partial = add(partial, prepare(codes(unit, number)), inputs)
                if in_part % run == run - 1:
                    products += nl.widen_sums(partial, factors[part])
                    partial = nl.splat(nl.IntVec, 0)
            if has_float_parts:
                factor = part_factor(unit, (iteration * unrolled + group) * parts + part)
                weighed = nl.fma(nl.to_float(products), factor, weighed)
                products = nl.splat(nl.IntVec, 0)
        return weighed if has_float_parts else nl.to_float(products)

    @nl.device_function
    def add_block(unit: Pointer[Any], block: i64, inputs: Pointer[u32], total: Lanes) -> Lanes:
        first, factors = block * block_groups, for_each_part()
        if has_offset:
            shift = nl.splat(nl.FloatVec, -0.0)
            for part in nl.unroll(block_groups * parts):
                x_group = nl.cast(inputs, f32) + (first + part // parts) * INT8_WORDS
                factor = nl.to_float(part_offset(unit, first * parts + part))
                shift = nl.fma(factor, x_group[SUMS + part % parts], shift)
            total = nl.fma(offset(unit, block), shift, total)
            nl.materialize(total)
        scaled = nl.splat(nl.FloatVec, -0.0)
        for iteration in nl.span(0, block_groups // unrolled, 1):
            start = first + iteration * unrolled
            # Together, since parts share most of this work.
            for part in nl.unroll(unrolled * parts):
                factors[part] = nl.splat(nl.WordVec, integer_scale(unit, start * parts + part))
            for group in nl.unroll(unrolled):
                x_codes = inputs + (start + group) * INT8_WORDS
                own_factors = factors + group * parts
                products = group_products(unit, iteration, first + group, x_codes, own_factors)
                scaled = nl.fma(products, nl.cast(x_codes, f32)[SCALE], scaled)
                nl.materialize(scaled)
        return nl.fma(scale(unit, block), scaled, total)

    @nl.device_function
    def add_unit(unit: Pointer[Any], inputs: Pointer[u32], total: Lanes) -> Lanes:
        for block in nl.unroll(blocks):
            total = add_block(unit, block, inputs, total)
        return total

    return add_unit


def _make_add_float_unit(format_: Format) -> Callable[..., Any]:
    """Make ``add_unit(unit, inputs, total)``, for float32 activations."""
    weights, prefetch = make_read_weights(format_), make_prefetch(format_, GROUP_QUADS)

    @nl.device_function
    def add_unit(unit: Pointer[Any], inputs: Pointer[u32], total: Lanes) -> Lanes:
        even = odd = nl.splat(nl.FloatVec, -0.0)  # short sums keep the rounding error down
        for number in nl.unroll(GROUP_QUADS):
            prefetch(unit, number)
            (a, b, c, d), x = weights(unit, number), nl.cast(inputs, f32) + number * QUAD
            even = nl.fma(c, x[2], nl.fma(a, x[0], even))
            odd = nl.fma(d, x[3], nl.fma(b, x[1], odd))
            nl.materialize(even)  # lines that are read in order are fetched sooner
            nl.materialize(odd)
        return total + (even + odd)

    return add_unit


@jit.variants(FORMATS)
def gemv_kernel(format_: Format) -> jit.CpuKernel:
    quantize_x, unit_words = format_.codes is not None, format_.unit_words
    add_unit = (_make_add_int8_unit if quantize_x else _make_add_float_unit)(format_)
    x_unit_words = format_.unit_groups * group_words(quantize_x)

    @jit.CpuKernel
    def gemv(
        task: i64, tiles: Tiles, height: i64, inputs: Pointer[u32], bias: nl.Floats, out: nl.Floats
    ) -> None:
        """GEMV: out[N] = W[N, K] @ x[K] + bias[N].

        A task owns `STREAMS` ranges of `height` rows, and a lane owns a row.
        """
        sums, row_words = _for_each_stream(), tiles.units * unit_words
        start = task * STREAMS * height
        for first_row in range(start, start + height, TILE_ROWS):
            streams = min((tiles.rows - first_row + height - 1) // height, STREAMS)
            for stream in nl.unroll(STREAMS):
                sums[stream] = nl.splat(nl.FloatVec, 0)
            for unit in range(tiles.units):
                for stream in range(streams):
                    row = first_row + stream * height
                    tile = nl.cast(tiles.words + row * row_words, nl.WordVec)
                    x_unit = inputs + unit * x_unit_words
                    sums[stream] = add_unit(tile + unit * unit_words, x_unit, sums[stream])
            for stream in range(streams):
                write_tile(sums + stream, first_row + stream * height, tiles.rows, bias, out, 0)

    return gemv


def layout_of(format_: Format) -> Layout:
    return layout_for(format_, True, 1, _dot_for(format_.codes).centre if format_.codes else 0)


def gemv(
    context: CpuContext,
    format_: Format,
    tiles: Tiles,
    x: nl.Floats,
    bias: nl.Floats,
    out: nl.Floats,
) -> None:
    groups, layout = tiles.units * format_.unit_groups, layout_of(format_)
    xq = prepare_activations(context, x, 1, tiles.columns, groups, layout)
    tile_count = nl.ceil_div(tiles.rows, TILE_ROWS)
    nbytes, threads = tile_count * TILE_ROWS * tiles.units * format_.unit_bytes, context.threads
    thread_tasks = min(max(nbytes // (threads * _FEWEST_TASK_BYTES), 1), _TASKS_PER_THREAD)
    most_tasks = max(threads * thread_tasks, nbytes // _MOST_TASK_BYTES)
    height = nl.ceil_div(tile_count, STREAMS * most_tasks) * TILE_ROWS
    tasks, nanoseconds = nl.ceil_div(tiles.rows, STREAMS * height), nbytes // BYTES_PER_NANOSECOND
    context.launch(gemv_kernel(format_), tasks, nanoseconds, tiles, height, xq.words, bias, out)
