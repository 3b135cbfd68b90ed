"""Experts on the GPU.

A segment is one token tile of a GEMM. A single token is not routed at all: each of its pairs keeps
its place, and GEMV reads the ids itself.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numbakern.linear import activations, experts
from numbakern.linear.activations import Activations
from numbakern.linear.activations import cuda as quantizing
from numbakern.linear.activations import cuda_swizzled as swizzled
from numbakern.linear.activations.cuda_swizzled import ALL_RUNS, SWIZZLE_TOKENS, Swizzled
from numbakern.linear.experts import SEGMENT_WORDS, Inputs, Product, Routing
from numbakern.linear.formats import GROUP_QUADS, QUAD, WORD_BYTES
from numbakern.linear.gemm import cuda as gemm
from numbakern.linear.gemm.cuda_configs import Operands, TileConfig, operands_for
from numbakern.linear.gemm.cuda_schedule import Segments, choose_for_segments
from numbakern.linear.gemv import cuda as gemv
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8, u32

_THREADS, _ROUTING_THREADS = 128, 1024
_RESULTS_IN_FLIGHT, _THREAD_SUMS = 8, 4
#: From this many on, blocks that each read a token once for all its pairs fill the GPU.
_MANY_TOKENS = 256
_for_each_expert = nl.shared_array(i32, experts.MOST_EXPERTS)
_one_quad, _some_sums = nl.local_array(f32, QUAD), nl.local_array(f32, _THREAD_SUMS)
_some_results = nl.local_array(f32, _RESULTS_IN_FLIGHT * _THREAD_SUMS)
_some_runs = nl.local_array(f32, swizzled.THREAD_INPUTS)


class Grouping(NamedTuple):
    gpu: Any
    most_segments: int
    #: The most in a segment: the smallest of the products' token tiles, or 0 for GEMV.
    segment_pairs: int
    pairs: int
    tokens: int
    #: The tokens of an expert, for which tile configurations are chosen.
    expected_tokens: int


def _operands_of(gpu: Any, product: Product) -> Operands:
    return operands_for(product.format, product.quantize_x, product.x_code, gpu.features)


def choose_grouping(
    context: Any, products: Sequence[Product], tokens: int, k: int, count: int
) -> Grouping:
    """Tiles have room for half as many tokens again as the mean, since a second tile costs more."""
    gpu, pairs = context.gpu, tokens * k
    if tokens == 1 and all(product.quantize_x or not product.format.codes for product in products):
        return Grouping(gpu, k, 0, k, 1, 1)
    expected = min(nl.ceil_div(3 * pairs, 2 * count), tokens)
    size = min(
        choose_for_segments(gpu, _operands_of(gpu, p), expected, tokens)[1] for p in products
    )
    return Grouping(gpu, experts.most_segments(pairs, count, size), size, pairs, tokens, expected)


def _tiles_for(grouping: Grouping, operands: Operands) -> tuple[TileConfig, int]:
    return choose_for_segments(grouping.gpu, operands, grouping.expected_tokens, grouping.tokens)


def _gemv_activations(words: Any, grouping: Grouping, product: Product) -> Activations:
    groups = product.tiles.units * product.format.unit_groups
    return Activations(words, grouping.pairs, groups, gemv.layout_of(product.format))


def activation_bytes(grouping: Grouping, product: Product) -> int:
    if not grouping.segment_pairs:
        return activations.activation_bytes(*_gemv_activations(0, grouping, product)[1:])
    operands = _operands_of(grouping.gpu, product)
    config, _ = _tiles_for(grouping, operands)
    return gemm.activation_bytes(operands, config, product.tiles, grouping.pairs)


@nl.device_function
def _scan(value: i32, before: i32) -> tuple[i32, i32]:
    """`before` plus the values of the earlier threads, and plus those of all."""
    through, total = nl.block_prefix_count(value, _ROUTING_THREADS // nl.WARP)
    nl.sync_block()
    return i32(before + through - value), i32(before + total)


@jit.cuda_kernel(_ROUTING_THREADS)
def route_pairs(routing: Routing, segment_pairs: u32) -> None:
    """A counting sort, in one thread block.

    Atomics order an expert's pairs. That changes no result: a token's sums are the same anywhere.
    An expert's cursor has its next position, above three bits of its first.
    """
    thread, cursors = nl.thread_index(), _for_each_expert()
    for own in nl.span(thread, routing.experts, _ROUTING_THREADS):
        cursors[own] = 0
    nl.sync_block()
    nl.wait_for_inputs()
    for pair in nl.span(thread, routing.pairs, _ROUTING_THREADS):
        expert = nl.read_integer(routing.ids, pair)
        if 0 <= expert < routing.experts:
            nl.atomic_add(cursors + expert, 1)
    nl.sync_block()
    placed = listed = i32(0)
    for first_expert in nl.span(0, routing.experts, _ROUTING_THREADS):
        own = i32(first_expert + thread)
        count = cursors[own] if own < routing.experts else i32(0)
        first, placed = _scan(count, placed)
        number, listed = _scan(i32(u32(count + segment_pairs - 1) // segment_pairs), listed)
        if own < routing.experts:
            cursors[own] = first * SWIZZLE_TOKENS + first % SWIZZLE_TOKENS
        segment = routing.segments + number * SEGMENT_WORDS
        for start in nl.span(0, count, segment_pairs):
            size = min(u32(count - start), segment_pairs)
            nl.store_4_words(segment, (u32(own), u32(first + start), u32(size), u32(0)))
            segment = segment + SEGMENT_WORDS
    for unused in nl.span(listed + thread, routing.most_segments, _ROUTING_THREADS):
        nl.store_4_words(
            routing.segments + unused * SEGMENT_WORDS, (u32(0), u32(0), u32(0), u32(0))
        )
    nl.sync_block()
    for pair in nl.span(thread, routing.pairs, _ROUTING_THREADS):
        expert, position = nl.read_integer(routing.ids, pair), i32(-1)
        if 0 <= expert < routing.experts:
            cursor = u32(nl.atomic_add(cursors + expert, SWIZZLE_TOKENS))
            position = i32(cursor // SWIZZLE_TOKENS)
            routing.order[pair] = (position - cursor) % SWIZZLE_TOKENS
        routing.positions[pair] = position


def route(context: Any, grouping: Grouping, routing: Routing) -> Routing:
    if not grouping.segment_pairs:
        return routing._replace(positions=nl.ABSENT, order=nl.ABSENT, segments=nl.ABSENT)
    context.launch(route_pairs, 1, routing, grouping.segment_pairs)
    return routing


@nl.device_function
def _position_of(routing: Routing, pair: i64) -> i32:
    if nl.address_of(routing.positions):
        return routing.positions[pair]
    return i32(pair if 0 <= nl.read_integer(routing.ids, pair) < routing.experts else -1)


@nl.device_function
def _read_quad(inputs: Inputs, start: i64, left: i64, values: Pointer[f32]) -> None:
    if not nl.address_of(inputs.ups):
        quantizing.read_pairs(inputs.values, start, left, QUAD // 2, 2, values)
        return
    gates, ups = nl.cast(inputs.values.data, f32) + start, _one_quad()
    for i in nl.unroll(QUAD):
        values[i] = gates[i] if i < left else f32(0)
        ups[i] = inputs.ups[start + i] if i < left else f32(0)
    for i in nl.unroll(QUAD):
        values[i] = experts.apply_gating(inputs.gating, values[i], ups[i])


@jit.cuda_kernel(_THREADS)
def gather_inputs(routing: Routing, inputs: Inputs, xq: Activations, pair_blocks: u32) -> None:
    """For GEMV, write each pair's inputs[K] as int8 or float32 groups.

    `pair_blocks` thread blocks own a pair, and a thread four inputs.
    """
    pair, values = i64(u32(nl.block_index()) // pair_blocks), _one_quad()
    number = nl.grid_thread() - pair * i64(pair_blocks) * _THREADS
    x_group = activations.locate_group(xq, pair, number >> 3)
    nl.wait_for_inputs()
    if not nl.address_of(inputs.ups) or _position_of(routing, pair) >= 0:
        start = experts.start_of_inputs(inputs, pair, pair)
        _read_quad(inputs, start + number * QUAD, inputs.columns - number * QUAD, values)
        quantizing.write_quad(values, xq, x_group, number)


@nl.device_function
def _read_runs(inputs: Inputs, start: i64, left: i64, gap: i64, values: Pointer[f32]) -> None:
    swizzled.read_runs(inputs.values, start, left, gap, values)
    if nl.address_of(inputs.ups):
        ups, source = _some_runs(), nl.Floats(nl.cast(inputs.ups, u8), i32(nl.FLOAT32_CODE))
        swizzled.read_runs(source, start, left, gap, ups)
        for i in nl.unroll(swizzled.THREAD_INPUTS):
            values[i] = experts.apply_gating(inputs.gating, values[i], ups[i])


@nl.device_function
def _locate_pair(targets: tuple[Routing, i64], number: i32) -> tuple[i64, i32]:
    routing, first = targets
    return i64(routing.positions[first + number]), routing.order[first + number]


_write_pairs = swizzled.make_write_token(_read_runs, _locate_pair)


@jit.cuda_kernel(swizzled.MOST_THREADS)
def gather_swizzled(routing: Routing, inputs: Inputs, xq: Swizzled, block_pairs: i32) -> None:
    """For GEMM, write each pair's inputs[K] at its position.

    A thread block owns a pair, or `block_pairs` that share a row of x.
    """
    pair = i64(nl.block_index()) * block_pairs
    nl.wait_for_inputs()
    position = i64(routing.positions[pair]) if nl.address_of(inputs.ups) else 0
    if position >= 0:
        start = experts.start_of_inputs(inputs, pair, position)
        _write_pairs(inputs, start, inputs.columns, xq, (routing, pair), block_pairs, ALL_RUNS)


def multiply(
    context: Any,
    grouping: Grouping,
    routing: Routing,
    products: Sequence[Product],
    inputs: Inputs,
    words: Any,
    results: Any,
) -> None:
    """Gather the inputs into `words`, and write results[products, pairs, N].

    Two stacks that are alike share their activations and their launch.
    """
    first, last = products[0], products[-1]
    are_alike = (first.format, first.expert_words) == (last.format, last.expert_words)
    second = (last.tiles, last.bias) if are_alike and len(products) == 2 else None
    run = _multiply_segments if grouping.segment_pairs else _multiply_choices
    for number, product in enumerate(products[:1] if second else products):
        if product.tiles.rows:
            start = routing.pairs * (WORD_BYTES * number * product.tiles.rows)
            out = nl.Floats(results + start, nl.FLOAT32_CODE)
            run(context, grouping, routing, product, second, inputs, words, out)


def _multiply_choices(
    context: Any,
    grouping: Grouping,
    routing: Routing,
    product: Product,
    second: Any,
    inputs: Inputs,
    words: Any,
    out: nl.Floats,
) -> None:
    xq = _gemv_activations(words, grouping, product)
    pair_blocks = nl.ceil_div(xq.groups * GROUP_QUADS, _THREADS)
    context.launch(gather_inputs, xq.tokens * pair_blocks, routing, inputs, xq, pair_blocks)
    choices = routing.ids, routing.pairs, routing.experts, product.expert_words, second
    gemv.chosen_gemv(context, product.format, product.tiles, words, product.bias, out, *choices)


def _multiply_segments(
    context: Any,
    grouping: Grouping,
    routing: Routing,
    product: Product,
    second: Any,
    inputs: Inputs,
    words: Any,
    out: nl.Floats,
) -> None:
    operands, tiles = _operands_of(grouping.gpu, product), product.tiles
    config, width = _tiles_for(grouping, operands)
    xq = gemm.activations_at(words, operands, config, tiles, routing.pairs)
    block_pairs = inputs.row_pairs if grouping.tokens >= _MANY_TOKENS else 1
    blocks, threads = routing.pairs // block_pairs, swizzled.threads_for(xq)
    context.launch(gather_swizzled, blocks, routing, inputs, xq, block_pairs, threads=threads)
    other, second_bias = second or (tiles, product.bias)
    pointers: Any = tiles.words, other.words
    second_words = (pointers[1].address - pointers[0].address) // WORD_BYTES
    stacks = 2 if second else 1
    segments = Segments(routing.segments, product.expert_words, stacks, second_words, second_bias)
    arguments = tiles, xq, product.bias, out, segments, routing.most_segments
    gemm.grouped_gemm(context, operands, config, width, *arguments)


@jit.cuda_kernel(_THREADS)
def combine_results(
    routing: Routing,
    results: Pointer[f32],
    rows: i64,
    token_blocks: u32,
    k: i32,
    weights: nl.Floats,
    out: nl.Floats,
) -> None:
    """out[T, N] = the sum over choices of weights[T, k] * results.

    `token_blocks` thread blocks own a token, and a thread four of its sums. Eight lanes look up
    eight choices at once, and the warp then has all their results in flight together.
    """
    token, values, sums = i64(u32(nl.block_index()) // token_blocks), _some_results(), _some_sums()
    row = (nl.block_index() - token * i64(token_blocks)) * (_THREADS * _THREAD_SUMS)
    row += nl.thread_index()
    left = i32(min(rows - row, _THREADS * _THREAD_SUMS))
    for n in nl.unroll(_THREAD_SUMS):
        sums[n] = f32(0)
    nl.wait_for_inputs()
    for first in nl.span(0, k, _RESULTS_IN_FLIGHT):
        choice = first + (nl.lane_index() & _RESULTS_IN_FLIGHT - 1)
        pair = token * k + min(choice, k - 1)
        position = _position_of(routing, pair) if choice < k else i32(-1)
        for i in nl.unroll(_RESULTS_IN_FLIGHT):
            at = nl.shuffle(position, i)
            own = results + (at * rows + row)
            for n in nl.unroll(_THREAD_SUMS):
                is_there = (at >= 0) & (i32(n * _THREADS) < left)
                values[i * _THREAD_SUMS + n] = own[n * _THREADS] if is_there else f32(0)
        weight = nl.read_float(weights, pair) if nl.address_of(weights.data) else f32(1)
        weight = weight if position >= 0 else f32(0)
        for i in nl.unroll(_RESULTS_IN_FLIGHT):
            factor = nl.shuffle(weight, i)
            for n in nl.unroll(_THREAD_SUMS):
                sums[n] = nl.fma(values[i * _THREAD_SUMS + n], factor, sums[n])
    for n in nl.unroll(_THREAD_SUMS):
        if i32(n * _THREADS) < left:
            nl.write_float(out, token * rows + row + n * _THREADS, sums[n])


def combine(
    context: Any,
    routing: Routing,
    results: Any,
    rows: int,
    tokens: int,
    k: int,
    weights: nl.Floats,
    out: nl.Floats,
) -> None:
    token_blocks = nl.ceil_div(rows, _THREADS * _THREAD_SUMS)
    arguments = routing, results, rows, token_blocks, k, weights, out
    context.launch(combine_results, tokens * token_blocks, *arguments)
