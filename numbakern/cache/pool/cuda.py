"""Adding up each bag's rows on the GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.cache import requests
from numbakern.cache.misses import BAG_PIECES, POOL_PROGRESS
from numbakern.cache.pool import UNPOOLED, Pooling, describe_bag
from numbakern.cache.pool.cuda_rows import QUAD, QUAD_SHIFT, make_decoder
from numbakern.cache.pool.cuda_short import launch_short
from numbakern.cache.pool.cuda_splits import (
    Splits,
    add_partials,
    count_pieces,
    list_pieces,
    partial_sums,
    piece_rows_for,
    split_bytes,
)
from numbakern.cache.requests import LookupArgs, Request
from numbakern.cache.row_types import FP8, FP16, FP32, INT2, INT4, INT8, INT8_F32
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.context import MOST_ENTRIES
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8, u32

_WARPS, _BLOCKS_PER_SM = 4, 8
_THREADS = _WARPS * nl.WARP
#: With a mean length over this, the longest bags would keep single warps busy after all the rest.
_LONG_BAG = 48
#: Requests with this many bags, and a mean length of this at most, go to `pool_short_bags`.
_MANY_BAGS, _SHORT_BAG = 8192, 2
#: A bag is split if a group of that kernel would own more rows, or a warp more pieces.
_GROUP_ROWS, _WARP_PIECES = 32, 2
#: A request with no more positions is spared the launch for split bags.
_FEW_POSITIONS = 8192
#: Code for these needs more registers, so only caches that have them run it.
_RARE_TYPES = {"fp8", "int8_f32"}
_RARE_BLOCKS_PER_SM, _SPLIT_BLOCKS_PER_SM = 6, 4
_POOL_PIECES, _ADD_PARTIALS, _SPLIT_PHASES = range(3)
_WARP_SHIFT = nl.WARP.bit_length() - 1
#: A lane loads this many words before it uses any.
_WORDS_IN_FLIGHT = 16
_one_quad, _partials = nl.local_array(f32, QUAD), nl.shared_array(f32, QUAD * _THREADS)


def _make_add_rows(row_type: int) -> Callable[..., Any]:
    quad_words, has_header, read_header, scale_and_bias, load, value = make_decoder(row_type)
    at_once = _WORDS_IN_FLIGHT // quad_words
    some_words = nl.local_array(u32, _WORDS_IN_FLIGHT)

    @nl.device_function
    def add_rows(
        rows: tuple[i64, f32, u32], dim: i32, group_size: i32, quad: i32, sums: Pointer[f32]
    ) -> f32:
        """Lane i brings a row's address and weight, which count if `present` has bit i.

        A group adds its own lanes' rows. Each lane gets back what its row's bias adds to a column.
        """
        address, weight, present = rows
        words, header = some_words(), read_header(address, dim)
        first = i32(nl.lane_index() & -group_size)
        left = u32(present >> first & (1 << group_size) - 1)
        while nl.ballot(left):
            for row in nl.unroll(at_once):
                load(nl.cast(nl.shuffle(address, first + row), u8), quad, words + row * quad_words)
            nl.sync_warp()  # without it, fewer of the loads are issued before the first is used
            scale, bias = scale_and_bias(header, weight)
            for row in nl.unroll(at_once):
                factor = nl.shuffle(scale, first + row)
                # Added first, as in torch, it leaves a lone row's values only one rounding.
                offset = nl.shuffle(bias, first + row) if row_type == INT8_F32 else f32(0)
                for i in nl.unroll(QUAD):
                    before = sums[i] + offset if row_type == INT8_F32 else sums[i]
                    total = nl.fma(value(words + row * quad_words, i), factor, before)
                    sums[i] = total if u32(left & 1 << row) else sums[i]
            first, left = i32(first + at_once), u32(left >> at_once)
        has_bias = has_header and present >> nl.lane_index() & 1 != 0
        return scale_and_bias(header, weight)[1] if has_bias else f32(0)

    return add_rows


_add_fp32, _add_fp16, _add_fp8, _add_int8, _add_int4, _add_int2, _add_int8_f32 = map(
    _make_add_rows, (FP32, FP16, FP8, INT8, INT4, INT2, INT8_F32)
)


@nl.device_function
def _add_positions(
    request: Request,
    pooling: Pooling,
    row_type: i32,
    dim: i32,
    positions: tuple[i64, i64, i32],
    group_size: i32,
    quad: i32,
    sums: Pointer[f32],
    has_rare_types: bool,
) -> None:
    """Sum 32 rows at a time, from a start to an end by a stride. All groups get the same sums."""
    (position, end, stride), lane, bias = positions, nl.lane_index(), f32(0)
    for i in nl.unroll(QUAD):
        sums[i] = f32(0)
    while position < end:
        address, weight = 0, f32(1)
        if position + lane < end:
            address = request.addresses[position + lane]
            if nl.address_of(pooling.weights):
                weight = pooling.weights[position + lane]
        position, present = position + stride, nl.ballot(address != 0)
        if not present:
            continue
        spare = nl.shuffle(address, nl.trailing_zeros(present))  # so that no load needs a branch
        rows = address or spare, weight, present
        if row_type == INT8:
            bias += _add_int8(rows, dim, group_size, quad, sums)
        elif row_type == INT4:
            bias += _add_int4(rows, dim, group_size, quad, sums)
        elif row_type == INT2:
            bias += _add_int2(rows, dim, group_size, quad, sums)
        elif row_type == FP16:
            _add_fp16(rows, dim, group_size, quad, sums)
        elif row_type == FP32 or not has_rare_types:
            _add_fp32(rows, dim, group_size, quad, sums)
        elif row_type == FP8:
            _add_fp8(rows, dim, group_size, quad, sums)
        else:
            _add_int8_f32(rows, dim, group_size, quad, sums)
    bias = nl.warp_sum(bias, 1, nl.WARP)
    if group_size < nl.WARP:
        for i in nl.unroll(QUAD):
            sums[i] = nl.warp_sum(sums[i], group_size, nl.WARP)
    for i in nl.unroll(QUAD):
        sums[i] += bias


@nl.device_function
def _add_across_warps(sums: Pointer[f32]) -> None:
    """The block's first warp gets the total."""
    own = _partials() + nl.thread_index()
    for i in nl.unroll(QUAD):
        own[i * _THREADS] = sums[i]
    nl.sync_block()
    if nl.warp_index() == 0:
        for i in nl.unroll(QUAD):
            for warp in nl.unroll(_WARPS - 1):
                sums[i] += own[i * _THREADS + (warp + 1) * nl.WARP]
    nl.sync_block()


