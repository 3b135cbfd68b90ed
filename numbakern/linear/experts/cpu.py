"""Experts on the CPU. Each step is one parallel phase.

One kernel serves every format: it calls that format's GEMV or GEMM kernel by its address, a part of
one segment at a time. Few tokens go through GEMV one by one, while the weights stay in L2.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numba import types

from numbakern.linear import activations, experts
from numbakern.linear.activations import INT8_WORDS, Activations, Layout
from numbakern.linear.activations.cpu import (
    INPUTS_PER_NANOSECOND,
    read_group,
    write_group,
    write_tile,
)
from numbakern.linear.experts import SEGMENT_WORDS, Inputs, Product, Routing
from numbakern.linear.formats import GROUP, WORD_BYTES
from numbakern.linear.formats.floats import F32
from numbakern.linear.gemm import cpu as gemm
from numbakern.linear.gemm.cpu import PANEL_ROWS, TASK_TOKENS, TILE_TOKENS
from numbakern.linear.gemv import cpu as gemv
from numbakern.linear.repack import Tiles
from numbakern.linear.repack.cpu import TILE_ROWS
from numbakern.runtime import jit, numba_compat
from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32

#: Up to this many tokens, GEMV for each is quicker than unpacking the weights for a token tile.
_MOST_GEMV_TOKENS = 2
#: A task's weights fit any L2 cache.
_TASK_BYTES, _TASKS_PER_THREAD = 256 << 10, 8
_COMBINED_TILES, _RESULTS_PER_NANOSECOND = 128, 4
_for_each_expert = nl.local_array(i32, experts.MOST_EXPERTS)
_some_sums = nl.local_array(nl.FloatVec, _COMBINED_TILES)


class Grouping(NamedTuple):
    most_segments: int
    #: Segments of up to this many pairs use GEMV.
    most_gemv_pairs: int
    #: Of activations, which GEMM's segments pad to whole token tiles.
    most_rows: int
    #: The segments that there are at least, unless ids repeat or are skipped.
    fewest_segments: int


class Kernels(NamedTuple):
    """A format's, with the layouts that they expect."""

    gemv: i64
    gemm: i64
    gemv_layout: Layout
    gemm_layout: Layout
    most_gemv_pairs: i64


