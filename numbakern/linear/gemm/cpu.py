"""GEMM on the CPU.

A panel's k-tile is unpacked once into the L1 cache, in nearly the same layout for every format, and
then multiplied by one token tile after another. Meanwhile, the next k-tile is prefetched.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.linear import activations
from numbakern.linear.activations import INT8_WORDS, SCALE, SUMS, Activations, Layout
from numbakern.linear.activations.cpu import prefetch_results, prepare_activations, write_tile
from numbakern.linear.formats import GROUP, GROUP_QUADS, QUAD, WORD_BYTES, Format
from numbakern.linear.formats.decoding import decoder_of, make_read_weights
from numbakern.linear.formats.ggml import FORMATS, QUANTIZED
from numbakern.linear.repack import Tiles
from numbakern.linear.repack.cpu import TILE_ROWS, make_prefetch
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, f32, i64, u8, u32

#: A token tile's sums for a panel take half of the vector registers.
TILE_TOKENS, _PANEL_TILES = 4, 4 if nl.VNNI else 2
_SUMS = TILE_TOKENS * _PANEL_TILES
PANEL_ROWS = _PANEL_TILES * TILE_ROWS
#: The most tokens that share an unpacked k-tile.
TASK_TOKENS = 128
#: A task has several small panels, since it starts with nothing prefetched.
_TASK_BYTES = 256 << 10
_TASKS_PER_THREAD, _WEIGHTS_PER_NANOSECOND = 4, 16
_LINE_WORDS = nl.CACHE_LINE // WORD_BYTES
#: Unpacked codes are followed by a scale and an offset for each of up to two parts.
_INT8_VECTORS = (GROUP_QUADS + 2 * 2) * _PANEL_TILES
#: The columns in an iteration of the float main loop.
_FLOAT_COLUMNS = 8
_GROUP_VECTORS = {True: _INT8_VECTORS, False: GROUP * _PANEL_TILES}

_int_sums, _float_sums = nl.local_array(nl.IntVec, _SUMS), nl.local_array(nl.FloatVec, _SUMS)
_task_sums = nl.local_array(nl.FloatVec, TASK_TOKENS * _PANEL_TILES)


class _Ahead(NamedTuple):
    """What the main loop prefetches, a little in each iteration."""

    #: The next token tile's activations.
    inputs: Pointer[u32]
    #: A share of the next k-tile, in the panel's first tile; and the bytes to its next tile.
    weights: Pointer[u8]
    tile_bytes: i64
    #: The bytes for each group of this k-tile.
    step: i64


@nl.device_function
def _prefetch_weights(ahead: _Ahead, offset: i64) -> None:
    for tile in nl.unroll(_PANEL_TILES):
        nl.prefetch_far(ahead.weights + (tile * ahead.tile_bytes + offset))


def _dot_for(codes: Any) -> nl.ByteDot:
    """Any signs are given to the codes, once for all tokens."""
    lowest = -codes.highest if codes.signs else codes.lowest
    return nl.byte_dot(GROUP_QUADS // codes.parts, lowest, codes.highest, codes.centre)


def _make_unpack_codes(format_: Any) -> Callable[..., Any]:
    """Make ``unpack(unit, group, target)``. Its vectors lie `_PANEL_TILES` apart."""
    decoder, parts = decoder_of(format_), format_.codes.parts
    codes, part_floats = decoder.signed_codes, decoder.part_floats
    prepare, has_offset = _dot_for(format_.codes).prepare, format_.codes.offset is not None

    @nl.device_function
    def unpack(unit: Pointer[Any], group: i64, target: Pointer[Any]) -> None:
        for at in nl.unroll(GROUP_QUADS):
            target[at * _PANEL_TILES] = prepare(codes(unit, group * GROUP_QUADS + at))
        for part in nl.unroll(parts):
            scale, offset = part_floats(unit, group * parts + part)
            floats = nl.cast(target, nl.FloatVec) + (GROUP_QUADS + 2 * part) * _PANEL_TILES
            floats[0] = scale
            if has_offset:
                floats[_PANEL_TILES] = offset

    return unpack


def _make_unpack_floats(format_: Format) -> Callable[..., Any]:
    weights = make_read_weights(format_)

    @nl.device_function
    def unpack(unit: Pointer[Any], group: i64, target: Pointer[Any]) -> None:
        for at in nl.unroll(GROUP_QUADS):
            quad = weights(unit, group * GROUP_QUADS + at)
            for i in nl.unroll(QUAD):
                nl.cast(target, nl.FloatVec)[(at * QUAD + i) * _PANEL_TILES] = quad[i]

    return unpack


@functools.cache
def _make_add_int8_k_tile(
    add: Any, run: int, has_centre: bool, parts: int, has_offset: bool
) -> Callable[..., Any]:
    """Make ``add_k_tile(unpacked, groups, inputs, ahead, sums)``.

    sums: [TILE_TOKENS, _PANEL_TILES].
    """
    part_quads = GROUP_QUADS // parts

    @nl.device_function
    def add_part(
        unpacked: Pointer[Any], part: i64, inputs: Pointer[u32], sums: Pointer[Any]
    ) -> None:
        partials, products = _int_sums(), _int_sums()
        for at in nl.unroll(_SUMS):
            start = inputs[at // _PANEL_TILES * INT8_WORDS + SUMS + part] if has_centre else 0
            partials[at], products[at] = nl.splat(nl.IntVec, start), nl.splat(nl.IntVec, 0)
        for number in nl.unroll(part_quads):
            quad = part * part_quads + number
            for at in nl.unroll(_SUMS):
                token, tile = at // _PANEL_TILES, at % _PANEL_TILES
                codes = unpacked[quad * _PANEL_TILES + tile]
                partials[at] = add(partials[at], codes, inputs[token * INT8_WORDS + quad])
                if number % run == run - 1:
                    products[at] += nl.widen_sums(partials[at], 1)
                    partials[at] = nl.splat(nl.IntVec, 0)
            for at in nl.unroll(_SUMS):
                nl.materialize(products[at] if number % run == run - 1 else partials[at])
        floats = nl.cast(unpacked, nl.FloatVec) + (GROUP_QUADS + 2 * part) * _PANEL_TILES
        for at in nl.unroll(_SUMS):
            x_group = nl.cast(inputs, f32) + at // _PANEL_TILES * INT8_WORDS
            tile = at % _PANEL_TILES
            sums[at] = nl.fma(nl.to_float(products[at]) * floats[tile], x_group[SCALE], sums[at])
            if has_offset:
                sums[at] = nl.fma(floats[_PANEL_TILES + tile], x_group[SUMS + part], sums[at])

    @nl.device_function
    def add_k_tile(
        unpacked: Pointer[Any], groups: i64, inputs: Pointer[u32], ahead: _Ahead, sums: Pointer[Any]
    ) -> None:
        for group in nl.span(0, groups, 1):
            later_inputs = ahead.inputs + group * TILE_TOKENS * INT8_WORDS
            for line in nl.unroll(TILE_TOKENS * INT8_WORDS // _LINE_WORDS):
                nl.prefetch(later_inputs + _LINE_WORDS * line)
            _prefetch_weights(ahead, group * ahead.step)
            for part in nl.unroll(parts):
                add_part(unpacked, part, inputs, sums)
            unpacked, inputs = unpacked + _INT8_VECTORS, inputs + TILE_TOKENS * INT8_WORDS

    return add_k_tile


@nl.device_function
def _add_float_k_tile(
    unpacked: Pointer[Any], groups: i64, inputs: Pointer[u32], ahead: _Ahead, sums: Pointer[Any]
) -> None:
    partials = _float_sums()  # short sums keep the rounding error down
    for at in nl.unroll(_SUMS):
        partials[at] = nl.splat(nl.FloatVec, 0)
    for group in nl.span(0, groups, 1):
        weights = nl.cast(unpacked, nl.FloatVec) + group * GROUP * _PANEL_TILES
        x = nl.cast(inputs, f32) + group * TILE_TOKENS * GROUP
        later_inputs, offset = ahead.inputs + group * TILE_TOKENS * GROUP, group * ahead.step
        for _ in nl.span(0, GROUP // _FLOAT_COLUMNS, 1):
            for line in nl.unroll(TILE_TOKENS * _FLOAT_COLUMNS // _LINE_WORDS):
                nl.prefetch(later_inputs + _LINE_WORDS * line)
            _prefetch_weights(ahead, offset)
            for i in nl.unroll(_FLOAT_COLUMNS):
                for at in nl.unroll(_SUMS):
                    token, tile = at // _PANEL_TILES, at % _PANEL_TILES
                    weight = weights[i * _PANEL_TILES + tile]
                    partials[at] = nl.fma(weight, x[token * GROUP + i], partials[at])
            weights, x = weights + _FLOAT_COLUMNS * _PANEL_TILES, x + _FLOAT_COLUMNS
            later_inputs = later_inputs + TILE_TOKENS * _FLOAT_COLUMNS
            offset += ahead.step * _FLOAT_COLUMNS // GROUP
    for at in nl.unroll(_SUMS):
        sums[at] += partials[at]


@functools.cache
def _make_unpack_k_tile(format_: Format, quantize_x: bool) -> Callable[..., Any]:
    """Make ``unpack_k_tile(tiles, first_row, first_unit, units, unpacked)``."""
    unpack = (_make_unpack_codes if quantize_x else _make_unpack_floats)(format_)
    unit_words, unit_groups = format_.unit_words, format_.unit_groups
    prefetch, group_vectors = make_prefetch(format_, unit_groups), _GROUP_VECTORS[quantize_x]
    # Unrolled, floats would take seconds to compile.
    each_group = nl.unroll if quantize_x else range

    @nl.device_function
    def unpack_k_tile(
        tiles: Tiles, first_row: i64, first_unit: i64, units: i64, unpacked: Pointer[Any]
    ) -> None:
        for at in nl.span(0, units * _PANEL_TILES, 1):
            unit, tile = at // _PANEL_TILES, at % _PANEL_TILES
            row = min(first_row + tile * TILE_ROWS, tiles.rows - 1 & -TILE_ROWS)
            start = nl.cast(tiles.words + row * tiles.units * unit_words, nl.WordVec)
            words = start + (first_unit + unit) * unit_words
            for group in each_group(unit_groups):
                prefetch(words, group)
                target = unpacked + ((unit * unit_groups + group) * group_vectors + tile)
                unpack(words, group, target)

    return unpack_k_tile


@jit.variants_from([*((f, True) for f in QUANTIZED), *((f, False) for f in FORMATS)])
def gemm_kernel(format_: Any, quantize_x: bool) -> jit.CpuKernel:
    unpack_k_tile, add_k_tile = _make_unpack_k_tile(format_, quantize_x), _add_float_k_tile
    if quantize_x:
        codes, dot = format_.codes, _dot_for(format_.codes)
        traits = dot.add, dot.run, dot.centre > 0, codes.parts, codes.offset is not None
        add_k_tile = _make_add_int8_k_tile(*traits)
    unit_groups = format_.unit_groups
    x_tile_words = TILE_TOKENS * activations.group_words(quantize_x)
    k_tile_groups = 16 if quantize_x and not nl.VNNI else 8  # up to 32 KB
    if nl.VNNI and not quantize_x:  # the weights that it is unpacked from must fit beside it
        k_tile_groups = max(4, unit_groups)
    k_tile_units = k_tile_groups // unit_groups
    one_k_tile = nl.local_array(nl.WordVec, k_tile_groups * _GROUP_VECTORS[quantize_x])
    unit_bytes = WORD_BYTES * format_.unit_words * TILE_ROWS

    @nl.device_function
    def add_panel(
        tiles: Tiles, first_row: i64, xq: Activations, first_token: i64, tokens: i64, sums: Any
    ) -> None:
        unpacked, tile_bytes = one_k_tile(), tiles.units * unit_bytes
        panel = nl.cast(tiles.words, u8) + first_row // TILE_ROWS * tile_bytes
        for first_unit in range(0, tiles.units, k_tile_units):
            units, next_unit = (
                min(tiles.units - first_unit, k_tile_units),
                first_unit + k_tile_units,
            )
            unpack_k_tile(tiles, first_row, first_unit, units, unpacked)
            later, groups = panel + next_unit * unit_bytes, units * unit_groups
            if next_unit >= tiles.units:
                later, next_unit = panel + _PANEL_TILES * tile_bytes, 0
            later_bytes = min(tiles.units - next_unit, k_tile_units) * unit_bytes
            step = later_bytes // (groups * nl.ceil_div(tokens, TILE_TOKENS))
            for token in nl.span(0, tokens, TILE_TOKENS):
                inputs = activations.locate_group(xq, first_token + token, first_unit * unit_groups)
                next_inputs = inputs + xq.groups * x_tile_words
                if token + TILE_TOKENS >= tokens:
                    next_inputs = activations.locate_group(xq, first_token, next_unit * unit_groups)
                ahead = _Ahead(next_inputs, later, tile_bytes, step)
                add_k_tile(unpacked, groups, inputs, ahead, sums + token * _PANEL_TILES)
                later = later + groups * step

    @jit.CpuKernel
    def gemm(
        task: i64,
        tiles: Tiles,
        xq: Activations,
        task_rows: i64,
        task_tokens: i64,
        bias: nl.Floats,
        out: nl.Floats,
    ) -> None:
        """GEMM: out[M, N] = x[M, K] @ W[N, K].T + bias[N].

        A task owns `task_rows`, which are whole panels, for `task_tokens`. A lane owns a row.
        """
        batch, part = divmod(task, nl.ceil_div(tiles.rows, task_rows))
        first_token, end = batch * task_tokens, min((part + 1) * task_rows, tiles.rows)
        tokens, sums = min(xq.tokens - first_token, task_tokens), _task_sums()
        for first_row in range(part * task_rows, end, PANEL_ROWS):
            for at in nl.span(0, (tokens + TILE_TOKENS - 1 & -TILE_TOKENS) * _PANEL_TILES, 1):
                row = first_row + at % _PANEL_TILES * TILE_ROWS
                prefetch_results(row, tiles.rows, out, first_token + at // _PANEL_TILES)
                sums[at] = nl.splat(nl.FloatVec, 0)
            add_panel(tiles, first_row, xq, first_token, tokens, sums)
            for at in nl.span(0, tokens * _PANEL_TILES, 1):
                row = first_row + at % _PANEL_TILES * TILE_ROWS
                write_tile(sums + at, row, tiles.rows, bias, out, first_token + at // _PANEL_TILES)

    return gemm


def layout_of(format_: Format, quantize_x: bool) -> Layout:
    centre = _dot_for(format_.codes).centre if quantize_x else 0
    return activations.layout_for(format_, quantize_x, TILE_TOKENS, centre)


def gemm(
    context: CpuContext,
    format_: Format,
    quantize_x: bool,
    tiles: Tiles,
    x: nl.Floats,
    tokens: int,
    bias: nl.Floats,
    out: nl.Floats,
) -> None:
    groups, layout = tiles.units * format_.unit_groups, layout_of(format_, quantize_x)
    xq = prepare_activations(context, x, tokens, tiles.columns, groups, layout)
    panels, token_tiles = nl.ceil_div(tiles.rows, PANEL_ROWS), nl.ceil_div(tokens, TILE_TOKENS)
    to_fill_threads = min(_TASKS_PER_THREAD * context.threads // panels, token_tiles)
    panel_tasks = max(nl.ceil_div(tokens, TASK_TOKENS), to_fill_threads)
    task_tokens = nl.ceil_div(token_tiles, panel_tasks) * TILE_TOKENS
    panel_bytes = max(PANEL_ROWS * tiles.units * format_.unit_bytes, 1)
    to_share_out = panels // (_TASKS_PER_THREAD * context.threads)
    task_rows = max(min(_TASK_BYTES // panel_bytes, to_share_out), 1) * PANEL_ROWS
    tasks = nl.ceil_div(tiles.rows, task_rows) * nl.ceil_div(tokens, task_tokens)
    nanoseconds = token_tiles * (tiles.rows * tiles.columns // _WEIGHTS_PER_NANOSECOND)
    arguments = tiles, xq, task_rows, task_tokens, bias, out
    context.launch(gemm_kernel(format_, quantize_x), tasks, nanoseconds, *arguments)
