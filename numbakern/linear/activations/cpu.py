"""Quantizing activations on the CPU, and the epilogue that writes a product's results."""

from collections.abc import Callable
from typing import Any

from numbakern.linear import activations
from numbakern.linear.activations import SCALE, SUMS, Activations, Layout
from numbakern.linear.formats import GROUP, GROUP_QUADS, MAGNITUDE_MASK
from numbakern.linear.repack.cpu import TILE_ROWS
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Lanes, Pointer, f32, i8, i32, i64, u16, u32

_GroupFloats, _GroupInts = nl.Vec(f32, GROUP), nl.Vec(i32, GROUP)
_HalfGroupCodes = nl.Vec(i8, GROUP // 2)
_one_group = nl.local_array(f32, GROUP)
INPUTS_PER_NANOSECOND = 2
_BFLOAT16_NAN = 0x7FC0


def _make_load_floats(lanes: int) -> Callable[..., Any]:
    singles, halves = nl.Vec(f32, lanes), nl.Vec(u16, lanes)

    @nl.device_function
    def load_floats(source: nl.Floats, start: i64) -> Lanes:
        if source.code == nl.FLOAT32_CODE:
            return nl.load(singles, nl.cast(source.data, f32) + start)
        bits = nl.resize(i32, nl.load(halves, nl.cast(source.data, u16) + start))
        is_half = source.code == nl.FLOAT16_CODE
        return nl.half_to_float(bits) if is_half else nl.word_to_float(bits << 16)

    return load_floats


_load_group, _load_tile = _make_load_floats(GROUP), _make_load_floats(TILE_ROWS)


@nl.device_function
def read_group(x: nl.Floats, start: i64, left: i64) -> Lanes:
    """Zeros follow the `left` inputs that exist from `start` on."""
    if left >= GROUP:
        return _load_group(x, start)
    staged = _one_group()
    nl.store(staged, nl.splat(_GroupFloats, 0))
    for i in range(left):
        staged[i] = nl.read_float(x, start + i)
    return nl.load(_GroupFloats, staged)


@nl.device_function
def write_group(values: Lanes, x_group: Pointer[u32], layout: Layout) -> None:
    _, parts, centre = layout
    if not parts:
        nl.store(x_group, values)
        return
    magnitudes = nl.bitcast(_GroupInts, values) & MAGNITUDE_MASK
    scale, inverse = activations.scale_for(nl.reduce_max(magnitudes))
    biased = nl.bitcast(_GroupInts, values * inverse + f32(nl.ROUNDING_BIAS))
    nl.store(x_group, nl.resize(i8, biased))
    nl.cast(x_group, f32)[SCALE] = scale
    front = nl.resize(i32, nl.load(_HalfGroupCodes, x_group))
    back = nl.resize(i32, nl.load(_HalfGroupCodes, x_group + GROUP_QUADS // 2))
    for part in nl.unroll(2):
        codes = back if part else front if parts == 2 else front + back
        if centre:
            x_group[SUMS + part] = nl.starting_sum(codes, centre)
        else:
            nl.cast(x_group, f32)[SUMS + part] = scale * nl.to_float(nl.reduce_add(codes))


@jit.CpuKernel
def quantize_activations(token_tile: i64, x: nl.Floats, columns: i64, xq: Activations) -> None:
    """Write x[M, K] as int8 or float32 groups. A task owns a token tile."""
    tile_tokens = xq.layout.tile_tokens
    for group in range(xq.groups):
        for token in range(token_tile * tile_tokens, (token_tile + 1) * tile_tokens):
            left = columns - group * GROUP if token < xq.tokens else 0
            values = read_group(x, token * columns + group * GROUP, left)
            write_group(values, activations.locate_group(xq, token, group), xq.layout)


def prepare_activations(
    context: CpuContext, x: nl.Floats, tokens: int, columns: int, groups: int, layout: Layout
) -> Activations:
    (words,) = context.scratch(activations.activation_bytes(tokens, groups, layout))
    xq = Activations(words, tokens, groups, layout)
    nanoseconds = tokens * (columns // INPUTS_PER_NANOSECOND)
    tasks = nl.ceil_div(tokens, layout.tile_tokens)
    context.launch(quantize_activations, tasks, nanoseconds, x, columns, xq)
    return xq


@nl.device_function
def write_tile(
    sums: Pointer[Any], first_row: i64, rows: i64, bias: nl.Floats, out: nl.Floats, token: i64
) -> None:
    """Write a tile's results for one token to out[M, N]: the vector at `sums`, plus the bias."""
    start = token * rows + first_row
    if first_row + TILE_ROWS > rows:
        for lane in range(rows - first_row):
            shift = nl.read_float_or_zero(bias, first_row + lane)
            nl.write_float(out, start + lane, nl.cast(sums, f32)[lane] + shift)
        return
    results = sums[0] + _load_tile(bias, first_row) if nl.address_of(bias.data) else sums[0]
    if out.code == nl.FLOAT32_CODE:
        nl.store(nl.cast(out.data, f32) + start, results)
    elif out.code == nl.FLOAT16_CODE:
        nl.store(nl.cast(out.data, u16) + start, nl.resize(u16, nl.float_to_half(results)))
    else:
        is_number, bits = results == results, nl.bitcast(nl.IntVec, results)
        nearest = nl.select(is_number, nl.nearest_bfloat16(bits), _BFLOAT16_NAN)
        nl.store(nl.cast(out.data, u16) + start, nl.resize(u16, nearest))


@nl.device_function
def prefetch_results(first_row: i64, rows: i64, out: nl.Floats, token: i64) -> None:
    """Ask for the line that `write_tile` will write, which is a whole row from the last token's."""
    nl.prefetch_far(nl.floats_from(out, token * rows + first_row).data)
