"""How the GPU's thread blocks share a GEMM: whole tiles in turns, and then stream-K.

A *tile* of the result is a panel by a token tile. A launch has no more blocks than the GPU holds.
They take the first panels' tiles whole. The k-tiles of the other panels then form one line, which
is cut into equal shares; a *team* of blocks, one for each token tile, takes a share. So all tokens
are summed in the same order. The block with a tile's first k-tile adds the others' sums to its own.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from numbakern.linear.formats import WORD_BYTES
from numbakern.linear.gemm.cuda_configs import Operands, Stages, TileConfig, fit_stages
from numbakern.runtime import lang as nl
from numbakern.runtime.host.tracing import pure
from numbakern.runtime.lang import Pointer, i32, i64, u32

#: Only a bound for loops.
MOST_PIECES = 1 << 30


class Schedule(NamedTuple):
    panels: u32
    token_tiles: u32
    tile_tokens: u32
    k_tiles: u32
    whole_panels: u32
    share: u32


class Segments(NamedTuple):
    """For a grouped product, in which each token tile has its own expert."""

    #: [token tiles, 4]: the expert, the first token, the number of tokens, and a spare word. Unused
    #: tiles come last, and have no tokens. It is absent for a single matrix.
    table: Pointer[u32]
    expert_words: i64
    #: A second stack of the same shape may follow, with its panels and results after the first's.
    stacks: u32
    second_words: i64
    second_bias: nl.Floats


class Work(NamedTuple):
    """Some k-tiles of one tile."""

    expert: i32
    is_second: bool
    panel: i32
    first_token: i32
    #: None once the block's work is done.
    tokens: i32
    first_k_tile: i32
    end_k_tile: i32
    #: Where this is known, it spares the divisions of another look, which take half a microsecond.
    is_last: bool


@nl.device_function
def block_rank() -> u32:
    """In reverse, so that a block waits only for those that the GPU has started before it."""
    return u32(nl.block_count() - 1 - nl.block_index())


@nl.device_function
def _locate(schedule: Schedule, is_grouped: bool, number: u32) -> Any:
    """A panel, a token tile, a range of k-tiles, and `is_last`. Neighbours share what is larger."""
    _, token_tiles, _, k_tiles, whole_panels, share = schedule
    rank, blocks, whole_tiles = block_rank(), u32(nl.block_count()), whole_panels * token_tiles
    tile = u32(rank + number * blocks)
    if tile < whole_tiles:
        by_panel = is_grouped or token_tiles > whole_panels
        major, minor = divmod(tile, whole_panels if by_panel else token_tiles)
        panel, token_tile = (minor, major) if by_panel else (major, minor)
        is_last = whole_panels == schedule.panels and u32(tile + blocks) >= whole_tiles
        return panel, token_tile, i32(0), i32(k_tiles), is_last
    team, token_tile = divmod(rank, token_tiles)
    start = u32(team * share)
    # A share is at most a panel's k-tiles, and so has one piece or two.
    later = u32(u32(start // k_tiles) + (u32(tile - whole_tiles) >= blocks))
    first, panel = i32(start - later * k_tiles), u32(whole_panels + later)
    end = i32(min(i32(first + share), i32(k_tiles)) if panel < schedule.panels else 0)
    return panel, token_tile, max(first, i32(0)), end, i32(first + share) <= i32(k_tiles)


@nl.device_function
def work_at(schedule: Schedule, segments: Segments, all_tokens: i64, number: i32) -> Work:
    """This block's numbered piece of work."""
    is_grouped = nl.address_of(segments.table) != 0
    panel, token_tile, first, end, is_last = _locate(schedule, is_grouped, u32(number))
    expert, first_token = u32(0), u32(token_tile * schedule.tile_tokens)
    tokens = u32(min(u32(all_tokens - first_token), schedule.tile_tokens) if first < end else 0)
    if is_grouped and first < end:
        expert, first_token, tokens, _ = nl.load_4_words(segments.table + 4 * i64(token_tile))
    is_second = segments.stacks == 2 and 2 * panel >= schedule.panels
    panel = u32(panel - (schedule.panels >> 1) if is_second else panel)
    return Work(
        i32(expert), is_second, i32(panel), i32(first_token), i32(tokens), first, end, is_last
    )


class Launch(NamedTuple):
    #: Its place among the operands' configurations.
    config: int
    blocks: int
    shared_bytes: int
    stages: Stages
    schedule: Schedule


