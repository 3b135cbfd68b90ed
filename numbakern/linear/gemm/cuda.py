"""GEMM on the GPU: producer warps fill shared memory, and *consumer* warps decode and multiply.

| Module | Has |
|---|---|
| `cuda_configs` | The kernels' dtypes and tile shapes: `wgmma` for capability 9.0, or else `mma` |
| `cuda_schedule` | Which block does what |
| `cuda_stages` | The producers |
| `cuda_fragments`, `cuda_products` | The two halves of the main loop |
| `cuda_epilogue` | From sums to results |
"""

import functools
from collections.abc import Callable
from typing import Any

from numbakern.linear.activations import cuda_swizzled as swizzled
from numbakern.linear.activations.cuda_swizzled import Swizzled
from numbakern.linear.formats import WORD_BYTES, Format
from numbakern.linear.formats.decoding import make_stage_table
from numbakern.linear.formats.floats import F32
from numbakern.linear.gemm import cuda_configs as configs
from numbakern.linear.gemm import cuda_stages as rings
from numbakern.linear.gemm.cuda_configs import CONSUMER_WARPS, Operands, Stages, TileConfig
from numbakern.linear.gemm.cuda_epilogue import Partials, epilogue_for, partial_words, publish
from numbakern.linear.gemm.cuda_fragments import (
    FRAGMENT_WORDS,
    decoding_for,
    divisor_for,
    inverse_for,
)
from numbakern.linear.gemm.cuda_products import product_for
from numbakern.linear.gemm.cuda_schedule import (
    MOST_PIECES,
    Schedule,
    Segments,
    Work,
    choose_launch,
    fit_on,
    work_at,
)
from numbakern.linear.gemm.cuda_stages import ACTIVATIONS, WEIGHTS, Cursor
from numbakern.linear.repack import Tiles
from numbakern.linear.repack.cuda import TILE_ROWS
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.tracing import fixed
from numbakern.runtime.lang import Pointer, f32, i32, u32

_ONE_MATRIX = Segments(nl.ABSENT, 0, 1, 0, nl.floats(None))
_NO_PARTIALS = Partials(nl.ABSENT, 0, nl.ABSENT)
#: Where a block has an SM to itself, `wgmma`'s consumers get most of the producers' registers.
_give_registers, _take_registers = nl.register_limit("dec", 56), nl.register_limit("inc", 224)
#: As a launch bound, it leaves registers in which `swizzle_activations` runs beside a block.
_BOUND_FOR_OVERLAP = 512
#: K-blocks in TF32 are long, so that unrolling them would only slow the compiler.
_in_a_loop = nl.device_function(lambda count: nl.span(0, count, 1))


