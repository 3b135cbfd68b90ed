"""From the segments' masses down to a token, by one warp."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32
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

_HELD_STRIPS = MOST_STRIPS // nl.WARP
_one_mass, _strip_masses = nl.local_array(f32, 1), nl.local_array(f32, _HELD_STRIPS)


def _picker(is_random: bool) -> Callable[..., Any]:
    """Make ``pick(masses, count, uniform, target)``, where each lane has `count` entries.

    It gives the last entry with weight that has at most the target before it, and what is left of
    the target. A random pick takes `uniform` of the whole for its target.
    """

    @nl.device_function
    def pick(masses: Pointer[f32], count: i64, uniform: f32, target: f32) -> tuple[i32, f32]:
        mine, least = masses[0], f32(0)
        for held in nl.unroll(count - 1):
            mine += masses[held + 1]
        running = nl.warp_prefix_sum(mine)
        below = nl.shuffle_up(running, 1)
        if is_random:
            whole = nl.shuffle(running, nl.WARP - 1)
            target, least = uniform * whole, f32(NEGLIGIBLE) * whole
        before, best, left = below if nl.lane_index() else f32(0), i32(0), f32(0)
        for held in nl.unroll(count):
            if (masses[held] > least) & (before <= target):
                best, left = i32(nl.lane_index() * count + held), target - before
            before += masses[held]
        best = nl.warp_max(best)
        return best, target if is_random else nl.shuffle(left, u32(best) // u32(count))

    return pick


def descender(weighting: Weighting, dtype: np.dtype, is_random: bool) -> Callable[..., Any]:
    """Make ``descend(row, work, peak, cut, uniforms, target)``, which gives a token's key."""
    read_strip, read_token = strip_reader(weighting, dtype), token_reader(weighting, dtype)
    nothing, weight, pick = weighting.nothing, weighting.weight, _picker(is_random)

    @nl.device_function
    def line_mass(row: Row, strip: i32, peak: f32, cut: i64) -> f32:
        values, quads = held_values(), held_quads()
        read_strip(row, strip, values)
        keep_only(values, strip, cut, f32(nothing))
        for held in nl.unroll(HELD):
            values[held] = weight(values[held], peak, row.sharpness)
        quad_sums(values, quads)
        return line_sum(quads)

    @nl.device_function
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
            strip_mass = nl.warp_sum(mass[0])
            for held in nl.unroll(_HELD_STRIPS):
                is_mine = number == nl.lane_index() * _HELD_STRIPS + held
                strip_masses[held] = strip_mass if is_mine else strip_masses[held]
            number = i32(number + 1)
            is_chosen = number == row.strips
            if is_chosen:
                number, target = pick(strip_masses, _HELD_STRIPS, uniforms[1], target)
        line, target = pick(mass, 1, uniforms[2], target)
        index = i32(strip * STRIP + line * LINE + nl.lane_index())
        value = read_token(row, index)
        key = key_of(value, min(index, i32(row.length - 1)))
        mass[0] = nl.multiply_unfused(weight(value, peak, row.sharpness), f32(key >= cut))
        return nl.shuffle(key, pick(mass, 1, uniforms[3], target)[0])

    return descend
