"""The product for several tokens on the CPU.

A few tiles side by side are a *panel*. A stretch of it is unpacked once into the L1 cache, in
nearly the same form for every format, and then multiplied by one set of tokens after another.
"""

import functools
from collections.abc import Callable
from typing import Any

from numbakern.linear.cpu_records import fetch_results, make_records, write_tile
from numbakern.linear.cpu_tiles import TILE_ROWS, prefetcher
from numbakern.linear.decoding import decoder_of, weight_reader
from numbakern.linear.format import GROUP, GROUP_QUADS, QUAD, Format
from numbakern.linear.ggml_types import FORMATS, QUANTIZED
from numbakern.linear.records import (
    ROUNDED_WORDS,
    SCALE,
    SUMS,
    Records,
    recipe_for,
    record_of,
    record_words,
)
from numbakern.linear.tiles import Tiles
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, f32, i64, u32

#: A set's sums for a panel take half of the vector registers.
_SET, _PANEL_TILES = 4, 4 if nl.VNNI else 2
_SUMS = _SET * _PANEL_TILES
_PANEL_ROWS = _PANEL_TILES * TILE_ROWS
#: The most tokens that share an unpacked stretch.
_TASK_TOKENS = 128
#: Unpacked codes are followed by a scale and an offset for each part.
_ROUNDED_VECTORS = (GROUP_QUADS + 4) * _PANEL_TILES
_GROUP_VECTORS = {True: _ROUNDED_VECTORS, False: GROUP * _PANEL_TILES}

_set_of_ints, _set_of_floats = nl.local_array(nl.IntVec, _SUMS), nl.local_array(nl.FloatVec, _SUMS)
_task_sums = nl.local_array(nl.FloatVec, _TASK_TOKENS * _PANEL_TILES)


