"""Choosing a GEMM's tile configuration, and its split-K."""

import functools
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

from numbakern.linear.activations import HALF_WORDS, INT8_WORDS
from numbakern.linear.formats import GROUP, Format
from numbakern.linear.formats.ggml import FORMATS, QUANTIZED
from numbakern.linear.gemm.mma import MainLoop
from numbakern.linear.gemm.mma.half import half_main_loop
from numbakern.linear.gemm.mma.int8 import int8_main_loop
from numbakern.linear.gemm.mma.tf32 import float_main_loop
from numbakern.runtime import lang as nl
from numbakern.runtime.host.tracing import pure

#: Writing and adding a split's sums takes about as long as multiplying this many columns.
_SPLIT_COST = 1500
#: Splits tried beyond the fewest; and the times they may fill the GPU, which bounds scratch memory.
_EXTRA_SPLITS, _MOST_FILLS = 3, 4


class TileConfig(NamedTuple):
    """A main loop, for one size of token tile."""

    make_main_loop: Callable[[Format, int], MainLoop]
    #: The size of a group of activations.
    group_words: int
    #: The groups of K in one iteration of the main loop.
    iteration_groups: int
    tile_tokens: int
    #: The thread blocks whose registers fit an SM.
    blocks_per_sm: int

    def __str__(self) -> str:
        """It ends a kernel's name, which `--precompile` searches for formats such as "f32"."""
        return f"{self.make_main_loop.__name__.removesuffix('_main_loop')}_{self.tile_tokens}"

    def k_tile_units(self, format_: Format) -> int:
        """A k-tile is the fewest units that make whole iterations."""
        return max(self.iteration_groups // format_.unit_groups, 1)


INT8 = (
    TileConfig(int8_main_loop, INT8_WORDS, iteration_groups=4, tile_tokens=4, blocks_per_sm=5),
    TileConfig(int8_main_loop, INT8_WORDS, iteration_groups=4, tile_tokens=8, blocks_per_sm=5),
    TileConfig(int8_main_loop, INT8_WORDS, iteration_groups=4, tile_tokens=16, blocks_per_sm=4),
)
HALF = TileConfig(half_main_loop, HALF_WORDS, iteration_groups=2, tile_tokens=64, blocks_per_sm=3)
TF32 = TileConfig(float_main_loop, GROUP, iteration_groups=1, tile_tokens=32, blocks_per_sm=3)
VARIANTS = [*product(QUANTIZED, (*INT8, HALF)), *product(FORMATS, [TF32])]
#: Beyond this, one token tile of halves is quicker than several of int8.
_MOST_INT8_TOKENS = 32


@pure
@functools.lru_cache(maxsize=1024)
def choose_k_tiles_per_split(
    multiprocessors: int, blocks_per_sm: int, blocks: int, k_tiles: int, k_tile_columns: int
) -> int:
    """Enough splits to fill the GPU, or a few more if they share the work out more evenly."""

    def cost(k_tiles_per_split: int) -> int:
        splits = nl.ceil_div(k_tiles, k_tiles_per_split)
        waves = nl.ceil_div(blocks * splits, multiprocessors)
        return waves * (k_tiles_per_split * k_tile_columns + _SPLIT_COST)

    slots = multiprocessors * blocks_per_sm
    fewest = max(slots // blocks, 1)
    most = min(fewest + _EXTRA_SPLITS, max(_MOST_FILLS * slots // blocks, 1))
    return min((nl.ceil_div(k_tiles, splits) for splits in range(fewest, most + 1)), key=cost)


def config_for(quantize_x: bool, tokens: int) -> TileConfig:
    if not quantize_x:
        return TF32
    if tokens > _MOST_INT8_TOKENS:
        return HALF
    return next((config for config in INT8 if tokens <= config.tile_tokens), INT8[-1])