def choose_grouping(
    context: CpuContext, products: Sequence[Product], tokens: int, k: int, count: int
) -> Grouping:
    pairs, most_gemv_pairs = tokens * k, TASK_TOKENS if tokens == 1 else _MOST_GEMV_TOKENS
    if any(product.format.codes and not product.quantize_x for product in products):
        most_gemv_pairs = 0
    most_rows = pairs + (TILE_TOKENS - 1) * min(pairs, count)
    fewest_segments = max(min(k, count), pairs // TASK_TOKENS)
    most_segments = experts.most_segments(pairs, count, TASK_TOKENS)
    return Grouping(most_segments, most_gemv_pairs, most_rows, fewest_segments)


def _groups_of(product: Product) -> int:
    return product.tiles.units * product.format.unit_groups


def activation_bytes(grouping: Grouping, product: Product) -> int:
    row_words = _groups_of(product) * activations.group_words(product.quantize_x)
    return WORD_BYTES * grouping.most_rows * row_words


@jit.CpuKernel
def route_pairs(task: i64, routing: Routing, most_gemv_pairs: i64) -> None:
    """A counting sort, in one task. An expert's segments are about equally long."""
    cursors, positions = _for_each_expert(), routing.positions
    for expert in range(routing.experts):
        cursors[expert] = 0
    for pair in range(routing.pairs):
        expert = nl.read_integer(routing.ids, pair)
        positions[pair] = -1
        if 0 <= expert < routing.experts:
            positions[pair] = expert  # so that a caller who changes ids meanwhile does no harm
            cursors[expert] += 1
    position = row = listed = 0
    for expert in range(routing.experts):
        left, cursors[expert] = i64(cursors[expert]), position
        while left:
            whole_tiles = nl.ceil_div(left, TILE_TOKENS * nl.ceil_div(left, TASK_TOKENS))
            count = min(whole_tiles * TILE_TOKENS, left)
            segment = routing.segments + listed * SEGMENT_WORDS
            segment[0], segment[1], segment[2], segment[3] = expert, position, count, row
            row += count if count <= most_gemv_pairs else whole_tiles * TILE_TOKENS
            position, left, listed = position + count, left - count, listed + 1
    for at in range(listed * SEGMENT_WORDS, routing.most_segments * SEGMENT_WORDS):
        routing.segments[at] = 0
    for pair in range(routing.pairs):
        if positions[pair] >= 0:
            cursor = cursors + positions[pair]
            positions[pair] = cursor[0]
            routing.order[cursor[0]] = pair
            cursor[0] += 1


def route(context: CpuContext, grouping: Grouping, routing: Routing) -> Routing:
    context.launch(route_pairs, 1, 0, routing, grouping.most_gemv_pairs)
    return routing


@nl.device_function
def _read_segment(
    routing: Routing, number: i64, kernels: Kernels, words: Pointer[u32], groups: i64
) -> tuple[i64, i64, Activations]:
    """Its expert, its first position and its activations."""
    segment = routing.segments + number * SEGMENT_WORDS
    count, row = i64(segment[2]), i64(segment[3])
    layout = kernels.gemv_layout if count <= kernels.most_gemv_pairs else kernels.gemm_layout
    own = words + row * groups * (INT8_WORDS if layout.parts else GROUP)
    return i64(segment[0]), i64(segment[1]), Activations(own, count, groups, layout)


@jit.CpuKernel
def gather_inputs(
    segment: i64,
    routing: Routing,
    inputs: Inputs,
    kernels: Kernels,
    words: Pointer[u32],
    groups: i64,
) -> None:
    """Write each pair's inputs[K] as int8 or float32 groups. A task owns a segment."""
    _, first, xq = _read_segment(routing, segment, kernels, words, groups)
    ups = nl.Floats(nl.cast(inputs.ups, nl.u8), i32(nl.FLOAT32_CODE))
    for token in range(nl.ceil_div(xq.tokens, xq.layout.tile_tokens) * xq.layout.tile_tokens):
        position, columns = first + min(token, xq.tokens - 1), inputs.columns * (token < xq.tokens)
        start = experts.start_of_inputs(inputs, routing.order[position], position)
        for group in range(groups):
            at, left = start + group * GROUP, columns - group * GROUP
            values = read_group(inputs.values, at, left)
            if nl.address_of(inputs.ups):
                values = experts.apply_gating(inputs.gating, values, read_group(ups, at, left))
            write_group(values, activations.locate_group(xq, token, group), xq.layout)


def _caller_of(kernel: jit.CpuKernel) -> Any:
    """Make ``call(address, task, ...)``, for any kernel with the same parameters."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        numba_compat.call_compiled(context, builder, args[0], kernel.parameters, args[1:])

    signature = types.none(i64, *kernel.parameters)
    return nl.intrinsic_of_arity(len(signature.args), lambda *kinds: (signature, emit))


_call_gemv, _call_gemm = _caller_of(gemv.gemv_kernel(F32)), _caller_of(gemm.gemm_kernel(F32, False))


@nl.device_function
def _floats_from(values: nl.Floats, start: i64) -> nl.Floats:
    return nl.floats_from(values, start if nl.address_of(values.data) else 0)


@jit.CpuKernel
def multiply_segments(
    task: i64,
    routing: Routing,
    kernels: Kernels,
    words: Pointer[u32],
    groups: i64,
    first_tiles: Tiles,
    expert_words: i64,
    task_rows: i64,
    biases: nl.Floats,
    results: nl.Floats,
) -> None:
    """results[pairs, N] = W[expert] @ inputs + biases[expert], in sorted order.

    A task owns `task_rows` of one segment's expert, which are whole panels.
    """
    first_words, rows, columns, units = first_tiles
    segment, part = divmod(task, nl.ceil_div(rows, task_rows))
    expert, first, xq = _read_segment(routing, segment, kernels, words, groups)
    tiles = Tiles(first_words + expert * expert_words, rows, columns, units)
    bias = _floats_from(biases, expert * rows)
    if xq.tokens <= kernels.most_gemv_pairs:
        for token in range(xq.tokens):
            inputs = activations.locate_group(xq, token, 0)
            out = _floats_from(results, (first + token) * rows)
            _call_gemv(kernels.gemv, part, tiles, task_rows // gemv.STREAMS, inputs, bias, out)
    else:
        out = _floats_from(results, first * rows)
        _call_gemm(kernels.gemm, part, tiles, xq, task_rows, TASK_TOKENS, bias, out)


def _kernels_for(grouping: Grouping, product: Product) -> Kernels:
    """Only those that can be called are compiled."""
    format_, quantize_x, most = product.format, product.quantize_x, grouping.most_gemv_pairs
    return Kernels(
        gemv.gemv_kernel(format_).addresses()[1] if most else 0,
        gemm.gemm_kernel(format_, quantize_x).addresses()[1] if most < TASK_TOKENS else 0,
        gemv.layout_of(format_) if most else gemm.layout_of(format_, quantize_x),
        gemm.layout_of(format_, quantize_x),
        most,
    )


def multiply(
    context: CpuContext,
    grouping: Grouping,
    routing: Routing,
    products: Sequence[Product],
    inputs: Inputs,
    words: Any,
    results: Any,
) -> None:
    """Gather the inputs into `words`, and write results[products, pairs, N]."""
    pairs, segments, gathered = routing.pairs, routing.most_segments, None
    for number, product in enumerate(products):
        kernels, groups, tiles = _kernels_for(grouping, product), _groups_of(product), product.tiles
        if gathered is not product.format:
            gathered, nanoseconds = product.format, pairs * (tiles.columns // INPUTS_PER_NANOSECOND)
            arguments = routing, inputs, kernels, words, groups
            context.launch(gather_inputs, segments, nanoseconds, *arguments)
        if not tiles.rows:
            continue
        panels = nl.ceil_div(tiles.rows, PANEL_ROWS)
        nbytes = tiles.rows * tiles.units * product.format.unit_bytes
        to_fill_threads = nl.ceil_div(_TASKS_PER_THREAD * context.threads, grouping.fewest_segments)
        parts = max(nl.ceil_div(nbytes, _TASK_BYTES), to_fill_threads)
        task_rows = nl.ceil_div(panels, parts) * PANEL_ROWS
        own = nl.Floats(results + pairs * (WORD_BYTES * number * tiles.rows), nl.FLOAT32_CODE)
        context.launch(
            multiply_segments,
            segments * nl.ceil_div(tiles.rows, task_rows),
            pairs * (nbytes // gemv.BYTES_PER_NANOSECOND),
            *(routing, kernels, words, groups, tiles, product.expert_words, task_rows),
            *(product.bias, own),
        )


@jit.CpuKernel
def combine_results(
    token: i64,
    positions: Pointer[i32],
    results: Pointer[f32],
    rows: i64,
    k: i64,
    weights: nl.Floats,
    out: nl.Floats,
) -> None:
    """out[T, N] = the sum over choices of weights[T, k] * results. A task owns a token."""
    sums, no_bias = _some_sums(), nl.Floats(nl.cast(0, nl.u8), i32(0))
    for first_row in range(0, rows, _COMBINED_TILES * TILE_ROWS):
        tiles = min(nl.ceil_div(rows - first_row, TILE_ROWS), _COMBINED_TILES)
        for tile in range(tiles):
            sums[tile] = nl.splat(nl.FloatVec, 0)
        for pair in range(token * k, (token + 1) * k):
            weight = nl.read_float(weights, pair) if nl.address_of(weights.data) else f32(1)
            own = results + (positions[pair] * rows + first_row)
            for tile in range(tiles if positions[pair] >= 0 else 0):
                sums[tile] = nl.fma(
                    nl.load(nl.FloatVec, own + tile * TILE_ROWS), weight, sums[tile]
                )
        for tile in range(tiles):
            write_tile(sums + tile, first_row + tile * TILE_ROWS, rows, no_bias, out, token)


def combine(
    context: CpuContext,
    routing: Routing,
    results: Any,
    rows: int,
    tokens: int,
    k: int,
    weights: nl.Floats,
    out: nl.Floats,
) -> None:
    nanoseconds = routing.pairs * (rows // _RESULTS_PER_NANOSECOND)
    arguments = routing.positions, results, rows, k, weights, out
    context.launch(combine_results, tokens, nanoseconds, *arguments)
