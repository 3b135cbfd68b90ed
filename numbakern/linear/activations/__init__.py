"""Quantizing x into the activations that GEMV and GEMM read, one group of 32 inputs at a time.

They are stored as [token tiles, groups, tokens in a tile, words]. A *token tile* is the tokens that
a kernel multiplies together, so it finds their groups at constant distances. Inputs and tokens past
the end are zero. A group is one of these:

- int8: 32 codes, their scale, and a sum for each part. For weights with a centre, the sum is the
  integer at which the part's dot product starts. For others, it is the scale times the sum of the
  part's codes. Floats are float32, since halves could overflow.
- float32, for precise products and float weights: the 32 inputs as they are.

The GPU's GEMM has a layout of its own: `cuda_swizzled`.
"""

from typing import NamedTuple

from numbakern.linear.formats import GROUP, GROUP_QUADS, WORD_BYTES, Format
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32

#: The words of an int8 group that follow its codes.
SCALE, SUMS = GROUP_QUADS, GROUP_QUADS + 1
#: A multiple of four, so that every group is aligned for 16-byte loads.
INT8_WORDS = 12
INT8_MAX = 127
#: Below this, a divisor counts as zero, since the quotient could overflow.
SMALLEST_DIVISOR = 1e-36


def group_words(quantize_x: bool) -> int:
    return INT8_WORDS if quantize_x else GROUP


class Layout(NamedTuple):
    """What a GEMV or GEMM kernel expects of its activations."""

    tile_tokens: i32  # a power of two
    parts: i32  # 0 for float32 groups
    centre: i32


class Activations(NamedTuple):
    words: Pointer[u32]
    tokens: i64
    groups: i64  # in a token, padded to whole units
    layout: Layout


def layout_for(format_: Format, quantize_x: bool, tile_tokens: int, centre: int = 0) -> Layout:
    return Layout(tile_tokens, format_.codes.parts if format_.codes and quantize_x else 0, centre)


def activation_bytes(tokens: int, groups: int, layout: Layout) -> int:
    padded = nl.ceil_div(tokens, layout.tile_tokens) * layout.tile_tokens
    return WORD_BYTES * padded * groups * group_words(layout.parts > 0)


@nl.device_function
def locate_group(xq: Activations, token: i64, group: i64) -> Pointer[u32]:
    tile_tokens = xq.layout.tile_tokens
    in_tile = token & tile_tokens - 1
    number = (token - in_tile) * xq.groups + group * tile_tokens + in_tile
    return xq.words + number * (INT8_WORDS if xq.layout.parts else GROUP)


@nl.device_function
def scale_for(amax_bits: i32) -> tuple[f32, f32]:
    """The scale and its inverse, for a group whose largest magnitude has these bits.

    Comparing bits puts a NaN above every number, so that it reaches the scale and the result.
    """
    amax = nl.bits_to_float(amax_bits)
    return amax / f32(INT8_MAX), f32(INT8_MAX) / amax if amax > f32(SMALLEST_DIVISOR) else f32(0)
