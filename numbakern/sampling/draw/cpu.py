"""A draw on the CPU. Running sums are float64, which is as cheap here."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i64
from numbakern.sampling.draw import NEGLIGIBLE
from numbakern.sampling.ordering import key_of
from numbakern.sampling.philox import Uniforms
from numbakern.sampling.reduce.cpu import sum_of
from numbakern.sampling.rows import GROUP, MAX_TILES, TILE, Row
from numbakern.sampling.rows.cpu import Values, Work, make_tile_reader
from numbakern.sampling.weighting import Weighting

_tile_sums = nl.local_array(f32, MAX_TILES)


def _make_pick(is_random: bool) -> Callable[..., Any]:
    """Make ``pick(weights, count, uniform, target)``, as in `draw.cuda`."""

    @nl.device_function
    def pick(weights: Pointer[f32], count: i64, uniform: f32, target: float) -> tuple[i64, float]:
        before, least, chosen, left = 0.0, 0.0, 0, 0.0
        if is_random:
            whole = sum_of(weights, count)
            target, least = uniform * whole, NEGLIGIBLE * whole
        for number in nl.span(0, count, 1):
            if before > target:
                break
            if weights[number] > least:
                chosen, left = number, target - before
            before += weights[number]
        return chosen, left

    return pick


def make_descend(weighting: Weighting, dtype: np.dtype, is_random: bool) -> Callable[..., Any]:
    """Make ``descend(row, work, row_max, cut, uniforms, target)``, which gives a token's key."""
    read_kept = make_tile_reader(weighting, dtype).kept
    weight = weighting.weight
    pick = _make_pick(is_random)

    @nl.device_function
    def weights_at(group: Pointer[f32], lowest: f32, row_max: f32, scale: f32) -> Any:
        values = nl.load(Values, group)
        return nl.select(values >= lowest, weight(values, row_max, scale), 0)

    @nl.device_function
    def weigh_groups(
        row: Row, work: Work, tile: i64, row_max: f32, cut: i64
    ) -> tuple[Pointer[f32], i64, f32]:
        """Leave their sums in `work.choices`. Give the values, the groups and the lowest kept."""
        source, count, lowest = read_kept(row, work, tile, cut)
        for group in nl.span(0, count // GROUP, 1):
            work.choices[group] = nl.reduce_add(
                weights_at(source + group * GROUP, lowest, row_max, row.scale)
            )
        return source, count // GROUP, lowest

    @nl.device_function
    def descend(row: Row, work: Work, row_max: f32, cut: i64, uniforms: Uniforms, aim: f32) -> i64:
        split, target = pick(work.split_sums, row.splits, uniforms[0], float(aim))
        tile = split * row.tiles
        if row.tiles > 1:
            weights = _tile_sums()
            for number in nl.span(0, row.tiles, 1):
                groups = weigh_groups(row, work, tile + number, row_max, cut)[1]
                weights[number] = sum_of(work.choices, groups)
            number, target = pick(weights, row.tiles, uniforms[1], target)
            tile += number
        source, groups, lowest = weigh_groups(row, work, tile, row_max, cut)
        if groups == 0:  # the row is being overwritten
            return 0
        group, target = pick(work.choices, groups, uniforms[2], target)
        nl.store(work.choices, weights_at(source + group * GROUP, lowest, row_max, row.scale))
        at = group * GROUP + pick(work.choices, GROUP, uniforms[3], target)[0]
        return key_of(source[at], min(tile * TILE + at, row.length - 1))

    return descend
