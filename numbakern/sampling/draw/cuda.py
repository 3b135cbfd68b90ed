"""A draw on the GPU, by one warp."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32
from numbakern.sampling.draw import NEGLIGIBLE
from numbakern.sampling.ordering import key_of
from numbakern.sampling.philox import Uniforms
from numbakern.sampling.reduce.cuda import held_splits, make_split_sums
from numbakern.sampling.rows import GROUP, MAX_TILES, TILE, Row, make_read_token
from numbakern.sampling.rows.cuda import (
    HELD,
    HELD_SPLITS,
    Work,
    group_sum,
    held_quads,
    held_values,
    keep_only,
    make_tile_reader,
    quad_sums,
)
from numbakern.sampling.weighting import Weighting

_HELD_TILES = MAX_TILES // nl.WARP
_one_weight, _tile_sums = nl.local_array(f32, 1), nl.local_array(f32, _HELD_TILES)


def _make_pick(is_random: bool) -> Callable[..., Any]:
    """Make ``pick(weights, count, uniform, target)``, where each lane has `count` entries.

    It gives the last entry with weight that has at most the target before it, and what is left of
    the target. A random pick takes `uniform` of the whole for its target.
    """

    @nl.device_function
    def pick(weights: Pointer[f32], count: i64, uniform: f32, target: f32) -> tuple[i32, f32]:
        mine, least = weights[0], f32(0)
        for held in nl.unroll(count - 1):
            mine += weights[held + 1]
        running = nl.warp_prefix_sum(mine)
        below = nl.shuffle_up(running, 1)
        if is_random:
            whole = nl.shuffle(running, nl.WARP - 1)
            target, least = uniform * whole, f32(NEGLIGIBLE) * whole
        before, best, left = below if nl.lane_index() else f32(0), i32(0), f32(0)
        for held in nl.unroll(count):
            if (weights[held] > least) & (before <= target):
                best, left = i32(nl.lane_index() * count + held), target - before
            before += weights[held]
        best = nl.warp_max(best)
        return best, target if is_random else nl.shuffle(left, u32(best) // u32(count))

    return pick


def make_descend(weighting: Weighting, dtype: np.dtype, is_random: bool) -> Callable[..., Any]:
    """Make ``descend(row, work, row_max, cut, uniforms, target)``, which gives a token's key."""
    read_tile, read_token = make_tile_reader(weighting, dtype), make_read_token(weighting, dtype)
    read_sums = make_split_sums(weighting)[0]
    nothing, weight, pick = weighting.nothing, weighting.weight, _make_pick(is_random)

    @nl.device_function
    def weigh_my_group(row: Row, tile: i32, row_max: f32, cut: i64) -> f32:
        values, quads = held_values(), held_quads()
        read_tile(row, tile, values)
        keep_only(values, tile, cut, f32(nothing))
        for held in nl.unroll(HELD):
            values[held] = weight(values[held], row_max, row.scale)
        quad_sums(values, quads)
        return group_sum(quads)

    @nl.device_function
    def descend(
        row: Row, work: Work, row_max: f32, cut: i64, uniforms: Uniforms, target: f32
    ) -> i64:
        split_sums = held_splits()
        read_sums(row, work, split_sums)
        split, target = pick(split_sums, HELD_SPLITS, uniforms[0], target)
        my_weight, tile_sums = _one_weight(), _tile_sums()
        tile_sums[0] = tile_sums[1] = f32(0)
        number, is_chosen = i32(0), row.tiles == 1
        # One copy of the code weighs each tile of the split, and then the chosen one.
        while True:
            tile = i32(split * row.tiles + number)
            my_weight[0] = weigh_my_group(row, tile, row_max, cut)
            if is_chosen:
                break
            tile_sum = nl.warp_sum(my_weight[0])
            for held in nl.unroll(_HELD_TILES):
                is_mine = number == nl.lane_index() * _HELD_TILES + held
                tile_sums[held] = tile_sum if is_mine else tile_sums[held]
            number = i32(number + 1)
            is_chosen = number == row.tiles
            if is_chosen:
                number, target = pick(tile_sums, _HELD_TILES, uniforms[1], target)
        group, target = pick(my_weight, 1, uniforms[2], target)
        index = i32(tile * TILE + group * GROUP + nl.lane_index())
        value = read_token(row, index)
        key = key_of(value, min(index, i32(row.length - 1)))
        my_weight[0] = nl.multiply_unfused(weight(value, row_max, row.scale), f32(key >= cut))
        return nl.shuffle(key, pick(my_weight, 1, uniforms[3], target)[0])

    return descend