@nl.device_function
def _pool(
    request: Request,
    pooling: Pooling,
    bag: tuple[Pointer[i64], i64, i64, i64, f32],
    by_block: i32,
    out: nl.Floats,
    has_rare_types: bool,
) -> None:
    """A warp, or a whole block, pools what `describe_bag` gives. A lane owns four columns.

    A group of lanes spans a row. Narrow rows make several groups, whose sums are added at the end.
    """
    (feature, first, end, start, factor), sums = bag, _one_quad()
    member, stride = (
        (nl.thread_index(), i32(_THREADS)) if by_block else (nl.lane_index(), i32(nl.WARP))
    )
    row_type, dim, group_size = i32(feature[requests.ROW_TYPE]), i32(feature[requests.DIM]), i32(1)
    last_quad = i32((dim - 1) >> QUAD_SHIFT)
    while group_size < nl.WARP and group_size <= last_quad:
        group_size = i32(2 * group_size)
    for first_quad in nl.span(0, last_quad + 1, nl.WARP):
        quad = i32(first_quad + (member & group_size - 1))
        positions, loaded = (first + (member & -nl.WARP), end, stride), min(quad, last_quad)
        _add_positions(
            request, pooling, row_type, dim, positions, group_size, loaded, sums, has_rare_types
        )
        if by_block:
            _add_across_warps(sums)
        for i in nl.unroll(QUAD):
            if member < group_size and quad * QUAD + i < dim:
                nl.write_float(out, start + quad * QUAD + i, sums[i] * factor)


@jit.variants((False, True))
def pool_bags(has_rare_types: bool) -> jit.CudaKernel:
    @jit.cuda_kernel(_THREADS, _RARE_BLOCKS_PER_SM if has_rare_types else _BLOCKS_PER_SM)
    def pool_bags(
        request: Request, pooling: Pooling, splits: Splits, bags: i64, are_long: i32
    ) -> None:
        """Embedding bag: out[bag] = factor * sum of weight * row, over the bag's positions.

        pooling.out: [batch, columns], or [positions, columns] without pooling. A warp owns a bag,
        or a block does if they `are_long`.
        """
        nl.wait_for_inputs()
        number = i64(nl.block_index()) if are_long else nl.grid_thread() >> _WARP_SHIFT
        if number >= bags:
            return
        feature, first, end, start, factor = describe_bag(request, pooling, number)
        is_split = end - first > splits.longest
        if is_split and (nl.thread_index() if are_long else nl.lane_index()) == 0:
            list_pieces(splits, number, end - first)
        # A split bag is pooled as an empty one for now. A branch around that would spill registers.
        bag = feature, first, first if is_split else end, start, factor
        _pool(request, pooling, bag, are_long, pooling.out, has_rare_types)

    return pool_bags


