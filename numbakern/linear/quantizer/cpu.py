"""The kernels that write ggml's blocks from floats."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from numbakern.linear.activations import INT8_MAX, SMALLEST_DIVISOR
from numbakern.linear.formats import GROUP, MOST_UNIT_WEIGHTS, Format, PowerOfTwo
from numbakern.linear.formats.blocks_of_32 import Q8_0
from numbakern.linear.formats.e4m3 import F8_E4M3
from numbakern.linear.formats.ggml import PLAIN
from numbakern.linear.formats.low_bits import Q1_0, TQ1_0, TQ2_0
from numbakern.linear.quantizer import fitting
from numbakern.linear.quantizer.fitting import MOST_PARTS, Fields, Range, Scheme
from numbakern.linear.quantizer.packing import block_parts, pack_ternary, packing_of
from numbakern.linear.repack import GgmlRows, ggml_rows, repack_word
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, f32, i8, i32, i64, u8, u32

_HALF_INFINITY, _INFINITY, _SMALLEST_HALF = 0x7C00, float("inf"), 2.0**-24
#: No type with halves reaches this far, and up to here a fit's sums stay finite.
_BEYOND_HALVES = 1e9
_Q8_0_BYTES = Q8_0.block_bytes
#: A unit's codes, and a scale and an offset for each part and for the block.
_MOST_FIELDS = MOST_UNIT_WEIGHTS + 2 * MOST_PARTS + 2
_NANOSECONDS_PER_Q8_0_WEIGHT, _NANOSECONDS_PER_SEARCHED_WEIGHT = 2, 10
#: Of the largest in its block. So an input that calibration never saw still keeps its weights.
_LEAST_IMPORTANCE = 1e-6
_FLOAT_DTYPES = PLAIN | {F8_E4M3: np.dtype(ml_dtypes.float8_e4m3fn)}
#: The codes of the formats that have fewer than their bits could hold.
_ONLY_CODES = {TQ2_0: (0, 1, 2), Q1_0: (0, 2)}
_one_group, _one_word = nl.local_array(f32, GROUP), nl.local_array(nl.IntVec, 1)
_one_block = nl.local_array(nl.FloatVec, MOST_UNIT_WEIGHTS)
_all_fields = nl.local_array(nl.IntVec, _MOST_FIELDS)


@nl.device_function
def _write_q8_0_codes(weights: Pointer[f32], inverse: f32, codes: Pointer[i8]) -> None:
    for i in range(GROUP):
        scaled = weights[i] * inverse
        whole = i32(scaled)  # ggml rounds halves away from zero
        codes[i] = whole + i32(f32(2) * (scaled - f32(whole)))


@nl.device_function
def _is_worse_than_zeros(weights: Pointer[f32], scale: f32, codes: Pointer[i8]) -> bool:
    excess = 0.0  # the sum of (decoded - weight)^2 - weight^2, in float64
    for i in range(GROUP):
        decoded = np.float64(codes[i]) * scale
        excess += decoded * (decoded - 2.0 * weights[i])
    return excess > 0


@jit.CpuKernel
def quantize_q8_0(
    row: i64, values: nl.Floats, blocks: i64, data: Pointer[u8], failed: Pointer[u8]
) -> None:
    """Quantize values[N, K] into data[N, row bytes], or set failed[N]. A task owns a row.

    At eight bits a search gains little, so this writes the same bytes as ggml. Those codes suit the
    scale before it is rounded, and rounding to the smallest half can double it. Where they are then
    worse than zeros, they are chosen again for the half.
    """
    weights = _one_group()
    for block in range(row * blocks, (row + 1) * blocks):
        amax, has_nan = f32(0), False
        for i in range(GROUP):
            weights[i] = nl.read_float(values, block * GROUP + i)
            amax, has_nan = max(amax, abs(weights[i])), has_nan | (weights[i] != weights[i])
        scale, target = amax / f32(INT8_MAX), data + block * _Q8_0_BYTES
        half = nl.float_to_half(scale)
        if has_nan or half >= _HALF_INFINITY:
            failed[row] = 1
            return
        inverse = f32(1) / scale if scale > f32(SMALLEST_DIVISOR) else f32(0)
        target[0], target[1], codes = half, half >> 8, nl.cast(target, i8) + 2
        _write_q8_0_codes(weights, inverse, codes)
        if half == 1 and _is_worse_than_zeros(weights, f32(_SMALLEST_HALF), codes):
            _write_q8_0_codes(weights, f32(1 / _SMALLEST_HALF), codes)


@nl.device_function
def _read_block(values: nl.Floats, start: i64, count: i64, limit: f32, lane: Pointer[f32]) -> bool:
    """Fill one lane of `count` vectors. Gives whether every weight is below `limit`."""
    fits = True
    for i in range(count):
        lane[i * nl.LANES] = nl.read_float(values, start + i)
        fits &= abs(lane[i * nl.LANES]) < limit
    return fits


@nl.device_function
def _fields_of(first: Pointer[Any], block: i64, blocks: i64, scheme: Scheme) -> Fields:
    weights, parts = scheme.block_parts * scheme.part_weights, scheme.block_parts
    part_scales = first + (blocks * weights + block * parts)
    scale = first + (blocks * (weights + 2 * parts) + block)
    return Fields(
        first + block * weights, part_scales, part_scales + blocks * parts, scale, scale + blocks
    )


@jit.CpuKernel
def quantize_by_search(
    task: i64,
    values: nl.Floats,
    rows: i64,
    blocks: i64,
    importance: Pointer[f32],
    scheme: Scheme,
    sources: Pointer[i32],
    ggml: GgmlRows,
    failed: Pointer[u8],
) -> None:
    """Quantize values[N, K] into ggml's rows, given importance[K], or set failed[N].

    A task's lanes each own a row.
    """
    weights, fields, word = _one_block(), _all_fields(), _one_word()
    count, first_row = scheme.block_parts * scheme.part_weights, task * nl.LANES
    unit_blocks = 2 if ggml.unit_bytes > ggml.block_bytes or count == GROUP else 1
    limit = f32(_INFINITY if scheme.has_power_scale else _BEYOND_HALVES)
    for block in range(blocks):
        for lane in range(nl.LANES):
            row = min(first_row + lane, rows - 1)
            start = (row * blocks + block) * count
            failed[row] |= not _read_block(
                values, start, count, limit, nl.cast(weights, f32) + lane
            )
        own_fields = _fields_of(fields, block % unit_blocks, unit_blocks, scheme)
        size = fitting.fit_block(
            fitting.Weights(weights, importance + block * count), scheme, own_fields
        )
        overflows, lanes = nl.lanes_to_bits(size == f32(_INFINITY)), min(rows - first_row, nl.LANES)
        for lane in range(lanes):
            failed[first_row + lane] |= overflows >> lane & 1
        if (block + 1) % unit_blocks and block + 1 < blocks:
            continue
        for number in range(ggml.unit_words):
            word[0] = nl.splat(nl.IntVec, 0)
            for bit in nl.span(0, 32, 1):
                source = sources + 3 * (32 * number + bit)
                word[0] = word[0] | (fields[source[0]] >> source[1] & 1 ^ source[2]) << bit
            for lane in range(lanes):
                unit, own = block // unit_blocks, nl.cast(word, u32) + lane
                repack_word(ggml, first_row + lane, unit, number, own, False)


def _tries(levels: Range, is_table: bool) -> tuple[float, float]:
    """The first level at which to try a part's extreme weight, and the step to the next."""
    if levels.highest - levels.lowest <= 3 and levels.lowest < 0:
        return 1, 0.2  # with so few levels, it pays to clip it by far
    stride = 2.5 if is_table else 0.1 if levels.highest < 8 else 0.2
    far_end = levels.lowest if -levels.lowest > levels.highest else levels.highest
    return far_end - fitting.TRIES // 2 * stride, stride


