"""What a consumer warp does with its sums: join split tiles, and write results."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types

from numbakern.linear.formats import WORD_BYTES
from numbakern.linear.gemm.cuda_configs import CONSUMER_WARPS, TileConfig
from numbakern.linear.gemm.cuda_products import MMA_SUMS
from numbakern.linear.gemm.cuda_schedule import Schedule, Work, block_rank
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32

#: From a lane's four stored sums to its next four.
_QUAD_BYTES = WORD_BYTES * MMA_SUMS * CONSUMER_WARPS * nl.WARP
#: The tokens for which loads are in flight together. Arrays are padded for the last of them.
BATCH = 16
_BATCH_MMAS = BATCH // nl.MMA_COLUMNS
#: Were they stored as words, LLVM would move the sums between registers while `wgmma` has them.
_store_4_sums = nl.instruction(
    "st.global.v4.f32 [$0], {$1, $2, $3, $4};", None, i64, *[f32] * 4, ordered=True
)
_load_4_sums_if = nl.instruction(
    "{.reg .pred p; setp.ne.u32 p, $5, 0;"
    "mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;"
    "@p ld.global.L1::no_allocate.v4.f32 {$0, $1, $2, $3}, [$4];}",
    types.UniTuple(f32, 4),
    i64,
    i32,
    ordered=True,
)


class Partials(NamedTuple):
    """Each block's sums of a tile that it does not own, in its lanes' order."""

    sums: Pointer[f32]
    block_words: i64
    #: [blocks, consumer warps]: zeros, until a warp has written its sums.
    flags: Pointer[u32]


def partial_words(config: TileConfig, tile_tokens: int) -> int:
    return (tile_tokens + (BATCH - 1) & -BATCH) * config.panel_rows


class Epilogue(NamedTuple):
    #: ``join(sums, partials, schedule, work)`` tells whether the sums are now the tile's results.
    join: Callable[..., Any]
    #: ``write(sums, rows, bias, out, work)``.
    write: Callable[..., Any]


@nl.device_function
def _bits(value: f32) -> u32:
    return u32(nl.float_bits(value))


def _make_join(row_blocks: int, width: int) -> Callable[..., Any]:
    batch_quads = _BATCH_MMAS * row_blocks
    at_once = max((16 if width * row_blocks > 128 else 8) // batch_quads, 1)
    some_sums = nl.local_array(f32, at_once * batch_quads * MMA_SUMS)

    @nl.device_function
    def locate(partials: Partials, rank: i64) -> i64:
        own = partials.sums + (rank * partials.block_words + MMA_SUMS * nl.thread_index())
        return nl.address_of(own)

    @nl.device_function
    def store(sums: Pointer[f32], address: i64, tokens: i32) -> None:
        for quad in nl.unroll(width * row_blocks // nl.MMA_COLUMNS):
            if quad and not quad % batch_quads and quad // batch_quads * BATCH >= tokens:
                break
            a, b, c, d = sums[4 * quad], sums[4 * quad + 1], sums[4 * quad + 2], sums[4 * quad + 3]
            _store_4_sums(address + quad * _QUAD_BYTES, a, b, c, d)

    @nl.device_function
    def load(address: i64, is_present: bool, values: Pointer[f32]) -> None:
        for quad in nl.unroll(batch_quads):
            four = _load_4_sums_if(address + quad * _QUAD_BYTES, is_present)
            for i in nl.unroll(MMA_SUMS):
                values[quad * MMA_SUMS + i] = four[i]

    @nl.device_function
    def add(sums: Pointer[f32], address: i64, gap: i64, others: i32, tokens: i32) -> None:
        """Many loads are in flight together: from several blocks, or else for several batches."""
        values, batch_sums = some_sums(), batch_quads * MMA_SUMS
        if tokens <= BATCH:
            for first in nl.span(0, others, at_once):
                for at in nl.unroll(at_once):
                    other = i32(first + at)
                    load(address + other * gap, other < others, values + at * batch_sums)
                for at in nl.unroll(at_once * batch_sums):
                    sums[at % batch_sums] += values[at]
            return
        for other in nl.span(0, others, 1):
            for turn in nl.unroll(nl.ceil_div(width, at_once * BATCH)):
                if turn * at_once * BATCH < tokens:
                    for at in nl.unroll(at_once):
                        batch = turn * at_once + at
                        own = address + other * gap + batch * batch_quads * _QUAD_BYTES
                        load(own, batch * BATCH < min(tokens, width), values + at * batch_sums)
                    for at in nl.unroll(at_once * batch_sums):
                        if turn * at_once * batch_sums + at < width * row_blocks // 2:
                            sums[turn * at_once * batch_sums + at] += values[at]

    @nl.device_function
    def join(sums: Pointer[f32], partials: Partials, schedule: Schedule, work: Work) -> bool:
        """A warp waits only for the warps with the same rows, and adds them in the order of K."""
        rank, step = i64(block_rank()), i64(schedule.token_tiles)
        if work.first_k_tile:
            store(sums, locate(partials, rank), work.tokens)
            return False
        if work.end_k_tile < schedule.k_tiles:
            left = u32(schedule.k_tiles - work.end_k_tile + schedule.share - 1)
            others, gap = i32(left // schedule.share), step * partials.block_words * WORD_BYTES
            for first in nl.span(1, others + 1, nl.WARP):
                flag = _flag_of(partials, rank + min(first + nl.lane_index(), others) * step)
                while nl.ballot(nl.observe(flag) == 0):
                    pass
            nl.sync_warp()
            add(sums, locate(partials, rank + step), gap, others, work.tokens)
        return True

    return join


@nl.device_function
def _flag_of(partials: Partials, rank: i64) -> i64:
    return nl.address_of(partials.flags + (rank * CONSUMER_WARPS + nl.warp_index()))


@nl.device_function
def publish(partials: Partials) -> None:
    """After `join` has stored the warp's sums."""
    nl.sync_warp()
    nl.publish_if(_flag_of(partials, block_rank()), nl.lane_index() == 0)