#: Nanoseconds on an H100: to end a piece of work, and to begin joining a split tile.
_ENDING, _JOINING = 600, 1200
#: An SM's bytes in a nanosecond: of weights, and of results or another block's sums.
_WEIGHT_RATE, _SUM_RATE = 28, 70


def _nanoseconds(operands: Operands, config: TileConfig, blocks: int, schedule: Schedule) -> float:
    """An estimate, which only has to rank launches."""
    format_, units, width = operands.format, operands.k_tile_units(config), schedule.tile_tokens
    arithmetic = (config.cost[0] + config.cost[1] * width) * units * format_.unit_weights / 256
    k_tile = max(arithmetic, config.panel_rows * units * format_.unit_bytes / _WEIGHT_RATE)
    sums = WORD_BYTES * width * config.panel_rows / _SUM_RATE
    turns = nl.ceil_div(schedule.whole_panels * schedule.token_tiles, blocks)
    total = turns * (schedule.k_tiles * k_tile + _ENDING + sums)
    if schedule.whole_panels < schedule.panels:
        others = nl.ceil_div(schedule.k_tiles, schedule.share) - 1
        # Unless shares divide a panel evenly, blocks have two pieces.
        endings = 2 if schedule.k_tiles % schedule.share else 1
        total += schedule.share * k_tile + endings * (_ENDING + sums)
        total += _JOINING + others * (_ENDING / 4 + sums) + sums
    return total


def _launches(
    operands: Operands, gpu: Any, rows: int, units: int, tokens: int
) -> Iterator[tuple[float, Launch]]:
    for number, config in enumerate(operands.configs(gpu.features)):
        panels, k_tiles = nl.ceil_div(rows, config.panel_rows), operands.k_tiles(config, units)
        for width in config.widths:
            if not (fitted := fit_stages(operands, config, width, gpu.shared_bytes)):
                break
            # Two blocks on one SM would leave another SM idle.
            stages, shared_bytes = fitted[0], max(fitted[1], gpu.shared_bytes // 2)
            tiles = nl.ceil_div(tokens, width)
            for blocks, whole, share in _divisions(gpu.multiprocessors, panels, tiles, k_tiles):
                schedule = Schedule(panels, tiles, width, k_tiles, whole, share)
                launch = Launch(number, blocks, shared_bytes, stages, schedule)
                yield _nanoseconds(operands, config, blocks, schedule), launch


def _divisions(slots: int, panels: int, tiles: int, k_tiles: int) -> Iterator[tuple[int, int, int]]:
    """The blocks, the whole panels and the share."""
    yield min(panels * tiles, slots), panels, k_tiles
    teams = slots // tiles
    if rest := teams and panels % teams:
        for used in {teams, *(rest * n for n in (2, 3, 4, 8) if rest * n < teams)}:
            share = nl.ceil_div(rest * k_tiles, used)
            needed = teams if rest < panels else nl.ceil_div(rest * k_tiles, share)
            if share < k_tiles:
                yield needed * tiles, panels - rest, share


def fit_on(
    gpu: Any, operands: Operands, config: TileConfig, width: int
) -> tuple[Stages, int, int] | None:
    """The stages, their bytes, and the blocks that the GPU then holds."""
    for blocks in range(config.blocks_per_sm, 0, -1):
        # The driver keeps a kilobyte for each block.
        room = (gpu.shared_bytes + 1024) // blocks - 1024
        if fitted := fit_stages(operands, config, width, room):
            return *fitted, blocks * gpu.multiprocessors
    return None


def choose_for_segments(
    gpu: Any, operands: Operands, expected: int, most: int
) -> tuple[TileConfig, int]:
    """The first configuration that holds the `expected` tokens, and a width for up to `most`."""
    configs = operands.configs(gpu.features)
    wanted = next(
        (at for at, c in enumerate(configs) if expected <= c.widths[-1]), len(configs) - 1
    )
    return next(
        (config, width)
        for config in configs[wanted::-1]
        for narrower, width in reversed([*itertools.pairwise((0, *config.widths))])
        if narrower < most and fit_on(gpu, operands, config, width)
    )


@pure
@functools.lru_cache(maxsize=4096)
def choose_launch(gpu: Any, format_: Any, code: int, rows: int, units: int, tokens: int) -> Launch:
    """`tokens` is a multiple of 8."""
    return min(_launches(Operands(format_, code), gpu, rows, units, tokens))[1]
