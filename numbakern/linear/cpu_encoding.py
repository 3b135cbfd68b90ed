"""The kernels that write ggml's blocks from floats."""

import functools
from typing import Any

import numpy as np

from numbakern.linear.cpu_fitting import Fields, Range, Scheme, fit_block
from numbakern.linear.format import GROUP, Format, PowerOfTwo
from numbakern.linear.packing import packing_of
from numbakern.linear.tiles import GgmlRows, ggml_rows, move_word
from numbakern.linear.types_32 import Q8_0
from numbakern.runtime.cpu.features import LANES
from numbakern.runtime.cpu.kernel import CpuKernel
from numbakern.runtime.cpu.simd import FloatVec, IntVec, lanes_to_bits, splat
from numbakern.runtime.language import (
    Pointer,
    cast,
    f32,
    float_to_half,
    helper,
    i8,
    i32,
    i64,
    local_array,
    u8,
    u32,
)
from numbakern.runtime.operands import Floats, floats, read_float
from numbakern.runtime.unrolling import span

_HALF_INFINITY, _INFINITY, _SMALLEST_HALF = 0x7C00, float("inf"), 2.0**-24
#: No type with halves reaches this far, and up to here a fit's sums stay finite.
_BEYOND_HALVES = 1e9
_Q8_0_BYTES = Q8_0.block_bytes
_MOST_WEIGHTS, _MOST_FIELDS = 256, 256 + 2 * 16 + 2
_one_group, _one_word = local_array(f32, GROUP), local_array(IntVec, 1)
_one_block, _all_fields = local_array(FloatVec, _MOST_WEIGHTS), local_array(IntVec, _MOST_FIELDS)


@helper
def _write_q8_0_codes(weights: Pointer[f32], inverse: f32, codes: Pointer[i8]) -> None:
    for i in range(GROUP):
        scaled = weights[i] * inverse
        whole = i32(scaled)  # ggml rounds halves away from zero
        codes[i] = whole + i32(f32(2) * (scaled - f32(whole)))


@helper
def _is_worse_than_zeros(weights: Pointer[f32], scale: f32, codes: Pointer[i8]) -> bool:
    excess = 0.0  # the sum of (decoded - weight)^2 - weight^2, in float64
    for i in range(GROUP):
        decoded = np.float64(codes[i]) * scale
        excess += decoded * (decoded - 2.0 * weights[i])
    return excess > 0


@CpuKernel
def encode_q8_0(
    row: i64, values: Floats, blocks: i64, data: Pointer[u8], failed: Pointer[u8]
) -> None:
    """values: [rows, blocks * 32]. data: [rows, blocks * 34]. failed: [rows]. A task owns a row.

    At eight bits a search gains little, so this writes the same bytes as ggml. Those codes suit the
    scale before it is rounded, and rounding to the smallest half can double it. Where they are then
    worse than zeros, they are chosen again for the half.
    """
    weights = _one_group()
    for block in range(row * blocks, (row + 1) * blocks):
        peak, has_nan = f32(0), False
        for i in range(GROUP):
            weights[i] = read_float(values, block * GROUP + i)
            peak, has_nan = max(peak, abs(weights[i])), has_nan | (weights[i] != weights[i])
        scale, target = peak / f32(127), data + block * _Q8_0_BYTES
        half = float_to_half(scale)
        if has_nan or half >= _HALF_INFINITY:
            failed[row] = 1
            return
        inverse = f32(1) / scale if scale > f32(1e-36) else f32(0)
        target[0], target[1], codes = half, half >> 8, cast(target, i8) + 2
        _write_q8_0_codes(weights, inverse, codes)
        if half == 1 and _is_worse_than_zeros(weights, f32(_SMALLEST_HALF), codes):
            _write_q8_0_codes(weights, f32(1 / _SMALLEST_HALF), codes)