def _make_main_loop(operands: Operands, config: TileConfig, decoding: Any, width: int) -> Any:
    format_, k_tile_units = operands.format, operands.k_tile_units(config)
    (unpack, read_scales, scale_words), is_scaled = decoding, operands.is_scaled
    has_tails = format_.codes is not None or format_ is F32
    start, wait, wait_for_earlier = product_for(config, width, operands.code, has_tails)
    k_tile_blocks, unit_groups = operands.k_tile_blocks(config), format_.unit_groups
    warp_words = operands.staged_tile_words(config) * config.row_blocks * nl.MMA_ROWS // TILE_ROWS
    rows, depth = 2 * config.row_blocks, operands.depth(config)
    # With a stage of one k-block, the tensor cores would stand idle through the wait for it.
    runs_ahead = config.uses_wgmma and depth == 1
    some_scales, some_exponents = nl.local_array(u32, scale_words), nl.local_array(i32, 2 * rows)
    some_fragments = nl.local_array(u32, config.row_blocks * FRAGMENT_WORDS)
    each_k_block = _in_a_loop if operands.code == nl.FLOAT32_CODE else nl.unroll

    @nl.device_function
    def main_loop(
        units: i32, xq: Swizzled, stages: Stages, work: Work, cursors: Any, sums: Pointer[f32]
    ) -> tuple[Cursor, Cursor]:
        """With `wgmma`, a k-block is decoded while the one before it is being multiplied."""
        (of_x, of_w), in_use = cursors, i32(-1)
        scales, fragments, exponents = some_scales(), some_fragments(), some_exponents()
        before = exponents + rows
        for row in nl.unroll(rows):
            exponents[row] = 0
        for k_tile in nl.span(work.first_k_tile, work.end_k_tile, 1):
            groups = i32((units - k_tile * k_tile_units) * unit_groups)
            own = (of_w[0] * CONSUMER_WARPS + nl.uniform_warp_index()) * warp_words
            weights = rings.staged_weights(stages, i32(own))
            nl.wait_for_phase(rings.full(WEIGHTS, of_w[0]), of_w[1])
            for row in nl.unroll(rows):
                before[row] = exponents[row]
            if read_scales(weights, groups, exponents, scales):
                wait(sums)
                for at in nl.unroll(rows * width // 4):
                    row = at // 2 % rows
                    sums[at] *= divisor_for(before[row]) * inverse_for(exponents[row])
            for k_block in each_k_block(k_tile_blocks):
                if k_block % depth == 0:
                    nl.wait_for_phase(rings.full(ACTIVATIONS, of_x[0]), of_x[1])
                unpack(weights, groups, k_block, scales, fragments)
                start(sums, fragments, rings.staged_activations(stages, of_x[0], k_block % depth))
                if k_block % depth == depth - 1:
                    is_left_running = runs_ahead and k_block < k_tile_blocks - 1
                    if is_left_running:
                        wait_for_earlier(sums)
                    else:
                        wait(sums)
                    if runs_ahead and k_block:
                        nl.arrive_as_warp(rings.empty(ACTIVATIONS, in_use))
                    if not is_left_running:
                        nl.arrive_as_warp(rings.empty(ACTIVATIONS, of_x[0]))
                    in_use, of_x = of_x[0], rings.advance(of_x, stages.of_activations)
            nl.arrive_as_warp(rings.empty(WEIGHTS, of_w[0]))
            of_w = rings.advance(of_w, stages.of_weights)
        wait(sums)
        nl.wait_for_earlier_kernels()
        if is_scaled:
            divisors = xq.divisors + (work.first_token + 2 * (nl.lane_index() & 3))
            for at in nl.unroll(rows * width // 4):
                of_token = divisors[at // (2 * rows) * nl.MMA_COLUMNS + at % 2]
                sums[at] *= divisor_for(exponents[at // 2 % rows]) * of_token
        return of_x, of_w

    return main_loop


def _narrowest_of(width: int, narrow: Callable[..., Any], wide: Callable[..., Any]) -> Any:
    @nl.device_function
    def main_loop(units: i32, xq: Any, stages: Any, work: Work, cursors: Any, sums: Any) -> Any:
        if work.tokens <= width:
            return narrow(units, xq, stages, work, cursors, sums)
        return wide(units, xq, stages, work, cursors, sums)

    return main_loop


def _make_main_loops(operands: Operands, config: TileConfig) -> Callable[..., Any]:
    """Each width has its own loop. A branch inside one would keep decoding and products apart."""
    decoding = decoding_for(operands, config)
    loops = _make_main_loop(operands, config, decoding, config.widths[-1])
    for width in config.widths[-2::-1]:
        loops = _narrowest_of(width, _make_main_loop(operands, config, decoding, width), loops)
    return loops


@jit.variants_from(configs.VARIANTS)
def gemm_kernel(operands: Operands, config: TileConfig) -> jit.CudaKernel:
    main_loop, stage_table = _make_main_loops(operands, config), make_stage_table(operands.format)
    produce, (join, write) = rings.make_producer(operands, config), epilogue_for(config)
    sum_count = config.row_blocks * config.widths[-1] // 2
    activation_warps, weight_warps = config.activation_warps, config.weight_warps
    lane_sums = nl.local_array(f32, sum_count)
    moves_registers = config.uses_wgmma and config.widths[-1] > 128
    suits = functools.partial(configs.suits, operands, config)
    threads = _BOUND_FOR_OVERLAP if config.uses_wgmma and not moves_registers else config.threads

    @jit.cuda_kernel(threads, config.blocks_per_sm, suits=suits, is_whole_program=True)
    def gemm(
        tiles: Tiles,
        xq: Swizzled,
        schedule: Schedule,
        segments: Segments,
        stages: Stages,
        partials: Partials,
        bias: nl.Floats,
        out: nl.Floats,
    ) -> None:
        """GEMM: out[M, N] = x[M, K] @ W[N, K].T + bias[N].

        A thread block works on one tile of out at a time. A consumer warp owns 16 or 32 of its
        rows, for all its tokens. With `segments`, W and bias have a leading axis of experts.
        """
        nl.let_next_kernel_start()
        stage_table()
        rings.init_barriers(activation_warps, weight_warps)
        if nl.address_of(segments.table):
            nl.wait_for_earlier_kernels()
        if nl.uniform_warp_index() >= CONSUMER_WARPS:
            if moves_registers:
                _give_registers()
            produce(tiles, xq, schedule, segments, stages)
            return
        if moves_registers:
            _take_registers()
        sums, has_stored = lane_sums(), False
        cursors = (i32(0), i32(0)), (i32(0), i32(0))
        for number in nl.span(0, MOST_PIECES, 1):
            work = work_at(schedule, segments, xq.tokens, number)
            if not work.tokens:
                break
            for at in nl.unroll(sum_count):
                sums[at] = f32(0)
            cursors = main_loop(i32(tiles.units), xq, stages, work, cursors, sums)
            if has_stored:
                publish(partials)
            has_stored = not join(sums, partials, schedule, work)
            if not has_stored:
                own = nl.Floats(
                    out.data + work.is_second * WORD_BYTES * xq.tokens * tiles.rows, out.code
                )
                write(sums, tiles.rows, segments.second_bias if work.is_second else bias, own, work)
            if work.is_last:
                break
        if has_stored:
            publish(partials)

    return gemm


def _k_blocks(operands: Operands, config: TileConfig, tiles: Tiles) -> int:
    return operands.k_tiles(config, tiles.units) * operands.k_tile_blocks(config)


def activation_bytes(operands: Operands, config: TileConfig, tiles: Tiles, tokens: int) -> int:
    divisors = WORD_BYTES * (tokens + config.widths[-1])
    return swizzled.swizzled_bytes(tokens, _k_blocks(operands, config, tiles)) + divisors


def activations_at(
    words: Any, operands: Operands, config: TileConfig, tiles: Tiles, tokens: int
) -> Swizzled:
    k_blocks = _k_blocks(operands, config, tiles)
    divisors = (
        words + swizzled.swizzled_bytes(tokens, k_blocks) if operands.is_scaled else nl.ABSENT
    )
    return Swizzled(words, tokens, k_blocks, operands.code, operands.quad_gap, divisors)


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
    gpu = context.gpu
    operands = configs.operands_for(format_, quantize_x, x.code, gpu.features)
    launch = choose_launch(gpu, *operands, tiles.rows, tiles.units, tokens + 7 & -8)
    config = operands.configs(gpu.features)[fixed(launch.config)]
    blocks, schedule, stages = launch.blocks, Schedule(*launch.schedule), Stages(*launch.stages)
    block_words, flag_count = partial_words(config, schedule.tile_tokens), blocks * CONSUMER_WARPS
    words, flags, sums = context.scratch(
        activation_bytes(operands, config, tiles, tokens),
        WORD_BYTES * flag_count,
        WORD_BYTES * blocks * block_words if schedule.whole_panels < schedule.panels else 0,
    )
    xq = activations_at(words, operands, config, tiles, tokens)
    partials = Partials(sums, block_words, flags)
    swizzled.swizzle(context, x, tiles.columns, xq, flags, flag_count)
    arguments = tiles, xq, schedule, _ONE_MATRIX, stages, partials, bias, out
    kernel = gemm_kernel(operands, config)
    context.launch(
        kernel, blocks, *arguments, threads=config.threads, shared_bytes=launch.shared_bytes
    )


def grouped_gemm(
    context: Any,
    operands: Operands,
    config: TileConfig,
    width: int,
    tiles: Tiles,
    xq: Swizzled,
    bias: nl.Floats,
    out: nl.Floats,
    segments: Segments,
    token_tiles: int,
) -> None:
    """The products of swizzled activations with the experts that `segments` names."""
    fitted: Any = fit_on(context.gpu, operands, config, width)
    stages, shared_bytes, slots = fitted
    panels = nl.ceil_div(tiles.rows, config.panel_rows) * segments.stacks
    k_tiles = operands.k_tiles(config, tiles.units)
    schedule = Schedule(panels, token_tiles, width, k_tiles, panels, k_tiles)
    arguments = tiles, xq, schedule, segments, stages, _NO_PARTIALS, bias, out
    kernel, blocks = gemm_kernel(operands, config), min(panels * token_tiles, slots)
    context.launch(kernel, blocks, *arguments, threads=config.threads, shared_bytes=shared_bytes)