@functools.cache
def _scheme_of(format_: Any) -> Scheme:
    codes, packing = format_.codes, packing_of(format_)
    pairs = [(code, code) for code in _ONLY_CODES.get(format_, ())] or enumerate(codes.table)
    table = sorted((level - codes.centre, code) for code, level in pairs)
    levels = Range(
        codes.lowest - codes.centre, table[-1][0] if table else codes.highest - codes.centre
    )
    entries: Any = np.array(table, np.float32)
    return Scheme(
        levels,
        entries,
        len(table),
        *_tries(levels, bool(table)),
        format_.block_weights // block_parts(format_),
        block_parts(format_),
        Range(*packing.part_scales),
        Range(*packing.part_offsets),
        codes.offset.times if codes.offset else 0,
        int(isinstance(codes.scale, PowerOfTwo)),
        int(codes.part_bits_to_float is not None),
    )


def _relative_importance(importance: np.ndarray, format_: Format) -> np.ndarray:
    """Only ratios within a block matter. At most 1, they keep a fit's sums in range."""
    blocks = importance.reshape(-1, format_.block_weights).astype(np.float64)
    largest = blocks.max(axis=1, keepdims=True)
    ratios = np.divide(blocks, largest, out=np.ones_like(blocks), where=largest > 0)
    return np.maximum(ratios, _LEAST_IMPORTANCE).astype(np.float32)


def quantize_rows(
    values: np.ndarray, importance: np.ndarray, format_: Format, data: np.ndarray
) -> np.ndarray:
    """Write dense `values` into `data`. Gives which rows the format cannot hold."""
    if format_ in _FLOAT_DTYPES:
        plain = data.view(_FLOAT_DTYPES[format_])
        with np.errstate(over="ignore", invalid="ignore"):
            np.copyto(plain, values, casting="unsafe")
        return ~np.isfinite(plain).all(axis=1)
    rows, blocks = len(values), values.shape[1] // format_.block_weights
    if format_ is TQ1_0:
        in_bit_pairs = np.empty((rows, blocks * TQ2_0.block_bytes), np.uint8)
        failed = quantize_rows(values, importance, TQ2_0, in_bit_pairs)
        data[...] = pack_ternary(in_bit_pairs).reshape(data.shape)
        return failed
    failed = np.zeros(rows, bool)
    with CpuContext() as context:
        floats = nl.floats(values)
        if format_ is Q8_0:
            nanoseconds = _NANOSECONDS_PER_Q8_0_WEIGHT * values.size
            context.launch(quantize_q8_0, rows, nanoseconds, floats, blocks, data, failed)
        else:
            inputs = floats, rows, blocks, _relative_importance(importance, format_)
            spec = _scheme_of(format_), packing_of(format_).sources, ggml_rows(data, format_)
            work = nl.ceil_div(rows, nl.LANES), _NANOSECONDS_PER_SEARCHED_WEIGHT * values.size
            context.launch(quantize_by_search, *work, *inputs, *spec, failed)
    return failed
