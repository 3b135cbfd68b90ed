"""The GPU's GEMM kernels: what they multiply, the shapes of their tiles, and their stages."""

from typing import NamedTuple

from numbakern.linear.activations.cuda_swizzled import IN_ORDER, K_BLOCK_WORDS, k_block_inputs
from numbakern.linear.formats import MOST_UNIT_WEIGHTS, WORD_BYTES, Format
from numbakern.linear.formats.e4m3 import F8_E4M3
from numbakern.linear.formats.floats import BF16, F16
from numbakern.linear.formats.ggml import FORMATS, QUANTIZED
from numbakern.linear.repack.cuda import COPY_WORDS, TILE_ROWS
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import i32

CONSUMER_WARPS = 8
MOST_STAGES = 16
#: More only delay the first activations, whose copies queue behind those of the weights.
_MOST_WEIGHT_BYTES, _USUAL_WEIGHT_STAGES = 56 << 10, 3
#: A row's bytes in a k-tile, where that is under 256 weights. Bulk copies under 1 kB are slow.
_LEAST_ROW_BYTES = 128
#: Beside the stages: the mbarriers, and the table of a format that has one.
_BARRIER_BYTES, _GRID_BYTES = 1 << 10, 8 << 10
_WGMMA_CAPABILITY, _BFLOAT16_CAPABILITY = (9, 0), (8, 0)


class TileConfig(NamedTuple):
    """A kernel's shape."""

    uses_wgmma: bool
    #: The MMA instructions that cover a warp's rows.
    row_blocks: int
    #: The numbers of tokens for which it has a main loop. Others are rounded up.
    widths: tuple[int, ...]
    #: The k-blocks in a stage of activations.
    depth: int
    #: The producers. On an H100, a warp starts a bulk copy only every 50 to 80 ns.
    weight_warps: int
    activation_warps: int
    #: Nanoseconds for 256 inputs of a tile of Q4_0, and more for each token, on an H100.
    cost: tuple[float, float]
    #: The thread blocks whose registers fit an SM.
    blocks_per_sm: int = 1

    def __str__(self) -> str:
        kind = "wgmma" if self.uses_wgmma else "mma"
        return f"{kind}_{self.panel_rows}x{self.widths[-1]}"

    @property
    def panel_rows(self) -> int:
        return CONSUMER_WARPS * self.row_blocks * nl.MMA_ROWS

    @property
    def threads(self) -> int:
        return (CONSUMER_WARPS + self.weight_warps + self.activation_warps) * nl.WARP


HOPPER = (
    # It leaves the registers for `swizzle_activations`, and so fetches weights while that runs.
    TileConfig(False, 1, (8, 16), 4, 4, 1, cost=(700, 7), blocks_per_sm=2),
    TileConfig(True, 1, (32, 64, 96, 128), 2, 2, 2, cost=(700, 7)),
    TileConfig(True, 1, (64, 128, 160, 192, 224, 256), 1, 2, 2, cost=(720, 7.5)),
)
OTHERS = (
    TileConfig(False, 1, (8, 16, 32, 64), 2, 8, 2, cost=(700, 19)),
    TileConfig(False, 2, (64, 88), 1, 2, 2, cost=(1400, 28)),
)
TF32 = (TileConfig(False, 1, (8, 16, 32, 64), 1, 4, 2, cost=(1000, 120)),)


