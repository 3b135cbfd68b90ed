"""Experts on the GPU.

A segment is one token tile of a GEMM. A single token is not routed at all: each of its pairs keeps
its place, and GEMV reads the ids itself.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numbakern.linear import activations, experts
from numbakern.linear.activations import HALF_WORDS, Activations
from numbakern.linear.activations import cuda as quantizing
from numbakern.linear.experts import SEGMENT_WORDS, Inputs, Product, Routing
from numbakern.linear.formats import EXPONENT_MASK, GROUP, GROUP_QUADS, QUAD, WORD_BYTES
from numbakern.linear.gemm import cuda as gemm
from numbakern.linear.gemm.mma import configs, quad_gap
from numbakern.linear.gemv import cuda as gemv
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32

_THREADS, _ROUTING_THREADS = 128, 1024
_WARPS = _THREADS // nl.WARP
_RESULTS_IN_FLIGHT = 8
#: What `_locate_inputs` gives for a row of activations that no kernel will read.
_UNUSED = -1
_for_each_expert = nl.shared_array(i32, experts.MOST_EXPERTS)
_one_quad, _some_results = nl.local_array(f32, QUAD), nl.local_array(f32, _RESULTS_IN_FLIGHT)


class Grouping(NamedTuple):
    most_segments: int
    #: The most in a segment: the smallest of the products' token tiles, or 0 for GEMV.
    segment_pairs: int
    #: The tokens of an expert, for which tile configurations are chosen.
    expected_tokens: int


def choose_grouping(products: Sequence[Product], tokens: int, k: int, count: int) -> Grouping:
    """Tiles have room for half as many tokens again as the mean, since a second tile costs more."""
    if tokens == 1 and all(product.quantize_x or not product.format.codes for product in products):
        return Grouping(k, 0, 1)
    expected = min(nl.ceil_div(3 * tokens * k, 2 * count), tokens)
    size = min(configs.config_for(product.quantize_x, expected).tile_tokens for product in products)
    return Grouping(experts.most_segments(tokens * k, count, size), size, expected)


def _config_for(grouping: Grouping, product: Product) -> Any:
    is_gemm = grouping.segment_pairs
    return configs.config_for(product.quantize_x, grouping.expected_tokens) if is_gemm else None


def _activations_at(words: Any, grouping: Grouping, product: Product) -> tuple[Activations, Any]:
    """And the address of their divisors, which follow them."""
    format_, tiles, config = product.format, product.tiles, _config_for(grouping, product)
    if config:
        tokens, group_words = grouping.most_segments * config.tile_tokens, config.group_words
        groups = gemm.padded_groups(format_, config, tiles)
        layout = gemm.layout_of(format_, product.quantize_x, config)
    else:
        tokens, group_words = grouping.most_segments, activations.group_words(product.quantize_x)
        groups, layout = tiles.units * format_.unit_groups, gemv.layout_of(format_)
    divisors = words + tokens * (WORD_BYTES * groups * group_words)
    return Activations(words, tokens, groups, layout), divisors


def activation_bytes(grouping: Grouping, product: Product) -> int:
    xq, before_divisors = _activations_at(0, grouping, product)
    return before_divisors + WORD_BYTES * xq.tokens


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
            cursors[own] = first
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
            position = nl.atomic_add(cursors + expert, 1)
            routing.sorted_pairs[position] = pair
        routing.positions[pair] = position


def route(context: Any, grouping: Grouping, routing: Routing) -> Routing:
    if not grouping.segment_pairs:
        return routing._replace(positions=nl.ABSENT, sorted_pairs=nl.ABSENT, segments=nl.ABSENT)
    context.launch(route_pairs, 1, routing, grouping.segment_pairs)
    return routing


@nl.device_function
def _position_of(routing: Routing, pair: i64) -> i32:
    if nl.address_of(routing.positions):
        return routing.positions[pair]
    return i32(pair if 0 <= nl.read_integer(routing.ids, pair) < routing.experts else -1)


@nl.device_function
def _locate_inputs(routing: Routing, inputs: Inputs, row: i64, tile_tokens: i32) -> tuple[i64, i64]:
    """Where a row of activations finds its inputs, and how many: none if it pads a token tile."""
    is_gated = nl.address_of(inputs.ups) != 0
    if not nl.address_of(routing.segments):
        is_skipped = is_gated and _position_of(routing, row) < 0
        return experts.start_of_inputs(inputs, row, row), _UNUSED if is_skipped else inputs.columns
    number, in_tile = row >> nl.trailing_zeros(tile_tokens), row & tile_tokens - 1
    _, first, count, _ = nl.load_4_words(routing.segments + number * SEGMENT_WORDS)
    if in_tile >= count:
        return i64(0), i64(0 if count else _UNUSED)
    position = i64(first) + in_tile
    pair = i32(0) if is_gated else routing.sorted_pairs[position]
    return experts.start_of_inputs(inputs, pair, position), inputs.columns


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
def gather_inputs(routing: Routing, inputs: Inputs, xq: Activations, row_blocks: u32) -> None:
    """Write each pair's inputs[K] as int8 or float32 groups.

    `row_blocks` thread blocks own a row of activations, and a thread four inputs.
    """
    row, values = i64(u32(nl.block_index()) // row_blocks), _one_quad()
    number = nl.grid_thread() - row * i64(row_blocks) * _THREADS
    x_group = activations.locate_group(xq, row, number >> 3)
    nl.wait_for_inputs()
    start, columns = _locate_inputs(routing, inputs, row, xq.layout.tile_tokens)
    if columns != _UNUSED:
        _read_quad(inputs, start + number * QUAD, columns - number * QUAD, values)
        quantizing.write_quad(values, xq, x_group, number)


@jit.cuda_kernel(_THREADS)
def gather_halves(
    routing: Routing, inputs: Inputs, xq: Activations, gap: i32, divisors: Pointer[f32]
) -> None:
    """Write each pair's inputs[K] / divisors as groups of halves, and the divisors.

    A warp owns a row of activations. It reads it twice: for its largest exponent, and to convert.
    """
    row, values, amax = nl.grid_thread() >> 5, _one_quad(), i32(0)
    first, tile_tokens = QUAD * nl.lane_index(), xq.layout.tile_tokens
    words = quantizing.locate_halves(xq, row, nl.lane_index() & GROUP_QUADS - 1, gap)
    nl.wait_for_inputs()
    start, columns = _locate_inputs(routing, inputs, row, tile_tokens)
    if columns == _UNUSED:
        return
    for column in nl.span(first, columns, QUAD * nl.WARP):
        _read_quad(inputs, start + column, columns - column, values)
        for i in nl.unroll(QUAD):
            amax = max(amax, i32(nl.float_bits(values[i]) & EXPONENT_MASK))
    divisor, inverse = quantizing.divisor_for(nl.warp_max(amax))
    if nl.lane_index() == 0:
        divisors[row] = divisor
    for column in nl.span(first, xq.groups * GROUP, QUAD * nl.WARP):
        _read_quad(inputs, start + column, columns - column, values)
        own = words + column // GROUP * tile_tokens * HALF_WORDS
        for i in nl.unroll(QUAD // 2):
            own[i] = nl.floats_to_halves(values[2 * i] * inverse, values[2 * i + 1] * inverse)


def multiply(
    context: Any,
    grouping: Grouping,
    routing: Routing,
    products: Sequence[Product],
    inputs: Inputs,
    words: Any,
    results: Any,
) -> None:
    """Gather the inputs into `words`, and write results[products, pairs, N]."""
    first, last = products[0], products[-1]
    are_alike = (first.format, first.expert_words) == (last.format, last.expert_words)
    for number, product in enumerate(products):
        format_, tiles, config = product.format, product.tiles, _config_for(grouping, product)
        xq, divisors = _activations_at(words, grouping, product)
        if number == 0 or not are_alike:
            _gather(context, routing, inputs, xq, divisors, config, quad_gap(format_))
        if not tiles.rows:
            continue
        start = routing.pairs * (WORD_BYTES * number * tiles.rows)
        out = nl.Floats(results + start, nl.FLOAT32_CODE)
        if config:
            segments = routing.segments, routing.most_segments, product.expert_words
            arguments = format_, config, tiles, xq, divisors, product.bias, out
            gemm.grouped_gemm(context, *arguments, *segments)
        elif number == 0 or not are_alike:
            choices = routing.ids, routing.pairs, routing.experts, product.expert_words
            second = (last.tiles, last.bias) if are_alike and len(products) == 2 else None
            gemv.chosen_gemv(context, format_, tiles, words, product.bias, out, *choices, second)


def _gather(
    context: Any,
    routing: Routing,
    inputs: Inputs,
    xq: Activations,
    divisors: Any,
    config: Any,
    gap: int,
) -> None:
    if config is configs.HALF:
        context.launch(gather_halves, xq.tokens // _WARPS, routing, inputs, xq, gap, divisors)
    else:
        row_blocks = nl.ceil_div(xq.groups * GROUP_QUADS, _THREADS)
        context.launch(gather_inputs, xq.tokens * row_blocks, routing, inputs, xq, row_blocks)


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

    `token_blocks` thread blocks own a token, and a thread one of its sums. Eight lanes look up
    eight choices at once, and the warp then has all their results in flight together.
    """
    token, values, total = i64(u32(nl.block_index()) // token_blocks), _some_results(), f32(0)
    row = nl.grid_thread() - token * i64(token_blocks) * _THREADS
    own = results + min(row, rows - 1)
    nl.wait_for_inputs()
    for first in nl.span(0, k, _RESULTS_IN_FLIGHT):
        choice = first + (nl.lane_index() & _RESULTS_IN_FLIGHT - 1)
        pair = token * k + min(choice, k - 1)
        position = _position_of(routing, pair) if choice < k else i32(-1)
        for i in nl.unroll(_RESULTS_IN_FLIGHT):
            at = nl.shuffle(position, i)
            values[i] = own[at * rows] if at >= 0 else f32(0)
        weight = nl.read_float(weights, pair) if nl.address_of(weights.data) else f32(1)
        weight = weight if position >= 0 else f32(0)
        for i in nl.unroll(_RESULTS_IN_FLIGHT):
            total = nl.fma(values[i], nl.shuffle(weight, i), total)
    if row < rows:
        nl.write_float(out, token * rows + row, total)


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
    token_blocks = nl.ceil_div(rows, _THREADS)
    arguments = routing, results, rows, token_blocks, k, weights, out
    context.launch(combine_results, tokens * token_blocks, *arguments)
