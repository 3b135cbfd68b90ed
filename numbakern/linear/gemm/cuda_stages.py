"""The GEMM's two rings of stages in shared memory, and the *producer* warps that fill them.

Each stage has two mbarriers. *Full* tells the consumers that its copies have arrived, and *empty*
tells the producers that every consumer has finished with it.
"""

from collections.abc import Callable
from typing import Any

from numbakern.linear.activations.cuda_swizzled import K_BLOCK_WORDS, Swizzled
from numbakern.linear.gemm.cuda_configs import (
    CONSUMER_WARPS,
    MOST_STAGES,
    Operands,
    Stages,
    TileConfig,
)
from numbakern.linear.gemm.cuda_schedule import MOST_PIECES, Schedule, Segments, Work, work_at
from numbakern.linear.repack import Tiles
from numbakern.linear.repack.cuda import TILE_ROWS
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64, u32

ACTIVATIONS, WEIGHTS = range(2)
#: A stage, and the parity of the turn around its ring.
Cursor = tuple[i32, i32]
_barriers = nl.shared_array(i64, 4 * MOST_STAGES)


@nl.device_function
def full(ring: i64, stage: i32) -> Pointer[i64]:
    return _barriers() + ring * MOST_STAGES + stage


@nl.device_function
def empty(ring: i64, stage: i32) -> Pointer[i64]:
    return full(2 + ring, stage)


@nl.device_function
def advance(cursor: Cursor, stages: i32) -> Cursor:
    stage, parity = i32(cursor[0] + 1), cursor[1]
    return (stage, parity) if stage < stages else (i32(0), i32(parity ^ 1))


@nl.device_function
def staged_activations(stages: Stages, stage: i32, k_block: i64) -> Pointer[u32]:
    return nl.dynamic_shared() + i32(
        stage * stages.activation_words + k_block * stages.k_block_words
    )


@nl.device_function
def staged_weights(stages: Stages, word: i32) -> Pointer[u32]:
    return nl.dynamic_shared() + i32(stages.of_activations * stages.activation_words + word)


@nl.device_function
def init_barriers(activation_warps: i64, weight_warps: i64) -> None:
    """By the whole block. A warp's lanes would only take turns."""
    warp, arrivals = nl.uniform_warp_index(), nl.arrivals_of_copying_warp()
    if warp < CONSUMER_WARPS and nl.lane_index() == 0:
        for ring in nl.unroll(2):
            producers = weight_warps if ring == WEIGHTS else activation_warps
            for number in nl.unroll(MOST_STAGES // CONSUMER_WARPS):
                stage = i32(number * CONSUMER_WARPS + warp)
                nl.init_mbarrier(full(ring, stage), i32(producers * arrivals))
                nl.init_mbarrier(empty(ring, stage), i32(CONSUMER_WARPS))
        nl.show_mbarriers_to_copies()
    nl.sync_block()


def _make_copy_weights(operands: Operands, config: TileConfig) -> Callable[..., Any]:
    unit_words, k_tile_units = operands.format.unit_words * TILE_ROWS, operands.k_tile_units(config)
    staged_tile, panel_tiles = operands.staged_tile_words(config), config.panel_rows // TILE_ROWS
    warp_tiles, k_tile_words = panel_tiles // config.weight_warps, k_tile_units * unit_words
    copy = nl.make_copy_as_warp(k_tile_words, is_streamed=True)

    @nl.device_function
    def copy_weights(
        tiles: Tiles, segments: Segments, work: Work, stages: Stages, warp: i32, cursor: Cursor
    ) -> Cursor:
        """Past the last row, the last tile is repeated."""
        first_tile, stride = i32(work.panel * panel_tiles), tiles.units * unit_words
        last, own = i32((tiles.rows - 1 >> 3) - first_tile), i32(warp * warp_tiles)
        stack = tiles.words + (segments.second_words if work.is_second else 0)
        panel = stack + (work.expert * segments.expert_words + first_tile * stride)
        for k_tile in nl.span(work.first_k_tile, work.end_k_tile, 1):
            stage, source = cursor[0], panel + k_tile * k_tile_words
            words = i32(min(stride - k_tile * k_tile_words, k_tile_words))
            target = staged_weights(stages, i32((stage * panel_tiles + own) * staged_tile))
            nl.wait_for_phase(empty(WEIGHTS, stage), cursor[1] ^ 1)
            if words:
                tile = source + min(own, last) * stride
                for number in nl.unroll(warp_tiles):
                    copy(target + number * staged_tile, tile, words, full(WEIGHTS, stage))
                    tile = tile + (stride if i32(own + number) < last else 0)
            nl.arrive_after_copies(full(WEIGHTS, stage), i32(warp_tiles * words))
            cursor = advance(cursor, stages.of_weights)
        return cursor

    return copy_weights


def _make_copy_activations(operands: Operands, config: TileConfig) -> Callable[..., Any]:
    k_tile_blocks, depth = operands.k_tile_blocks(config), operands.depth(config)
    ring_warps = config.activation_warps
    copy = nl.make_copy_as_warp(config.widths[-1] // ring_warps * K_BLOCK_WORDS, is_streamed=False)

    @nl.device_function
    def copy_activations(
        xq: Swizzled, work: Work, stages: Stages, warp: i32, cursor: Cursor
    ) -> Cursor:
        """Tokens past the last keep what the stage held. Their sums are never written."""
        each = i32(u32(work.tokens + ring_warps - 1) // u32(ring_warps))
        skipped, first = i32(warp * each), work.first_k_tile * k_tile_blocks
        words = i32(min(i32(work.tokens - skipped), each) * K_BLOCK_WORDS)
        source = xq.words + (first * xq.tokens + work.first_token + skipped) * K_BLOCK_WORDS
        for _ in nl.span(first, work.end_k_tile * k_tile_blocks, depth):
            stage, barrier = cursor[0], full(ACTIVATIONS, cursor[0])
            nl.wait_for_phase(empty(ACTIVATIONS, stage), cursor[1] ^ 1)
            if words:
                for number in nl.unroll(depth):
                    target = staged_activations(stages, stage, number) + skipped * K_BLOCK_WORDS
                    copy(target, source + number * xq.tokens * K_BLOCK_WORDS, words, barrier)
            nl.arrive_after_copies(barrier, i32(depth * words))
            source = source + depth * xq.tokens * K_BLOCK_WORDS
            cursor = advance(cursor, stages.of_activations)
        return cursor

    return copy_activations


def make_producer(operands: Operands, config: TileConfig) -> Callable[..., Any]:
    copy_weights = _make_copy_weights(operands, config)
    copy_activations = _make_copy_activations(operands, config)
    first_activation_warp = CONSUMER_WARPS + config.weight_warps

    @nl.device_function
    def produce(
        tiles: Tiles, xq: Swizzled, schedule: Schedule, segments: Segments, stages: Stages
    ) -> None:
        """Weights need not wait for earlier kernels, since no kernel overlaps their repacking."""
        warp, cursor = nl.uniform_warp_index(), (i32(0), i32(0))
        for number in nl.span(0, MOST_PIECES, 1):
            work = work_at(schedule, segments, xq.tokens, number)
            if not work.tokens:
                break
            if warp < first_activation_warp:
                own = i32(warp - CONSUMER_WARPS)
                cursor = copy_weights(tiles, segments, work, stages, own, cursor)
            else:
                nl.wait_for_earlier_kernels()
                own = i32(warp - first_activation_warp)
                cursor = copy_activations(xq, work, stages, own, cursor)
            if work.is_last:
                break
        nl.wait_for_copies()

    return produce