def _dot_for(codes: Any) -> nl.ByteDot:
    """Any signs are given to the codes, once for all tokens."""
    lowest = -codes.highest if codes.signs else codes.lowest
    return nl.byte_dot(GROUP_QUADS // codes.parts, lowest, codes.highest, codes.centre)


def _code_unpacker(format_: Any) -> Callable[..., Any]:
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


def _float_unpacker(format_: Format) -> Callable[..., Any]:
    weights = weight_reader(format_)

    @nl.device_function
    def unpack(unit: Pointer[Any], group: i64, target: Pointer[Any]) -> None:
        for at in nl.unroll(GROUP_QUADS):
            quad = weights(unit, group * GROUP_QUADS + at)
            for i in nl.unroll(QUAD):
                nl.cast(target, nl.FloatVec)[(at * QUAD + i) * _PANEL_TILES] = quad[i]

    return unpack


@functools.cache
def _code_multiplier(
    add: Any, run: int, has_centre: bool, parts: int, has_offset: bool
) -> Callable[..., Any]:
    """Make ``add_stretch(unpacked, groups, inputs, ahead, sums)``.

    sums: [tokens in a set, tiles]. The next call's records lie `ahead` words past `inputs`.
    """
    part_quads = GROUP_QUADS // parts

    @nl.device_function
    def add_part(
        unpacked: Pointer[Any], part: i64, inputs: Pointer[u32], sums: Pointer[Any]
    ) -> None:
        partials, products = _set_of_ints(), _set_of_ints()
        for at in nl.unroll(_SUMS):
            start = inputs[at // _PANEL_TILES * ROUNDED_WORDS + SUMS + part] if has_centre else 0
            partials[at], products[at] = nl.splat(nl.IntVec, start), nl.splat(nl.IntVec, 0)
        for step in nl.unroll(part_quads):
            quad = part * part_quads + step
            for at in nl.unroll(_SUMS):
                token, tile = at // _PANEL_TILES, at % _PANEL_TILES
                codes = unpacked[quad * _PANEL_TILES + tile]
                partials[at] = add(partials[at], codes, inputs[token * ROUNDED_WORDS + quad])
                if step % run == run - 1:
                    products[at] += nl.widen_sums(partials[at], 1)
                    partials[at] = nl.splat(nl.IntVec, 0)
            for at in nl.unroll(_SUMS):
                nl.materialize(products[at] if step % run == run - 1 else partials[at])
        floats = nl.cast(unpacked, nl.FloatVec) + (GROUP_QUADS + 2 * part) * _PANEL_TILES
        for at in nl.unroll(_SUMS):
            record, tile = (
                nl.cast(inputs, f32) + at // _PANEL_TILES * ROUNDED_WORDS,
                at % _PANEL_TILES,
            )
            sums[at] = nl.fma(nl.to_float(products[at]) * floats[tile], record[SCALE], sums[at])
            if has_offset:
                sums[at] = nl.fma(floats[_PANEL_TILES + tile], record[SUMS + part], sums[at])

    @nl.device_function
    def add_stretch(
        unpacked: Pointer[Any], groups: i64, inputs: Pointer[u32], ahead: i64, sums: Pointer[Any]
    ) -> None:
        for _ in nl.span(0, groups, 1):
            for line in nl.unroll(_SET * ROUNDED_WORDS // 16):
                nl.prefetch(inputs + (ahead + 16 * line))
            for part in nl.unroll(parts):
                add_part(unpacked, part, inputs, sums)
            unpacked, inputs = unpacked + _ROUNDED_VECTORS, inputs + _SET * ROUNDED_WORDS

    return add_stretch


@nl.device_function
def _add_floats(
    unpacked: Pointer[Any], groups: i64, inputs: Pointer[u32], ahead: i64, sums: Pointer[Any]
) -> None:
    partials = _set_of_floats()  # short sums keep the rounding error down
    for at in nl.unroll(_SUMS):
        partials[at] = nl.splat(nl.FloatVec, 0)
    for step in nl.span(0, groups * GROUP_QUADS, 1):
        weights = nl.cast(unpacked, nl.FloatVec) + step * QUAD * _PANEL_TILES
        x = nl.cast(inputs, f32) + ((step >> 3) * _SET * GROUP + (step & 7) * QUAD)
        nl.prefetch(inputs + (ahead + step * _SET * QUAD))
        for i in nl.unroll(QUAD):
            for at in nl.unroll(_SUMS):
                token, tile = at // _PANEL_TILES, at % _PANEL_TILES
                weight = weights[i * _PANEL_TILES + tile]
                partials[at] = nl.fma(weight, x[token * GROUP + i], partials[at])
    for at in nl.unroll(_SUMS):
        sums[at] += partials[at]


@functools.cache
def _stretch_unpacker(format_: Format, rounds: bool) -> Callable[..., Any]:
    """Make ``unpack_stretch(tiles, first_row, first_unit, units, unpacked)``."""
    unpack = (_code_unpacker if rounds else _float_unpacker)(format_)
    unit_words, unit_groups = format_.unit_words, format_.unit_groups
    fetch_ahead, group_vectors = prefetcher(format_, unit_groups), _GROUP_VECTORS[rounds]
    each_group = nl.unroll if rounds else range  # unrolled, floats would take seconds to compile

    @nl.device_function
    def unpack_stretch(
        tiles: Tiles, first_row: i64, first_unit: i64, units: i64, unpacked: Pointer[Any]
    ) -> None:
        for at in nl.span(0, units * _PANEL_TILES, 1):
            unit, tile = at // _PANEL_TILES, at % _PANEL_TILES
            row = min(first_row + tile * TILE_ROWS, tiles.rows - 1 & -TILE_ROWS)
            start = nl.cast(tiles.words + row * tiles.units * unit_words, nl.WordVec)
            words = start + (first_unit + unit) * unit_words
            for group in each_group(unit_groups):
                fetch_ahead(words, group)
                target = unpacked + ((unit * unit_groups + group) * group_vectors + tile)
                unpack(words, group, target)

    return unpack_stretch


@jit.variants_from([*((f, True) for f in QUANTIZED), *((f, False) for f in FORMATS)])
def multiplier(format_: Any, rounds: bool) -> jit.CpuKernel:
    unpack_stretch, add_stretch = _stretch_unpacker(format_, rounds), _add_floats
    if rounds:
        codes, dot = format_.codes, _dot_for(format_.codes)
        form = dot.add, dot.run, dot.centre > 0, codes.parts, codes.offset is not None
        add_stretch = _code_multiplier(*form)
    unit_groups, set_words = format_.unit_groups, _SET * record_words(rounds)
    stretch_groups = 16 if rounds and not nl.VNNI else 8  # up to 32 KB
    stretch_units = stretch_groups // unit_groups
    one_stretch = nl.local_array(nl.WordVec, stretch_groups * _GROUP_VECTORS[rounds])

    @jit.CpuKernel
    def multiply(
        task: i64, tiles: Tiles, records: Records, task_tokens: i64, bias: nl.Floats, out: nl.Floats
    ) -> None:
        """out: [tokens, rows]. A task owns a panel for `task_tokens` tokens; a lane owns a row."""
        panels = (tiles.rows + _PANEL_ROWS - 1) // _PANEL_ROWS
        first_row, first_token = task % panels * _PANEL_ROWS, task // panels * task_tokens
        tokens = min(records.tokens - first_token, task_tokens)
        unpacked, sums = one_stretch(), _task_sums()
        for at in nl.span(0, (tokens + _SET - 1 & -_SET) * _PANEL_TILES, 1):
            row, token = first_row + at % _PANEL_TILES * TILE_ROWS, first_token + at // _PANEL_TILES
            fetch_results(row, tiles.rows, out, token)
            sums[at] = nl.splat(nl.FloatVec, 0)
        for first_unit in range(0, tiles.units, stretch_units):
            units = min(tiles.units - first_unit, stretch_units)
            unpack_stretch(tiles, first_row, first_unit, units, unpacked)
            for token in nl.span(0, tokens, _SET):
                inputs = record_of(records, first_token + token, first_unit * unit_groups)
                to_next_stretch = stretch_groups - token // _SET * records.groups
                ahead = (records.groups if token + _SET < tokens else to_next_stretch) * set_words
                own = sums + token * _PANEL_TILES
                add_stretch(unpacked, units * unit_groups, inputs, ahead, own)
        for at in nl.span(0, tokens * _PANEL_TILES, 1):
            row, token = first_row + at % _PANEL_TILES * TILE_ROWS, first_token + at // _PANEL_TILES
            write_tile(sums + at, row, tiles.rows, bias, out, token)

    return multiply


def multiply(
    context: CpuContext,
    format_: Format,
    rounds: bool,
    tiles: Tiles,
    x: nl.Floats,
    tokens: int,
    bias: nl.Floats,
    out: nl.Floats,
) -> None:
    centre = _dot_for(format_.codes).centre if rounds else 0
    groups, recipe = tiles.units * format_.unit_groups, recipe_for(format_, rounds, _SET, centre)
    records = make_records(context, x, tokens, tiles.columns, groups, recipe)
    panels, sets = nl.ceil_div(tiles.rows, _PANEL_ROWS), nl.ceil_div(tokens, _SET)
    shares = max(nl.ceil_div(tokens, _TASK_TOKENS), min(4 * context.threads // panels, sets))
    task_tokens = nl.ceil_div(sets, shares) * _SET
    tasks, nanoseconds = (
        panels * nl.ceil_div(tokens, task_tokens),
        sets * (tiles.rows * tiles.columns // 16),
    )
    context.launch(
        multiplier(format_, rounds), tasks, nanoseconds, tiles, records, task_tokens, bias, out
    )