class Operands(NamedTuple):
    """Weights, and the dtype in which tensor cores multiply them, as in `nl.Floats`."""

    format: Format
    code: int

    def __str__(self) -> str:
        """It is in a kernel's name, which `--precompile` searches for formats such as "f16"."""
        names = {nl.FLOAT32_CODE: "single", nl.FLOAT16_CODE: "half", nl.BFLOAT16_CODE: "brain"}
        return f"{self.format}-{names[self.code]}"

    @property
    def is_scaled(self) -> bool:
        """Whether tokens and rows are divided by powers of two, to fit halves."""
        return self.code == nl.FLOAT16_CODE and self.format.codes is not None

    @property
    def quad_gap(self) -> int:
        """From a lane's first quad to its second. Neighbours from a grid share most work."""
        if self.format in (F16, BF16) and self.code != nl.FLOAT32_CODE:
            return IN_ORDER
        codes = self.format.codes
        return 1 if codes and codes.grid and codes.parts == 1 else 4

    def k_tiles(self, config: TileConfig, units: int) -> int:
        """A row of no inputs has one, so that its bias is written."""
        return max(nl.ceil_div(units, self.k_tile_units(config)), 1)

    def k_tile_blocks(self, config: TileConfig) -> int:
        return self.k_tile_units(config) * self.format.unit_weights // k_block_inputs(self.code)

    def depth(self, config: TileConfig) -> int:
        return min(config.depth, self.k_tile_blocks(config))

    def configs(self, capability: jit.Capability) -> tuple[TileConfig, ...]:
        if self.code == nl.FLOAT32_CODE:
            return TF32
        return HOPPER if capability == _WGMMA_CAPABILITY else OTHERS

    def k_tile_units(self, config: TileConfig) -> int:
        """`wgmma` takes two k-blocks or more, so that each is decoded while the other is in use."""
        format_, units, least = self.format, 1, 2 if config.uses_wgmma else 1
        while units * format_.unit_weights < MOST_UNIT_WEIGHTS and (
            units * format_.unit_bytes < _LEAST_ROW_BYTES
            or units * format_.unit_weights < least * k_block_inputs(self.code)
        ):
            units *= 2
        return units

    def staged_tile_words(self, config: TileConfig) -> int:
        """With the extra piece, the even rows of two tiles lie in different banks."""
        return self.k_tile_units(config) * self.format.unit_words * TILE_ROWS + COPY_WORDS


#: Float weights that lose nothing in a 16-bit dtype.
_EXACT = (
    *(Operands(format_, nl.FLOAT16_CODE) for format_ in (F16, F8_E4M3)),
    *(Operands(format_, nl.BFLOAT16_CODE) for format_ in (BF16, F8_E4M3)),
)
_IN_16_BITS = (*_EXACT, *(Operands(format_, nl.FLOAT16_CODE) for format_ in QUANTIZED))
VARIANTS = [
    *((operands, config) for operands in _IN_16_BITS for config in (*HOPPER, *OTHERS)),
    *((Operands(format_, nl.FLOAT32_CODE), config) for format_ in FORMATS for config in TF32),
]


def _has_dtype(capability: jit.Capability, code: int) -> bool:
    return code != nl.BFLOAT16_CODE or capability >= _BFLOAT16_CAPABILITY


def suits(operands: Operands, config: TileConfig, capability: jit.Capability) -> bool:
    return config in operands.configs(capability) and _has_dtype(capability, operands.code)


def operands_for(
    format_: Format, quantize_x: bool, x_code: int, capability: jit.Capability
) -> Operands:
    if quantize_x:
        return Operands(format_, nl.FLOAT16_CODE)
    is_exact = (format_, x_code) in _EXACT and _has_dtype(capability, x_code)
    return Operands(format_, x_code if is_exact else nl.FLOAT32_CODE)


class Stages(NamedTuple):
    """Shared memory: a ring of a token tile's k-blocks, and then one of a panel's k-tiles."""

    of_activations: i32
    of_weights: i32
    activation_words: i32
    k_block_words: i32


def fit_stages(
    operands: Operands, config: TileConfig, width: int, shared_bytes: int
) -> tuple[Stages, int] | None:
    """And their bytes. There are none if two of each do not fit."""
    has_grid = operands.format.codes and operands.format.codes.grid
    room = (shared_bytes - _BARRIER_BYTES - (_GRID_BYTES if has_grid else 0)) // WORD_BYTES
    x_words = operands.depth(config) * width * K_BLOCK_WORDS
    w_words = operands.staged_tile_words(config) * config.panel_rows // TILE_ROWS
    x_stages = min(4 if config.depth == 1 else 3, (room - 2 * w_words) // x_words)
    if x_stages < 2:
        return None
    wanted = max(_MOST_WEIGHT_BYTES // (WORD_BYTES * w_words), _USUAL_WEIGHT_STAGES)
    w_stages = min((room - x_stages * x_words) // w_words, wanted, MOST_STAGES)
    x_stages = min((room - w_stages * w_words) // x_words, MOST_STAGES)
    words = x_stages * x_words + w_stages * w_words
    return Stages(x_stages, w_stages, x_words, width * K_BLOCK_WORDS), WORD_BYTES * words
