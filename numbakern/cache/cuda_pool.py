"""Adding up each bag's rows on the GPU."""

from collections.abc import Callable
from typing import Any

from numbakern.cache.requests import BITS, DIM, Pooling, Request, open_bag
from numbakern.cache.row_types import HEADER_BYTES
from numbakern.runtime.cuda.collectives import from_lane, lane_number, warp_sum
from numbakern.runtime.cuda.kernel import cuda_kernel
from numbakern.runtime.cuda.ptx import (
    WARP,
    grid_thread,
    load_2_words,
    load_4_words,
    wait_for_inputs,
)
from numbakern.runtime.language import (
    Pointer,
    address_of,
    cast,
    f32,
    fma,
    half_to_float,
    helper,
    i32,
    i64,
    local_array,
    to_float,
    u8,
    u16,
    u32,
    word_to_float,
)
from numbakern.runtime.operands import write_float
from numbakern.runtime.unrolling import unroll

_THREADS = 128
#: The columns that a lane adds up.
_QUAD = 4
_one_quad = local_array(f32, _QUAD)


def _quad_codec(bits: int) -> tuple[int, Callable[..., Any], Callable[..., Any]]:
    """The words that a quad takes, ``load(row, quad, words)`` and ``add(words, weight, sums)``."""
    stored: Any = {8: u32, 4: u16}.get(bits, u8)

    @helper
    def load_fp32(row: Pointer[u8], quad: i32, words: Pointer[u32]) -> None:
        words[0], words[1], words[2], words[3] = load_4_words(row + 16 * quad)

    @helper
    def add_fp32(words: Pointer[u32], weight: f32, sums: Pointer[f32]) -> None:
        for i in unroll(_QUAD):
            sums[i] = fma(word_to_float(words[i]), weight, sums[i])

    @helper
    def load_fp16(row: Pointer[u8], quad: i32, words: Pointer[u32]) -> None:
        words[0], words[1] = load_2_words(row + 8 * quad)

    @helper
    def add_fp16(words: Pointer[u32], weight: f32, sums: Pointer[f32]) -> None:
        for i in unroll(_QUAD):
            sums[i] = fma(half_to_float(words[i >> 1] >> 16 * (i & 1)), weight, sums[i])

    @helper
    def load_codes(row: Pointer[u8], quad: i32, words: Pointer[u32]) -> None:
        words[0], words[1] = cast(row, u32)[0], cast(row + HEADER_BYTES, stored)[quad]

    @helper
    def add_codes(words: Pointer[u32], weight: f32, sums: Pointer[f32]) -> None:
        scale, bias = half_to_float(words[0]) * weight, half_to_float(words[0] >> 16) * weight
        for i in unroll(_QUAD):
            sums[i] += fma(to_float(words[1] >> bits * i & (1 << bits) - 1), scale, bias)

    return {32: (4, load_fp32, add_fp32), 16: (2, load_fp16, add_fp16)}.get(
        bits, (2, load_codes, add_codes)
    )


def _rows_adder(bits: int) -> Callable[..., Any]:
    quad_words, load, add = _quad_codec(bits)
    at_once = 16 // quad_words
    some_words = local_array(u32, at_once * quad_words)

    @helper
    def add_rows(
        address: i64, weight: f32, count: i32, team: i32, teams: i32, quad: i32, sums: Pointer[f32]
    ) -> None:
        """Lane i brings row i's address and weight, up to `count`. Teams take rows in turn."""
        words, first = some_words(), i32(0)
        while first < count:
            present = u32(0)
            for step in unroll(at_once):
                number = i32(first + step * teams + team)
                row = from_lane(address, number)
                if (number < count) & (row != 0):
                    load(cast(row, u8), quad, words + step * quad_words)
                    present = u32(present | 1 << step)
            for step in unroll(at_once):
                row_weight = from_lane(weight, first + step * teams + team)
                if present >> step & 1:
                    add(words + step * quad_words, row_weight, sums)
            first = i32(first + at_once * teams)

    return add_rows


_add_fp32, _add_fp16, _add_int8, _add_int4, _add_int2 = map(_rows_adder, (32, 16, 8, 4, 2))


@cuda_kernel(_THREADS, 8)
def pool_bags(request: Request, pooling: Pooling, bags: i64) -> None:
    """A warp owns a bag. A lane owns four columns, and a *team* of lanes spans a row.

    Narrow rows make several teams, whose sums are added at the end.
    """
    wait_for_inputs()
    bag, lane, sums = grid_thread() // WARP, lane_number(), _one_quad()
    if bag >= bags:
        return
    feature, first, end, start, factor = open_bag(request, pooling, bag)
    bits, dim, team_bits = i32(feature[BITS]), i32(feature[DIM]), i32(0)
    while team_bits < 5 and _QUAD << team_bits < dim:
        team_bits = i32(team_bits + 1)
    team, teams, last_quad = i32(lane >> team_bits), i32(WARP >> team_bits), i32((dim - 1) >> 2)
    for first_quad in range(0, last_quad + 1, WARP):
        own_quad = i32(first_quad + (lane & (1 << team_bits) - 1))
        quad = min(own_quad, last_quad)
        for i in unroll(_QUAD):
            sums[i] = f32(0)
        for position in range(first, end, WARP):
            count, address, weight = i32(min(end - position, WARP)), 0, f32(1)
            if lane < count:
                address = request.addresses[position + lane]
                if address_of(pooling.weights):
                    weight = pooling.weights[position + lane]
            if bits == 8:
                _add_int8(address, weight, count, team, teams, quad, sums)
            elif bits == 4:
                _add_int4(address, weight, count, team, teams, quad, sums)
            elif bits == 2:
                _add_int2(address, weight, count, team, teams, quad, sums)
            elif bits == 16:
                _add_fp16(address, weight, count, team, teams, quad, sums)
            else:
                _add_fp32(address, weight, count, team, teams, quad, sums)
        for i in unroll(_QUAD):
            total, column = warp_sum(sums[i], 1 << team_bits, WARP), own_quad * _QUAD + i
            if team == 0 and column < dim:
                write_float(pooling.out, start + column, total * factor)


def pool(place: Any, request: Request, pooling: Pooling, bags: int, widest: int) -> None:
    pool_bags.launch(place, -(-bags * WARP // _THREADS), request, pooling, bags)
