"""From masses down to a token, on the CPU. Running sums are float64, which is as cheap here."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64
from numbakern.sampling.cpu_strips import Values, Work, strip_reader
from numbakern.sampling.ordering import index_of, key_of, value_of
from numbakern.sampling.passes import NEGLIGIBLE, NO_TOKEN
from numbakern.sampling.philox import Uniforms
from numbakern.sampling.rows import LINE, MOST_STRIPS, STRIP, Row
from numbakern.sampling.shortlist import LONGEST_SHORTLIST, pick_of_four
from numbakern.sampling.weighting import Weighting

_strip_masses, _listed_weights = (
    nl.local_array(f32, MOST_STRIPS),
    nl.local_array(f32, LONGEST_SHORTLIST),
)


@nl.device_function
def sum_of(masses: Pointer[f32], count: i64) -> float:
    whole = 0.0
    for number in nl.span(0, count, 1):
        whole += masses[number]
    return whole


def _picker(is_random: bool) -> Callable[..., Any]:
    """Make ``pick(masses, count, uniform, target)``, which does as the GPU's."""

    @nl.device_function
    def pick(masses: Pointer[f32], count: i64, uniform: f32, target: float) -> tuple[i64, float]:
        before, least, chosen, left = 0.0, 0.0, 0, 0.0
        if is_random:
            whole = sum_of(masses, count)
            target, least = uniform * whole, NEGLIGIBLE * whole
        for number in nl.span(0, count, 1):
            if before > target:
                break
            if masses[number] > least:
                chosen, left = number, target - before
            before += masses[number]
        return chosen, left

    return pick


def descender(weighting: Weighting, dtype: np.dtype, is_random: bool) -> Callable[..., Any]:
    """Make ``descend(row, work, peak, cut, uniforms, target)``, which gives a token's key."""
    read_kept = strip_reader(weighting, dtype).kept
    weight = weighting.weight
    pick = _picker(is_random)

    @nl.device_function
    def weights_at(line: Pointer[f32], lowest: f32, peak: f32, sharpness: f32) -> Any:
        values = nl.load(Values, line)
        return nl.select(values >= lowest, weight(values, peak, sharpness), 0)

    @nl.device_function
    def weigh_lines(
        row: Row, work: Work, strip: i64, peak: f32, cut: i64
    ) -> tuple[Pointer[f32], i64, f32]:
        """Leave their masses in `work.choices`. Give the values, the lines and the lowest kept."""
        source, count, lowest = read_kept(row, work, strip, cut)
        for line in nl.span(0, count // LINE, 1):
            work.choices[line] = nl.reduce_add(
                weights_at(source + line * LINE, lowest, peak, row.sharpness)
            )
        return source, count // LINE, lowest

    @nl.device_function
    def descend(row: Row, work: Work, peak: f32, cut: i64, uniforms: Uniforms, aim: f32) -> i64:
        segment, target = pick(work.masses, row.segments, uniforms[0], float(aim))
        strip = segment * row.strips
        if row.strips > 1:
            masses = _strip_masses()
            for number in nl.span(0, row.strips, 1):
                lines = weigh_lines(row, work, strip + number, peak, cut)[1]
                masses[number] = sum_of(work.choices, lines)
            number, target = pick(masses, row.strips, uniforms[1], target)
            strip += number
        source, lines, lowest = weigh_lines(row, work, strip, peak, cut)
        if lines == 0:  # the row is being overwritten
            return 0
        line, target = pick(work.choices, lines, uniforms[2], target)
        nl.store(work.choices, weights_at(source + line * LINE, lowest, peak, row.sharpness))
        at = line * LINE + pick(work.choices, LINE, uniforms[3], target)[0]
        return key_of(source[at], min(strip * STRIP + at, row.length - 1))

    return descend


def list_users(weighting: Weighting) -> tuple[Any, Any]:
    """Make `pick_listed` and `listed_cut`."""
    weight = weighting.weight

    @nl.device_function
    def weigh(row: Row, listed: Pointer[i64], count: i64, weights: Pointer[f32]) -> float:
        for rank in nl.span(0, count, 1):
            weights[rank] = value_of(listed[rank])
        peak = weights[0]
        for at in nl.span(0, count, LINE):
            nl.store(weights + at, weight(nl.load(Values, weights + at), peak, row.sharpness))
        return sum_of(weights, count)

    @nl.device_function
    def pick_listed(
        row: Row,
        listed: Pointer[i64],
        count: i32,
        floor: f32,
        top_p: f32,
        whole: f32,
        uniforms: Uniforms,
    ) -> i32:
        weights = _listed_weights()
        listed_mass = f32(weigh(row, listed, count, weights))
        budget = top_p * (whole if whole else listed_mass) if top_p < f32(1) else f32(math.inf)
        kept, mass = 0, 0.0
        while kept < count and value_of(listed[kept]) >= floor and (kept == 0 or mass < budget):
            kept, mass = kept + 1, mass + weights[kept]
        for rank in range(kept, kept + 3 & -4):
            weights[rank] = f32(0)
        before, first = 0.0, 0
        for rank in nl.span(0, kept, 4):
            four = sum_of(weights + rank, 4)
            if four > NEGLIGIBLE * mass and before <= uniforms[0] * mass:
                first = rank
            before += four
        at = weights + first
        chosen = first + pick_of_four(at[0], at[1], at[2], at[3], uniforms[1])
        return index_of(listed[chosen]) if kept else i32(NO_TOKEN)

    @nl.device_function
    def listed_cut(row: Row, work: Work, listed: Pointer[i64], count: i32) -> tuple[i64, f32]:
        return listed[max(count - 1, 0)], f32(weigh(row, listed, count, _listed_weights()))

    return pick_listed, listed_cut
