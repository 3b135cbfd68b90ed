"""Quantizing activations for the GPU's GEMV."""

from typing import Any

from numbakern.linear import formats
from numbakern.linear.activations import SCALE, Activations, locate_group, scale_for
from numbakern.linear.formats import GROUP_QUADS, QUAD
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import KERNEL_FLOATS
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32

_THREADS = 128
_one_quad = nl.local_array(f32, QUAD)
_FLOAT_KINDS = len(KERNEL_FLOATS)
#: Selectors for `nl.permute`, which join the lowest byte of two words, or the lowest two.
_LOW_BYTES, _LOW_PAIRS = 0x40, 0x5410


@nl.device_function
def read_pairs(
    x: nl.Floats, start: i64, left: i64, count: i64, gap: i64, values: Pointer[f32]
) -> None:
    """Pairs that start `gap` apart. Zeros follow the `left` values that exist from `start` on."""
    last = i32(min(max(left, 0), count * gap) - 1)
    # A copy of the loop for each dtype: with no branch between them, loads are in flight together.
    for code in nl.unroll(_FLOAT_KINDS):
        if x.code == code and last >= 0:
            known = nl.Floats(x.data + start * (4 if code == nl.FLOAT32_CODE else 2), i32(code))
            for i in nl.unroll(2 * count):
                values[i] = nl.read_float(known, min(u32(i // 2 * gap + i % 2), u32(last)))
    for i in nl.unroll(2 * count):
        values[i] = values[i] if i32(i // 2 * gap + i % 2) <= last else f32(0)


@nl.device_function
def _two_codes(values: Pointer[f32], inverse: f32) -> u32:
    first, second = nl.round_to_int(values[0] * inverse), nl.round_to_int(values[1] * inverse)
    return nl.permute(first, second, _LOW_BYTES)


@nl.device_function
def _sum_word(code_sum: i32, scale: f32, centre: i32) -> u32:
    return u32(-centre * code_sum if centre else nl.float_bits(scale * nl.to_float(code_sum)))


@nl.device_function
def write_quad(values: Pointer[f32], xq: Activations, x_group: Pointer[u32], number: i64) -> None:
    """Write a token's numbered quad into its group. A whole warp calls it, for quads in order."""
    in_group, amax, (_, parts, centre) = number & GROUP_QUADS - 1, i32(0), xq.layout
    for i in nl.unroll(QUAD):
        amax = max(amax, i32(nl.float_bits(values[i]) & formats.MAGNITUDE_MASK))
    scale, inverse = scale_for(nl.warp_max_by_shuffles(amax, 1, GROUP_QUADS))
    codes = nl.permute(_two_codes(values, inverse), _two_codes(values + 2, inverse), _LOW_PAIRS)
    quad_sum = nl.dp4a(codes, formats.EACH_BYTE, 0)
    half_sum = nl.warp_integer_sum_by_shuffles(quad_sum, 1, GROUP_QUADS // 2)
    code_sum = nl.warp_integer_sum_by_shuffles(half_sum, GROUP_QUADS // 2, GROUP_QUADS)
    if number >> 3 >= xq.groups:
        return
    if not parts:
        nl.store_4_words(x_group + in_group * QUAD, nl.load_4_words(values))
        return
    x_group[in_group] = codes
    if in_group == 0:
        first = _sum_word(half_sum if parts == 2 else code_sum, scale, centre)
        second = _sum_word(i32(code_sum - half_sum), scale, centre)
        nl.store_4_words(x_group + SCALE, (u32(nl.float_bits(scale)), first, second, u32(0)))


@jit.cuda_kernel(_THREADS)
def quantize_activations(x: nl.Floats, columns: i64, xq: Activations) -> None:
    """Write x[K] as int8 or float32 groups. Eight lanes own a group, and a thread four inputs."""
    number = nl.grid_thread()
    x_group, values = locate_group(xq, 0, number >> 3), _one_quad()
    nl.wait_for_inputs()
    read_pairs(x, number * QUAD, columns - number * QUAD, QUAD // 2, 2, values)
    write_quad(values, xq, x_group, number)


def prepare_activations(context: Any, x: nl.Floats, columns: int, xq: Activations) -> None:
    blocks = nl.ceil_div(xq.groups * GROUP_QUADS, _THREADS)
    context.launch(quantize_activations, blocks, x, columns, xq)