@helper
def _read_block(values: Floats, start: i64, count: i64, limit: f32, lane: Pointer[f32]) -> bool:
    """Fill one lane of `count` vectors. Gives whether every weight is below `limit`."""
    fits = True
    for i in range(count):
        lane[i * LANES] = read_float(values, start + i)
        fits &= abs(lane[i * LANES]) < limit
    return fits


@helper
def _fields_of(first: Pointer[Any], block: i64, blocks: i64, scheme: Scheme) -> Fields:
    weights, parts = scheme.block_parts * scheme.part_weights, scheme.block_parts
    part_scales = first + (blocks * weights + block * parts)
    scale = first + (blocks * (weights + 2 * parts) + block)
    return Fields(
        first + block * weights, part_scales, part_scales + blocks * parts, scale, scale + blocks
    )


@CpuKernel
def encode_by_search(
    task: i64,
    values: Floats,
    rows: i64,
    blocks: i64,
    scheme: Scheme,
    sources: Pointer[i32],
    ggml: GgmlRows,
    failed: Pointer[u8],
) -> None:
    """values: [rows, blocks, weights]. failed: [rows]. Each of a task's lanes owns a row."""
    weights, fields, word = _one_block(), _all_fields(), _one_word()
    count, first_row = scheme.block_parts * scheme.part_weights, task * LANES
    unit_blocks = 2 if count == GROUP else 1
    limit = f32(_INFINITY if scheme.has_power_scale else _BEYOND_HALVES)
    for block in range(blocks):
        for lane in range(LANES):
            row = min(first_row + lane, rows - 1)
            start = (row * blocks + block) * count
            failed[row] |= not _read_block(values, start, count, limit, cast(weights, f32) + lane)
        size = fit_block(
            weights, scheme, _fields_of(fields, block % unit_blocks, unit_blocks, scheme)
        )
        overflows, lanes = lanes_to_bits(size == f32(_INFINITY)), min(rows - first_row, LANES)
        for lane in range(lanes):
            failed[first_row + lane] |= overflows >> lane & 1
        if (block + 1) % unit_blocks and block + 1 < blocks:
            continue
        for number in range(ggml.unit_words):
            word[0] = splat(IntVec, 0)
            for bit in span(0, 32, 1):
                source = sources + 3 * (32 * number + bit)
                word[0] = word[0] | (fields[source[0]] >> source[1] & 1 ^ source[2]) << bit
            for lane in range(lanes):
                unit, own = block // unit_blocks, cast(word, u32) + lane
                move_word(ggml, first_row + lane, unit, number, own, False)


@functools.cache
def _scheme_of(format_: Any) -> Scheme:
    codes, packing = format_.codes, packing_of(format_)
    levels = Range(codes.lowest - codes.centre, codes.highest - codes.centre)
    table = sorted((level - codes.centre, code) for code, level in enumerate(codes.table))
    entries: Any = np.array(table, np.float32)
    return Scheme(
        levels,
        entries,
        len(table),
        2.5 if table else 0.1 if levels.highest < 8 else 0.2,
        GROUP // codes.parts,
        format_.block_groups * codes.parts,
        Range(*packing.part_scales),
        Range(*packing.part_offsets),
        codes.offset.times if codes.offset else 0,
        int(isinstance(codes.scale, PowerOfTwo)),
    )


def encode(values: np.ndarray, format_: Format, data: np.ndarray) -> np.ndarray:
    """Write dense `values` into `data`. Gives which rows the format cannot hold."""
    rows, blocks = len(values), values.shape[1] // format_.block_weights
    failed = np.zeros(rows, bool)
    if format_ is Q8_0:
        encode_q8_0.launch(rows, 2 * values.size, floats(values), blocks, data, failed)
    else:
        layout = _scheme_of(format_), packing_of(format_).sources, ggml_rows(data, format_)
        tasks, nanoseconds = -(-rows // LANES), 10 * values.size
        encode_by_search.launch(tasks, nanoseconds, floats(values), rows, blocks, *layout, failed)
    return failed