@nl.device_function
def _to_16_bits(code: i32, a: f32, b: f32) -> u32:
    as_halves, as_bfloat16s = nl.floats_to_halves(a, b), nl.floats_to_bfloat16s(a, b)
    return as_halves if code == nl.FLOAT16_CODE else as_bfloat16s


@nl.device_function
def _write_floats(address: i64, code: i32, a: f32, b: f32, present: i32) -> None:
    nl.store_2_words_if(address, _bits(a), _bits(b), present)


@nl.device_function
def _write_16_bits(address: i64, code: i32, a: f32, b: f32, present: i32) -> None:
    nl.store_word_if(address, _to_16_bits(code, a, b), present)


@nl.device_function
def _write_singly(address: i64, code: i32, a: f32, b: f32, present: i32) -> None:
    """For an odd number of rows, or a misaligned array."""
    word, is_wide = _to_16_bits(code, a, b), code == nl.FLOAT32_CODE
    nl.store_word_if(address, _bits(a), is_wide & (present > 0))
    nl.store_word_if(address + 4, _bits(b), is_wide & (present > 1))
    nl.store_16_bits_if(address, word, (not is_wide) & (present > 0))
    nl.store_16_bits_if(address + 2, word >> 16, (not is_wide) & (present > 1))


def _make_write_columns(
    row_blocks: int, width: int, write_pair: Callable[..., Any]
) -> Callable[..., Any]:
    @nl.device_function
    def write_columns(
        sums: Pointer[f32], shifts: Any, out: nl.Floats, stride: i64, present: i32, tokens: i32
    ) -> None:
        """`out` starts at the lane's first result, and `present` of its two rows exist."""
        address, left = nl.address_of(out.data), i32(tokens - 2 * (nl.lane_index() & 3))
        for batch in nl.unroll(nl.ceil_div(width, BATCH)):
            if batch * BATCH < tokens:
                for at in nl.unroll(BATCH // 4):
                    column = batch * BATCH + at // 2 * nl.MMA_COLUMNS + at % 2
                    if column >= width:
                        break
                    own = sums + (column // nl.MMA_COLUMNS * row_blocks * MMA_SUMS + at % 2)
                    wanted = present if i32(column) < left else i32(0)
                    write_pair(address, out.code, own[0] + shifts[0], own[2] + shifts[1], wanted)
                    address += (nl.MMA_COLUMNS - 1) * stride if at % 2 else stride

    return write_columns


def _make_write(row_blocks: int, width: int) -> Callable[..., Any]:
    as_floats, as_16_bits, singly = (
        _make_write_columns(row_blocks, width, write)
        for write in (_write_floats, _write_16_bits, _write_singly)
    )

    @nl.device_function
    def write_rows(
        sums: Pointer[f32], row: i64, rows: i64, bias: nl.Floats, out: nl.Floats, work: Work
    ) -> None:
        present = i32(max(min(rows - row, 2), 0))
        upper = nl.read_float_or_zero(bias, work.expert * rows + min(row, rows - 1))
        lower = nl.read_float_or_zero(bias, work.expert * rows + min(row + 1, rows - 1))
        size, token = 4 if out.code == nl.FLOAT32_CODE else 2, 2 * (nl.lane_index() & 3)
        own = nl.Floats(out.data + ((work.first_token + token) * rows + row) * size, out.code)
        if rows & 1 or nl.address_of(out.data) & 2 * size - 1:
            singly(sums, (upper, lower), own, rows * size, present, work.tokens)
        elif size == 4:
            as_floats(sums, (upper, lower), own, rows * size, present, work.tokens)
        else:
            as_16_bits(sums, (upper, lower), own, rows * size, present, work.tokens)

    @nl.device_function
    def write(sums: Pointer[f32], rows: i64, bias: nl.Floats, out: nl.Floats, work: Work) -> None:
        first = (work.panel * CONSUMER_WARPS + nl.warp_index()) * row_blocks * nl.MMA_ROWS
        for block in nl.unroll(row_blocks):
            row = first + block * nl.MMA_ROWS + 2 * (nl.lane_index() >> 2)
            write_rows(sums + block * MMA_SUMS, row, rows, bias, out, work)

    return write


@functools.cache
def epilogue_for(config: TileConfig) -> Epilogue:
    shape = config.row_blocks, config.widths[-1]
    return Epilogue(_make_join(*shape), _make_write(*shape))
