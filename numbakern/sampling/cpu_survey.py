"""The first pass on the CPU, which finds each segment's peak and mass."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime.cpu.features import FUSES
from numbakern.runtime.cpu.signals import signal, wait_for_signals
from numbakern.runtime.cpu.simd import largest, load, splat, store, total
from numbakern.runtime.language import (
    Pointer,
    at_least,
    atomic_add,
    exp2,
    f32,
    fma,
    helper,
    i32,
    i64,
    local_array,
)
from numbakern.runtime.unrolling import span
from numbakern.sampling.cpu_sharing import Pool, pool_of, segments_in
from numbakern.sampling.cpu_strips import Values, Work, strip_reader
from numbakern.sampling.passes import CLASS_PEAKS, MASSES
from numbakern.sampling.rows import CLASSES, LINE, STRIP, Row, strips_of
from numbakern.sampling.weighting import LOGITS, Weighting, probability_scale

_two_counters = local_array(i32, 2)


def surveyor(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    read_whole, _, fetch = strip_reader(weighting, dtype)
    nothing, weight, rescale = weighting.nothing, weighting.weight, weighting.rescale
    adds_values = weighting is not LOGITS

    @helper
    def mass_of(row: Row, strip: i64, source: Pointer[f32], count: i64, peak: f32) -> f32:
        top, sums = peak * row.sharpness, splat(Values, 0)
        # Unfused, the product would be rounded at the size of `top`, and not of the difference.
        if FUSES and not adds_values and abs(top) < f32(2**22):
            for at in span(0, count, LINE):
                fetch(row, strip * STRIP + at)
                sums += exp2(fma(load(Values, source + at), row.sharpness, -top))
            # Rounding `top` scales every weight alike, and this takes that back.
            return total(sums) * exp2(fma(-peak, row.sharpness, top))
        for at in span(0, count, LINE):
            sums += weight(at_least(load(Values, source + at), f32(nothing)), peak, row.sharpness)
        return total(sums)

    @helper
    def survey_segment(row: Row, work: Work, needs: i32, segment: i32, pool: Pool) -> None:
        """A strip's peak comes first. Memory is asked for the next strip in the slower loop."""
        class_peaks, peak, mass = splat(Values, nothing), f32(nothing), f32(0)
        for strip in strips_of(row, segment):
            (source, count), sums = read_whole(row, work, strip), splat(Values, 0)
            for at in span(0, count, LINE):
                if adds_values or not needs & MASSES:
                    fetch(row, strip * STRIP + at)
                values = load(Values, source + at)
                class_peaks = at_least(values, class_peaks)
                if adds_values:
                    sums += at_least(values, f32(0))
            old_peak, peak = peak, largest(class_peaks)
            if needs & MASSES and peak > f32(nothing):
                added = total(sums) * probability_scale(peak) if adds_values else f32(math.inf)
                if not added < f32(math.inf):
                    added = mass_of(row, strip, source, count, peak)
                mass = added + (mass * rescale(old_peak, peak, row.sharpness) if mass else mass)
        if needs & CLASS_PEAKS:
            store(pool.class_peaks + segment * CLASSES, class_peaks)
        pool.peaks[segment], pool.masses[segment] = peak, mass

    @helper
    def survey(row: Row, work: Work, needs: i32) -> f32:
        counters, is_shared, peak = _two_counters(), work.parts[0] > 1, f32(nothing)
        counters[0] = counters[1] = 0
        own = Pool(counters, counters + 1, work.peaks, work.masses, work.class_peaks)
        pool = pool_of(row, work) if is_shared else own
        while True:
            part = atomic_add(pool.claimed, 1)
            if part >= work.parts[0]:
                break
            for segment in segments_in(row, work, part):
                survey_segment(row, work, needs, segment, pool)
            signal(pool.surveyed)
        if not work.goes_on[0]:
            return peak
        wait_for_signals(pool.surveyed, work.parts[0])
        for segment in span(0, row.segments, 1):
            work.peaks[segment], peak = pool.peaks[segment], at_least(pool.peaks[segment], peak)
            if is_shared and needs & CLASS_PEAKS:
                at = segment * CLASSES
                store(work.class_peaks + at, load(Values, pool.class_peaks + at))
        for segment in range(row.segments):
            factor = rescale(work.peaks[segment], peak, row.sharpness)
            work.masses[segment] = pool.masses[segment] * factor
        return peak

    return survey
