"""The sampler on the CPU."""

from typing import Any

import numpy as np

from numbakern.runtime.cpu.kernel import CpuKernel
from numbakern.runtime.cpu.simd import (
    lane_numbers,
    lanes_to_bits,
    largest,
    load,
    resize,
    select,
    splat,
    store,
    total,
    view,
)
from numbakern.runtime.dtypes import KERNEL_FLOATS
from numbakern.runtime.kernel import variants
from numbakern.runtime.language import Pointer, at_least, f32, helper, i32, i64, local_array, u16
from numbakern.runtime.place import Place
from numbakern.sampling.cpu_strips import Indices, Values, Work, strip_reader
from numbakern.sampling.cpu_top_k import tallies
from numbakern.sampling.ordering import index_of, value_of
from numbakern.sampling.rows import CLASSES, MOST_SEGMENTS, QUAD, QUADS, STRIP, Row, pick_in_quad
from numbakern.sampling.rules import Batch, Draws, Filters, Passes, planner, token_chooser
from numbakern.sampling.top_k import BINS, MOST_LISTED, top_k_cutter
from numbakern.sampling.weighting import WEIGHTINGS, Weighting

_NANOSECONDS_PER_TOKEN = 0.4

_strip, _per_segment = local_array(f32, STRIP), local_array(f32, MOST_SEGMENTS)
_per_quad, _per_class = local_array(f32, QUADS), local_array(u16, MOST_SEGMENTS * CLASSES)
_bins, _listed = local_array(i32, BINS), local_array(i64, MOST_LISTED)


@helper
def _coarse_keys(values: Any) -> Any:
    """The vector form of ``key_of(value, 0) >> FINE_BITS``."""
    bits = view(Indices, values + f32(0))
    return resize(u16, (bits ^ (bits >> 31 | 0x80000000)) >> 16)


@helper
def _sum(masses: Pointer[f32], count: i64) -> float:
    whole = 0.0  # float64 is as cheap here, and leaves the GPU's rounding as the only difference
    for number in range(count):
        whole += masses[number]
    return whole


@helper
def _pick(masses: Pointer[f32], count: i64, uniform: f32) -> i64:
    """The first entry with weight whose running sum passes `uniform` of the whole."""
    target, running, chosen = uniform * _sum(masses, count), 0.0, 0
    for number in range(count):
        if masses[number] > f32(0):
            running, chosen = running + masses[number], number
            if running > target:
                break
    return chosen


@helper
def _mass(row: Row, work: Work) -> f32:
    return f32(_sum(work.masses, row.segments))


@helper
def _is_kept(values: Any, start: i64, cut: i64) -> Any:
    is_early = lane_numbers(Indices) <= index_of(cut) - start
    return (values > value_of(cut)) | ((values == value_of(cut)) & is_early)


def _passes(weighting: Weighting, dtype: np.dtype) -> Passes:
    read_strip = strip_reader(weighting, dtype)
    nothing, weight, rescale = weighting.nothing, weighting.weight, weighting.rescale

    @helper
    def survey(row: Row, work: Work, is_filtered: bool) -> f32:
        row_peak = f32(nothing)
        for segment in range(row.segments):
            class_peaks, peak, mass = splat(Values, nothing), f32(nothing), f32(0)
            for strip in range(segment * row.strips, (segment + 1) * row.strips):
                count, strip_peaks = read_strip(row, strip * STRIP, work.strip)
                class_peaks = at_least(strip_peaks, class_peaks)
                old_peak, peak = peak, largest(class_peaks)
                if peak > f32(nothing):
                    sums = splat(Values, 0)
                    for at in range(0, count, CLASSES):
                        sums += weight(load(Values, work.strip + at), peak, row.sharpness)
                    mass = mass * rescale(old_peak, peak, row.sharpness) + total(sums)
            store(work.class_peaks + segment * CLASSES, _coarse_keys(class_peaks))
            work.peaks[segment], work.masses[segment] = peak, mass
            row_peak = at_least(peak, row_peak)
        for segment in range(row.segments):
            work.masses[segment] *= rescale(work.peaks[segment], row_peak, row.sharpness)
        return row_peak

    @helper
    def weigh_strip(row: Row, work: Work, strip: i64, peak: f32, cut: i64) -> tuple[f32, i64]:
        """Leave the kept tokens' weights in `work.strip`; give their sum and the count written."""
        count, _ = read_strip(row, strip * STRIP, work.strip)
        sums = splat(Values, 0)
        for at in range(0, count, CLASSES):
            values, weights = load(Values, work.strip + at), splat(Values, 0)
            is_kept = _is_kept(values, strip * STRIP + at, cut)
            if lanes_to_bits(is_kept):
                weights = select(is_kept, weight(values, peak, row.sharpness), 0)
            store(work.strip + at, weights)
            sums += weights
        return total(sums), count

    @helper
    def weigh(row: Row, work: Work, peak: f32, cut: i64, number: i32) -> None:
        for segment in range(row.segments):
            work.masses[segment] = f32(0)
            if work.peaks[segment] >= value_of(cut):
                for strip in range(segment * row.strips, (segment + 1) * row.strips):
                    work.masses[segment] += weigh_strip(row, work, strip, peak, cut)[0]

    @helper
    def draw(row: Row, work: Work, peak: f32, cut: i64, uniforms: tuple[f32, ...]) -> i32:
        strip = _pick(work.masses, row.segments, uniforms[0]) * row.strips
        if row.strips > 1:
            for number in range(row.strips):
                work.choices[number] = weigh_strip(row, work, strip + number, peak, cut)[0]
            strip += _pick(work.choices, row.strips, uniforms[1])
        quads = weigh_strip(row, work, strip, peak, cut)[1] // QUAD
        for number in range(quads):
            quad = work.strip + number * QUAD
            work.choices[number] = quad[0] + quad[1] + quad[2] + quad[3]
        start = _pick(work.choices, quads, uniforms[2]) * QUAD
        quad = work.strip + start
        index = (
            strip * STRIP + start + pick_in_quad(quad[0], quad[1], quad[2], quad[3], uniforms[3])
        )
        return i32(min(index, row.length - 1))

    top_k_cut = top_k_cutter(weighting, tallies(weighting, dtype))
    return Passes(survey, weigh, _mass, draw, top_k_cut)


@variants(WEIGHTINGS, KERNEL_FLOATS)
def sampler(weighting: Weighting, dtype: np.dtype) -> CpuKernel:
    make_plan = planner(weighting, dtype)
    choose_token = token_chooser(weighting, dtype, _passes(weighting, dtype))

    @CpuKernel
    def sample(
        output: i64, batch: Batch, filters: Filters, draws: Draws, tokens: Pointer[i32]
    ) -> None:
        """tokens: [outputs]. A task owns one output, and keeps all that it needs on its stack."""
        work = Work(
            _strip(), _per_segment(), _per_segment(), _per_quad(), _per_class(), _bins(), _listed()
        )
        plan = make_plan(batch, filters, draws, output)
        tokens[output] = choose_token(plan, work, filters.joint, draws, output)

    return sample


def sample(
    place: Place, weighting: Weighting, batch: Any, filters: Filters, draws: Draws, tokens: Any
) -> None:
    nanoseconds = tokens.size * (500 + batch.length * _NANOSECONDS_PER_TOKEN)
    kernel = sampler(weighting, batch.values.dtype)
    kernel.launch(tokens.size, nanoseconds, batch, filters, draws, tokens)