@jit.cuda_kernel(_THREADS, _SPLIT_BLOCKS_PER_SM)
def pool_split_bags(request: Request, pooling: Pooling, splits: Splits) -> None:
    """Finish the bags that were listed in pieces.

    pooling.out: [batch, columns]. A block owns a piece at a time. In a second phase, the block with
    a bag's first piece adds up its partial sums, and a thread owns a column.
    """
    nl.wait_for_inputs()
    listed = splits.control[BAG_PIECES]
    while listed:
        phase, task = nl.take_task(splits.control + POOL_PROGRESS, _SPLIT_PHASES)
        if phase >= _SPLIT_PHASES:
            return
        for entry in nl.span(task, listed, nl.block_count()):
            number, piece = i64(splits.pieces[2 * entry]), i64(splits.pieces[2 * entry + 1])
            feature, first, end, start, factor = describe_bag(request, pooling, number)
            count = count_pieces(splits, end - first)
            if phase == _POOL_PIECES:
                out, own = pooling.out, first + piece * splits.piece_rows
                part = feature, own, min(own + splits.piece_rows, end), start, factor
                if count > 1:
                    partials = nl.cast(partial_sums(splits, first, piece), u8)
                    out = nl.Floats(partials, i32(nl.FLOAT32_CODE))
                    part = feature, own, part[2], i64(0), f32(1)
                _pool(request, pooling, part, i32(1), out, True)
            elif count > 1 and piece == 0:
                for column in nl.span(nl.thread_index(), feature[requests.DIM], _THREADS):
                    total = add_partials(splits, first, count, column)
                    nl.write_float(pooling.out, start + column, total * factor)
        nl.finish_task(splits.control + POOL_PROGRESS)


class _Division(NamedTuple):
    """How a request's bags are shared out."""

    are_short: bool
    are_long: bool
    piece_rows: int
    longest: int
    #: Of `Splits.pieces` and `Splits.partials`, or None if no bag can be split.
    sizes: tuple[int, int] | None


def _divide(positions: int, bags: int, widest: int, mode: int) -> _Division:
    are_short = bool(bags >= _MANY_BAGS and positions <= _SHORT_BAG * bags)
    are_long = positions > _LONG_BAG * bags
    if mode == UNPOOLED or (not are_short and positions <= _FEW_POSITIONS):
        return _Division(are_short, are_long, 1, MOST_ENTRIES, None)
    rows = piece_rows_for(positions, widest)
    longest = _GROUP_ROWS if are_short else rows * _WARP_PIECES * (_WARPS if are_long else 1)
    sizes = split_bytes(positions, rows, longest, widest)
    return _Division(are_short, are_long, rows, longest, sizes)


def pool_bytes(positions: int, bags: int, widest: int, mode: int) -> int:
    """The scratch memory that `launch_pool` needs."""
    return sum(_divide(positions, bags, widest, mode).sizes or ())


def launch_pool(
    context: Any,
    args: LookupArgs,
    pooling: Pooling,
    bags: int,
    widest: int,
    row_types: set[str],
    memory: Any,
) -> None:
    request = args.request
    are_short, are_long, rows, longest, sizes = _divide(
        request.positions, bags, widest, pooling.mode
    )
    partials = memory + sizes[0] if sizes else nl.ABSENT
    splits = Splits(args.scratch.memory, memory, partials, rows, longest, widest)
    if are_short:
        launch_short(context, request, pooling, splits, bags)
    else:
        blocks = bags if are_long else nl.ceil_div(bags, _WARPS)
        kernel = pool_bags(bool(row_types & _RARE_TYPES))
        context.launch(kernel, blocks, request, pooling, splits, bags, are_long)
    if sizes:
        blocks = _SPLIT_BLOCKS_PER_SM * context.gpu.multiprocessors
        context.launch(pool_split_bags, blocks, request, pooling, splits)
