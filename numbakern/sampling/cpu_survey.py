"""The first pass on the CPU, which finds each segment's peak and mass."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64
from numbakern.sampling.cpu_sharing import Pool, pool_of, segments_in
from numbakern.sampling.cpu_strips import Values, Work, strip_reader
from numbakern.sampling.passes import CLASS_PEAKS, MASSES
from numbakern.sampling.rows import CLASSES, LINE, STRIP, Row, strips_of
from numbakern.sampling.weighting import LOGITS, Weighting, probability_scale

_two_counters = nl.local_array(i32, 2)


def surveyor(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    read_whole, _, fetch = strip_reader(weighting, dtype)
    nothing, weight, rescale = weighting.nothing, weighting.weight, weighting.rescale
    adds_values = weighting is not LOGITS

    @nl.device_function
    def mass_of(row: Row, strip: i64, source: Pointer[f32], count: i64, peak: f32) -> f32:
        top, sums = peak * row.sharpness, nl.splat(Values, 0)
        # Unfused, the product would be rounded at the size of `top`, and not of the difference.
        if nl.FUSES and not adds_values and abs(top) < f32(2**22):
            for at in nl.span(0, count, LINE):
                fetch(row, strip * STRIP + at)
                sums += nl.exp2(nl.fma(nl.load(Values, source + at), row.sharpness, -top))
            # Rounding `top` scales every weight alike, and this takes that back.
            return nl.reduce_add(sums) * nl.exp2(nl.fma(-peak, row.sharpness, top))
        for at in nl.span(0, count, LINE):
            sums += weight(
                nl.at_least(nl.load(Values, source + at), f32(nothing)), peak, row.sharpness
            )
        return nl.reduce_add(sums)

    @nl.device_function
    def survey_segment(row: Row, work: Work, needs: i32, segment: i32, pool: Pool) -> None:
        """A strip's peak comes first. Memory is asked for the next strip in the slower loop."""
        class_peaks, peak, mass = nl.splat(Values, nothing), f32(nothing), f32(0)
        for strip in strips_of(row, segment):
            (source, count), sums = read_whole(row, work, strip), nl.splat(Values, 0)
            for at in nl.span(0, count, LINE):
                if adds_values or not needs & MASSES:
                    fetch(row, strip * STRIP + at)
                values = nl.load(Values, source + at)
                class_peaks = nl.at_least(values, class_peaks)
                if adds_values:
                    sums += nl.at_least(values, f32(0))
            old_peak, peak = peak, nl.reduce_max(class_peaks)
            if needs & MASSES and peak > f32(nothing):
                added = (
                    nl.reduce_add(sums) * probability_scale(peak) if adds_values else f32(math.inf)
                )
                if not added < f32(math.inf):
                    added = mass_of(row, strip, source, count, peak)
                mass = added + (mass * rescale(old_peak, peak, row.sharpness) if mass else mass)
        if needs & CLASS_PEAKS:
            nl.store(pool.class_peaks + segment * CLASSES, class_peaks)
        pool.peaks[segment], pool.masses[segment] = peak, mass

    @nl.device_function
    def survey(row: Row, work: Work, needs: i32) -> f32:
        counters, is_shared, peak = _two_counters(), work.parts[0] > 1, f32(nothing)
        counters[0] = counters[1] = 0
        own = Pool(counters, counters + 1, work.peaks, work.masses, work.class_peaks)
        pool = pool_of(row, work) if is_shared else own
        while True:
            part = nl.atomic_add(pool.claimed, 1)
            if part >= work.parts[0]:
                break
            for segment in segments_in(row, work, part):
                survey_segment(row, work, needs, segment, pool)
            nl.ordered_add(pool.surveyed, 1)
        if not work.goes_on[0]:
            return peak
        nl.wait_until(pool.surveyed, work.parts[0])
        for segment in nl.span(0, row.segments, 1):
            work.peaks[segment], peak = pool.peaks[segment], nl.at_least(pool.peaks[segment], peak)
            if is_shared and needs & CLASS_PEAKS:
                at = segment * CLASSES
                nl.store(work.class_peaks + at, nl.load(Values, pool.class_peaks + at))
        for segment in range(row.segments):
            factor = rescale(work.peaks[segment], peak, row.sharpness)
            work.masses[segment] = pool.masses[segment] * factor
        return peak

    return survey
