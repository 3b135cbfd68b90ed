"""GEMM on the GPU: the pipeline and the epilogue around `mma`, which has the arithmetic.

Where rows and tokens are too few to fill the GPU, K is divided into *splits* (split-K). Each
split's sums then go to scratch memory, and a last kernel adds them in order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.linear.activations import Activations, Layout, layout_for
from numbakern.linear.activations.cuda import prepare_activations, prepare_halves
from numbakern.linear.formats import WORD_BYTES, Format
from numbakern.linear.formats.decoding import make_stage_table
from numbakern.linear.gemm.mma import MMA_SUMS, WARP_MMAS, MainLoop, configs, quad_gap
from numbakern.linear.gemm.mma.configs import TileConfig
from numbakern.linear.repack import Tiles
from numbakern.linear.repack.cuda import COPY_WORDS, TILE_ROWS, make_stage_unit, staged_words
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32

#: A thread block has a thread for each of its rows.
_PANEL_ROWS = 128
_WARP_TILES = nl.WARP // TILE_ROWS
_BLOCK_COPY_WORDS = COPY_WORDS * _PANEL_ROWS
#: Words from one token's results to the next token's, which spreads them over the banks.
_RESULT_STRIDE = nl.WARP + 4
_SUMS_IN_FLIGHT = 16
_some_sums = nl.local_array(f32, _SUMS_IN_FLIGHT)
#: Iterations in TF32 are long, so that unrolling them would only slow the compiler.
_in_a_loop = nl.device_function(lambda count: nl.span(0, count, 1))


class Partition(NamedTuple):
    """How a product is shared among thread blocks."""

    token_tiles: u32
    splits: u32
    split_units: i32


class Segments(NamedTuple):
    """For a grouped product, in which each token tile has its own expert."""

    #: [token tiles, 4]: the expert, the first row of out, the number of tokens, and a spare word.
    #: It is absent for a single matrix.
    table: Pointer[u32]
    expert_words: i64
    panels: u32


_ONE_MATRIX = Segments(nl.ABSENT, 0, 0)


@nl.device_function
def _find_job(partition: Partition, segments: Segments) -> tuple[u32, u32]:
    """This thread block's panel and split as one number, and its token tile.

    Neighbouring blocks share weights; or, where each token tile has other weights, activations.
    """
    is_grouped = nl.address_of(segments.table) != 0
    inner = segments.panels if is_grouped else partition.token_tiles
    major, minor = u32(u32(nl.block_index()) // inner), u32(u32(nl.block_index()) % inner)
    return (minor, major) if is_grouped else (major, minor)


@nl.device_function
def _read_segment(segments: Segments, token_tile: u32) -> tuple[i64, i64, i64]:
    expert, first, tokens, _ = nl.load_4_words(segments.table + 4 * i64(token_tile))
    return i64(expert), i64(first), i64(tokens)


def _make_copy_activations(words: int) -> Callable[..., Any]:
    """Make the function by which a thread block starts to copy `words` words to shared memory."""
    copies, rest = divmod(words, _BLOCK_COPY_WORDS)

    @nl.device_function
    def copy_activations(shared: Pointer[u32], xq: Pointer[u32]) -> None:
        own = i32(COPY_WORDS * nl.thread_index())
        for copy in nl.unroll(copies + 1):
            if copy < copies or (rest and own < rest):
                first = copy * _BLOCK_COPY_WORDS
                nl.copy_async(shared + own + first, xq + own + first)

    return copy_activations


def _make_run_main_loop(format_: Format, config: TileConfig, loop: MainLoop) -> Callable[..., Any]:
    """Make the loop over the `left` units of a split. It gives the row's exponent (`mma.half`)."""
    groups, unit_groups = config.iteration_groups, format_.unit_groups
    k_tile_units = config.k_tile_units(format_)
    fragment_words, shared_words, unpack, add_group, raise_exponent, _ = loop
    iterations = k_tile_units * unit_groups // groups
    x_tile_words = config.tile_tokens * config.group_words
    tile_words, staged_tile = format_.unit_words * TILE_ROWS, staged_words(format_)
    stage_unit = make_stage_unit(format_.unit_words)
    copy_activations = _make_copy_activations(groups * x_tile_words)
    both_buffers = nl.shared_array(u32, 2 * groups * x_tile_words)
    all_shared = nl.shared_array(u32, _PANEL_ROWS // nl.WARP * groups * shared_words or 1)
    some_fragments = nl.local_array(u32, groups * fragment_words)
    each_iteration = _in_a_loop if config is configs.TF32 else nl.unroll

    @nl.device_function
    def copy_k_tile(source: Pointer[u32], left: i32, staged: Pointer[u32]) -> None:
        """Past the end, a unit is repeated. It meets activations of zero."""
        tile, row = nl.lane_index() // TILE_ROWS, i32(nl.thread_index() & TILE_ROWS - 1)
        own = staged + tile * staged_tile
        for number in nl.unroll(k_tile_units):
            unit = source + number * tile_words if number == 0 or number < left else source
            stage_unit(unit, row, own + number * _WARP_TILES * staged_tile)

    @nl.device_function
    def run_main_loop(
        source: Pointer[u32], left: i32, xq: Pointer[u32], staged: Pointer[u32], sums: Pointer[f32]
    ) -> i32:
        """While one iteration multiplies, the next one's operands are on their way."""
        fragments, buffer, exponent = some_fragments(), i32(0), i32(0)
        shared = all_shared() + nl.warp_index() * groups * shared_words
        copy_k_tile(source, left, staged)
        copy_activations(both_buffers(), xq)
        while left > 0:
            source, left = source + k_tile_units * tile_words, i32(left - k_tile_units)
            for iteration in each_iteration(iterations):
                nl.wait_for_copies()
                nl.sync_block()
                inputs, xq = both_buffers() + buffer, xq + groups * x_tile_words
                buffer, is_last = i32(groups * x_tile_words - buffer), iteration == iterations - 1
                if left > 0 or not is_last:
                    copy_activations(both_buffers() + buffer, xq)
                if iteration == 0:
                    exponent = raise_exponent(staged, exponent, sums)
                for number in nl.unroll(groups):
                    unit, group = divmod(u32(iteration * groups + number), u32(unit_groups))
                    units = staged + unit * _WARP_TILES * staged_tile
                    own = fragments + number * fragment_words
                    unpack(units, i64(group), exponent, own, shared + number * shared_words)
                nl.sync_warp()
                if left > 0 and is_last:
                    copy_k_tile(source, left, staged)
                for number in nl.unroll(groups):
                    own, first = fragments + number * fragment_words, inputs + number * x_tile_words
                    add_group(own, shared + number * shared_words, first, sums)
        return exponent

    return run_main_loop


@nl.device_function
def _write_mma_columns(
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
    for at in nl.unroll(MMA_SUMS * WARP_MMAS):
        own[(at & 1) * _RESULT_STRIDE + (at >> 1) * 8] = sums[at]
    nl.sync_warp()
    for token in nl.span(0, min(tokens, nl.MMA_COLUMNS // repeats), 1):
        total = staged[token * repeats * _RESULT_STRIDE + lane]
        nl.write_float(out, first + token * rows, total + shift)
    nl.sync_warp()


@jit.variants_from(configs.VARIANTS)
def gemm_kernel(format_: Format, config: TileConfig) -> jit.CudaKernel:
    loop = config.make_main_loop(format_, config.tile_tokens)
    stage_table = make_stage_table(format_)
    run_main_loop, finish = _make_run_main_loop(format_, config, loop), loop.finish
    warp_words = config.k_tile_units(format_) * _WARP_TILES * staged_words(format_)
    warp_words = max(warp_words, nl.MMA_COLUMNS * _RESULT_STRIDE)  # results pass through them too
    tile_tokens, columns = config.tile_tokens, max(config.tile_tokens, nl.MMA_COLUMNS)
    tile_words, unit_groups = format_.unit_words * TILE_ROWS, format_.unit_groups
    group_words, lane_sums = config.group_words, nl.local_array(f32, columns)
    all_weights = nl.shared_array(u32, _PANEL_ROWS // nl.WARP * warp_words)

    @jit.cuda_kernel(_PANEL_ROWS, config.blocks_per_sm)
    def gemm(
        tiles: Tiles,
        xq: Activations,
        divisors: Pointer[f32],
        partition: Partition,
        bias: nl.Floats,
        out: nl.Floats,
        segments: Segments,
    ) -> None:
        """GEMM: out[splits, M, N] = x[M, K] @ W[N, K].T + bias[N], over each split of K.

        A thread block owns a panel, for one token tile and one split; a warp owns 32 of its rows.
        Only activations in halves have divisors[M], which are padded to whole token tiles.
        With `segments`, there is one split, and W and bias have a leading axis of experts.
        """
        job, token_tile = _find_job(partition, segments)
        panel, split = job // partition.splits, i64(job % partition.splits)
        row = i64(panel) * _PANEL_ROWS + nl.thread_index()
        first_token = i64(token_tile) * tile_tokens
        first_unit = split * partition.split_units
        units = i32(min(tiles.units - first_unit, partition.split_units))
        tile = min(row, tiles.rows - 1) // TILE_ROWS
        source = tiles.words + (tile * tiles.units + first_unit) * tile_words
        first_group = first_token * xq.groups + first_unit * unit_groups * tile_tokens
        stage_table()
        weights, sums = all_weights() + nl.warp_index() * warp_words, lane_sums()
        for at in nl.unroll(columns):
            sums[at] = f32(0)
        nl.wait_for_inputs()
        if nl.address_of(segments.table):
            expert, _, present = _read_segment(segments, token_tile)
            if not present:
                return
            source = source + expert * segments.expert_words
        if units:
            inputs = xq.words + first_group * group_words
            exponent = run_main_loop(source, units, inputs, weights, sums)
            finish(exponent, divisors + first_token, sums)
        expert, first_result, present = 0, split * xq.tokens + first_token, xq.tokens - first_token
        if nl.address_of(segments.table):  # again, which keeps it out of the main loop's registers
            expert, first_result, present = _read_segment(segments, token_tile)
        shift = nl.read_float_or_zero(bias, expert * tiles.rows + min(row, tiles.rows - 1))
        tokens, staged = i32(present if row < tiles.rows else 0), nl.cast(weights, f32)
        first = first_result * tiles.rows + row
        for n in nl.unroll(columns // nl.MMA_COLUMNS):
            own = sums + n * MMA_SUMS * WARP_MMAS
            start = first + n * nl.MMA_COLUMNS * tiles.rows
            left, repeats = i32(tokens - n * nl.MMA_COLUMNS), columns // tile_tokens
            _write_mma_columns(own, staged, repeats, out, start, tiles.rows, left, shift)

    return gemm


@jit.cuda_kernel(_PANEL_ROWS)
def reduce_splits(
    sums: Pointer[f32], splits: i32, results: i32, rows: u32, bias: nl.Floats, out: nl.Floats
) -> None:
    """out[M, N] = the sum of sums[splits, M * N], in order, + bias[N]. A thread owns a result."""
    nl.wait_for_inputs()
    result, total, values = nl.grid_thread(), f32(0), _some_sums()
    if result < results:
        for first in nl.span(0, splits, _SUMS_IN_FLIGHT):
            for i in nl.unroll(_SUMS_IN_FLIGHT):
                at = u32((first + i) * results + result)
                values[i] = sums[at] if i32(splits - first) > i else f32(0)
            for i in nl.unroll(_SUMS_IN_FLIGHT):
                total += values[i]
        nl.write_float(out, result, total + nl.read_float_or_zero(bias, u32(result) % rows))


def layout_of(format_: Format, quantize_x: bool, config: TileConfig) -> Layout:
    centre = format_.codes.centre if format_.codes else 0
    return layout_for(format_, quantize_x, config.tile_tokens, centre)


def padded_groups(format_: Format, config: TileConfig, tiles: Tiles) -> int:
    """A token's activations fill whole k-tiles."""
    k_tile_units = config.k_tile_units(format_)
    return nl.ceil_div(tiles.units, k_tile_units) * k_tile_units * format_.unit_groups


def gemm(
    context: Any,
    format_: Format,
    quantize_x: bool,
    tiles: Tiles,
    x: nl.Floats,
    tokens: int,
    bias: nl.Floats,
    out: nl.Floats,
) -> None:
    config, results = configs.config_for(quantize_x, tokens), tokens * tiles.rows
    token_tiles = nl.ceil_div(tokens, config.tile_tokens)
    k_tile_units = config.k_tile_units(format_)
    blocks = token_tiles * nl.ceil_div(tiles.rows, _PANEL_ROWS)
    k_tiles = nl.ceil_div(tiles.units, k_tile_units)
    k_tile_columns = k_tile_units * format_.unit_weights
    k_tiles_per_split = configs.choose_k_tiles_per_split(
        context.gpu.multiprocessors, config.blocks_per_sm, blocks, k_tiles or 1, k_tile_columns
    )
    splits = nl.ceil_div(k_tiles, k_tiles_per_split) or 1
    partition = Partition(token_tiles, splits, k_tiles_per_split * k_tile_units)
    blocks = blocks * splits

    groups, padded = padded_groups(format_, config, tiles), token_tiles * config.tile_tokens
    words, divisors, sums = context.scratch(
        WORD_BYTES * padded * groups * config.group_words,
        WORD_BYTES * padded,
        WORD_BYTES * splits * results if splits > 1 else 0,
    )
    xq = Activations(words, tokens, groups, layout_of(format_, quantize_x, config))
    if config is configs.HALF:
        prepare_halves(context, x, tiles.columns, xq, quad_gap(format_), divisors)
    else:
        prepare_activations(context, x, tiles.columns, xq)

    kernel = gemm_kernel(format_, config)
    if splits == 1:
        context.launch(kernel, blocks, tiles, xq, divisors, partition, bias, out, _ONE_MATRIX)
        return
    no_bias, partial = nl.floats(None), nl.Floats(sums, nl.FLOAT32_CODE)
    context.launch(kernel, blocks, tiles, xq, divisors, partition, no_bias, partial, _ONE_MATRIX)
    blocks = nl.ceil_div(results, _PANEL_ROWS)
    context.launch(reduce_splits, blocks, sums, splits, results, tiles.rows, bias, out)


def grouped_gemm(
    context: Any,
    format_: Format,
    config: TileConfig,
    tiles: Tiles,
    xq: Activations,
    divisors: Any,
    bias: nl.Floats,
    out: nl.Floats,
    table: Any,
    token_tiles: int,
    expert_words: int,
) -> None:
    """The products of prepared activations with the experts that a `Segments` table names."""
    panels, partition = nl.ceil_div(tiles.rows, _PANEL_ROWS), Partition(token_tiles, 1, tiles.units)
    arguments = tiles, xq, divisors, partition, bias, out, Segments(table, expert_words, panels)
    context.launch(gemm_kernel(format_, config), token_tiles * panels, *arguments)
