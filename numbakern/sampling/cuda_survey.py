"""The first pass on the GPU. Warps send each segment's mass and peak to the blocks that go on."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32
from numbakern.sampling.cuda_masses import mass_adder
from numbakern.sampling.cuda_strips import (
    HELD_SEGMENTS,
    Work,
    held_quads,
    held_values,
    lane_peak_in,
    largest_quad,
    leader,
    leads,
    line_peak,
    my_share,
    quad_peaks,
    strip_reader,
    survey_peaks,
)
from numbakern.sampling.ordering import level_of, value_at_level
from numbakern.sampling.passes import CLASS_PEAKS, EVERYONE, MASSES, SKIPPING
from numbakern.sampling.rows import CLASSES, MOST_SEGMENTS, Row, strips_of
from numbakern.sampling.weighting import Weighting

#: A mass and a peak for each segment, twice: a quick block may send before a slow one has read.
_pairs = nl.shared_array(f32, 2 * 2 * MOST_SEGMENTS)
held_segment_peaks = nl.local_array(f32, HELD_SEGMENTS)


@nl.device_function
def _pair_of(weighing: i32, segment: i32) -> Pointer[f32]:
    """Laid out so that the lanes read their segments two at a time from different banks."""
    slot = (segment & 6) * nl.WARP + (segment >> 3) * 2 + (segment & 1)
    return _pairs() + i32(((weighing & 1) * MOST_SEGMENTS + slot) * 2)


@nl.device_function
def clear_spare_segments(segments: i32) -> None:
    """Once, by a whole block, so that readers need not tell which segments the row has."""
    if nl.thread_index() >= segments:
        for weighing in nl.unroll(2):
            pair = _pair_of(i32(weighing), nl.thread_index())
            pair[0], pair[1] = f32(0), f32(-math.inf)
    nl.sync_block()


@nl.device_function
def round_of(work: Work) -> i32:
    """The mailbox's round for the weighing under way."""
    return i32(2 * work.weighings[0])


@nl.device_function
def send_segment(work: Work, segment: i32, lane_mass: f32, peak: f32, to_all: bool) -> None:
    words = nl.float_bits(nl.warp_sum(lane_mass)), nl.float_bits(peak)
    if nl.lane_index() < nl.cluster_size() if to_all else nl.lane_index() == leader():
        nl.cluster_send_2_words(
            round_of(work), nl.lane_index(), _pair_of(work.weighings[0], segment), words
        )


@nl.device_function
def read_segments(work: Work, peaks: Pointer[f32]) -> None:
    """Take the masses that were received into `work`, and end the weighing."""
    first = _pair_of(work.weighings[0], i32(0)) + nl.lane_index() * 4
    for two in nl.unroll(HELD_SEGMENTS // 2):
        words = nl.load_4_words(first + two * nl.WARP * 4)
        for i in nl.unroll(2):
            work.masses[2 * two + i] = nl.bits_to_float(words[2 * i])
            peaks[2 * two + i] = nl.bits_to_float(words[2 * i + 1])
    work.weighings[0] += 1


@nl.device_function
def whole_mass(row: Row, work: Work) -> f32:
    mass = f32(0)
    for held in nl.unroll(HELD_SEGMENTS):
        mass += work.masses[held]
    return nl.warp_sum(mass)


@nl.device_function
def _send_class_peaks(work: Work, segment: i32, peak: f32) -> None:
    """Lane l has class l: line l of each of the segment's strips."""
    a = nl.float_bits(peak)
    words = a, nl.shuffle_xor(a, 1), nl.shuffle_xor(a, 2), nl.shuffle_xor(a, 3)
    if nl.lane_index() & 3 == 0:
        target = survey_peaks() + i32(segment * CLASSES + nl.lane_index())
        nl.cluster_send_4_words(round_of(work), leader(), target, words)


def surveyor(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    read_strip, mass_of = strip_reader(weighting, dtype), mass_adder(weighting)
    nothing, rescale = weighting.nothing, weighting.rescale

    @nl.device_function
    def survey(row: Row, work: Work, needs: i32) -> f32:
        values, quads = held_values(), held_quads()
        for turn, segment in enumerate(my_share(row.segments)):
            mass = f32(0)
            lane_peak = class_peak = peak = f32(nothing)
            for strip in strips_of(row, segment):
                nl.wait_for_inputs()  # late, so that the arithmetic above overlaps it
                read_strip(row, strip, values)
                quad_peaks(values, quads)
                lane_peak = nl.at_least(largest_quad(quads), lane_peak)
                old_peak, peak = peak, value_at_level(nl.warp_max(level_of(lane_peak)))
                if needs & CLASS_PEAKS:
                    class_peak = nl.at_least(line_peak(quads), class_peak)
                if (needs & MASSES != 0) & (peak > f32(nothing)):
                    if mass > f32(0):
                        mass = nl.multiply_unfused(mass, rescale(old_peak, peak, row.sharpness))
                    mass += mass_of(values, peak, row.sharpness, f32(nothing))
            if needs & CLASS_PEAKS:
                _send_class_peaks(work, segment, class_peak)
            elif needs & SKIPPING:
                lane_peak_in(turn)[0] = lane_peak
            if nl.lane_index() == i32(turn):
                work.turn_peak[0] = peak
            send_segment(work, segment, mass, peak, needs & EVERYONE != 0)
        nl.wait_for_inputs()  # for a warp that has no segment
        if not (leads() or needs & EVERYONE):
            return f32(nothing)
        has_classes = (needs & CLASS_PEAKS != 0) & leads()
        nl.cluster_receive(round_of(work), i32(row.segments * (2 + CLASSES if has_classes else 2)))
        if needs == MASSES and nl.warp_index() > 0:  # one warp is enough for one draw
            return f32(nothing)
        peaks = held_segment_peaks()
        read_segments(work, peaks)
        peak = value_at_level(nl.warp_max(level_of(largest_quad(peaks))))
        if needs & MASSES:
            for held in nl.unroll(HELD_SEGMENTS):
                factor = rescale(peaks[held], peak, row.sharpness)
                work.masses[held] = nl.multiply_unfused(work.masses[held], factor)
        return peak

    return survey
