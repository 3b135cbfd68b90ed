"""From the segments' masses down to a token, by one warp."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime.cuda.collectives import (
    from_lane,
    from_lane_below,
    lane_number,
    warp_max,
    warp_running_sum,
    warp_sum,
)
from numbakern.runtime.cuda.ptx import WARP, rounded_product
from numbakern.runtime.language import Pointer, f32, helper, i32, i64, local_array, u32
from numbakern.runtime.unrolling import unroll
from numbakern.sampling.cuda_strips import (
    HELD,
    HELD_SEGMENTS,
    Work,
    held_quads,
    held_values,
    keep_only,
    line_sum,
    quad_sums,
    strip_reader,
)
from numbakern.sampling.ordering import key_of
from numbakern.sampling.passes import NEGLIGIBLE
from numbakern.sampling.philox import Uniforms
from numbakern.sampling.rows import LINE, MOST_STRIPS, STRIP, Row, token_reader
from numbakern.sampling.weighting import Weighting

_HELD_STRIPS = MOST_STRIPS // WARP
_one_mass, _strip_masses = local_array(f32, 1), local_array(f32, _HELD_STRIPS)


def _picker(is_random: bool) -> Callable[..., Any]:
    """Make ``pick(masses, count, uniform, target)``, where each lane has `count` entries.

    It gives the last entry with weight that has at most the target before it, and what is left of
    the target. A random pick takes `uniform` of the whole for its target.
    """

    @helper
    def pick(masses: Pointer[f32], count: i64, uniform: f32, target: f32) -> tuple[i32, f32]:
        mine, least = masses[0], f32(0)
        for held in unroll(count - 1):
            mine += masses[held + 1]
        running = warp_running_sum(mine)
        below = from_lane_below(running, 1)
        if is_random:
            whole = from_lane(running, WARP - 1)
            target, least = uniform * whole, f32(NEGLIGIBLE) * whole
        before, best, left = below if lane_number() else f32(0), i32(0), f32(0)
        for held in unroll(count):
            if (masses[held] > least) & (before <= target):
                best, left = i32(lane_number() * count + held), target - before
            before += masses[held]
        best = warp_max(best)
        return best, target if is_random else from_lane(left, u32(best) // u32(count))

    return pick


def descender(weighting: Weighting, dtype: np.dtype, is_random: bool) -> Callable[..., Any]:
    """Make ``descend(row, work, peak, cut, uniforms, target)``, which gives a token's key."""
    read_strip, read_token = strip_reader(weighting, dtype), token_reader(weighting, dtype)
    nothing, weight, pick = weighting.nothing, weighting.weight, _picker(is_random)

    @helper
    def line_mass(row: Row, strip: i32, peak: f32, cut: i64) -> f32:
        values, quads = held_values(), held_quads()
        read_strip(row, strip, values)
        keep_only(values, strip, cut, f32(nothing))
        for held in unroll(HELD):
            values[held] = weight(values[held], peak, row.sharpness)
        quad_sums(values, quads)
        return line_sum(quads)

    @helper
    def descend(row: Row, work: Work, peak: f32, cut: i64, uniforms: Uniforms, target: f32) -> i64:
        segment, target = pick(work.masses, HELD_SEGMENTS, uniforms[0], target)
        mass, strip_masses = _one_mass(), _strip_masses()
        strip_masses[0] = strip_masses[1] = f32(0)
        number, is_chosen = i32(0), row.strips == 1
        while True:  # weighs each strip of the segment, and then the chosen one, with one copy
            strip = i32(segment * row.strips + number)
            mass[0] = line_mass(row, strip, peak, cut)
            if is_chosen:
                break
            strip_mass = warp_sum(mass[0])
            for held in unroll(_HELD_STRIPS):
                is_mine = number == lane_number() * _HELD_STRIPS + held
                strip_masses[held] = strip_mass if is_mine else strip_masses[held]
            number = i32(number + 1)
            is_chosen = number == row.strips
            if is_chosen:
                number, target = pick(strip_masses, _HELD_STRIPS, uniforms[1], target)
        line, target = pick(mass, 1, uniforms[2], target)
        index = i32(strip * STRIP + line * LINE + lane_number())
        value = read_token(row, index)
        key = key_of(value, min(index, i32(row.length - 1)))
        mass[0] = rounded_product(weight(value, peak, row.sharpness), f32(key >= cut))
        return from_lane(key, pick(mass, 1, uniforms[3], target)[0])

    return descend
