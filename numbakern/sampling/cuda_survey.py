"""The first pass on the GPU. Warps send each segment's mass and peak to the blocks that go on."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime.cuda.collectives import (
    cluster_size,
    from_lane_xor,
    lane_number,
    warp_max,
    warp_number,
    warp_sum,
)
from numbakern.runtime.cuda.mailbox import receive, send_2_words, send_4_words
from numbakern.runtime.cuda.ptx import (
    WARP,
    load_4_words,
    rounded_product,
    shared_array,
    sync_block,
    thread_number,
    wait_for_inputs,
)
from numbakern.runtime.language import (
    Pointer,
    at_least,
    bits_to_float,
    f32,
    float_bits,
    helper,
    i32,
    local_array,
)
from numbakern.runtime.unrolling import unroll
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
_pairs = shared_array(f32, 2 * 2 * MOST_SEGMENTS)
held_segment_peaks = local_array(f32, HELD_SEGMENTS)


@helper
def _pair_of(weighing: i32, segment: i32) -> Pointer[f32]:
    """Laid out so that the lanes read their segments two at a time from different banks."""
    slot = (segment & 6) * WARP + (segment >> 3) * 2 + (segment & 1)
    return _pairs() + i32(((weighing & 1) * MOST_SEGMENTS + slot) * 2)


@helper
def clear_spare_segments(segments: i32) -> None:
    """Once, by a whole block, so that readers need not tell which segments the row has."""
    if thread_number() >= segments:
        for weighing in unroll(2):
            pair = _pair_of(i32(weighing), thread_number())
            pair[0], pair[1] = f32(0), f32(-math.inf)
    sync_block()


@helper
def round_of(work: Work) -> i32:
    """The mailbox's round for the weighing under way."""
    return i32(2 * work.weighings[0])


@helper
def send_segment(work: Work, segment: i32, lane_mass: f32, peak: f32, to_all: bool) -> None:
    words = float_bits(warp_sum(lane_mass)), float_bits(peak)
    if lane_number() < cluster_size() if to_all else lane_number() == leader():
        send_2_words(round_of(work), lane_number(), _pair_of(work.weighings[0], segment), words)


@helper
def read_segments(work: Work, peaks: Pointer[f32]) -> None:
    """Take the masses that were received into `work`, and end the weighing."""
    first = _pair_of(work.weighings[0], i32(0)) + lane_number() * 4
    for two in unroll(HELD_SEGMENTS // 2):
        words = load_4_words(first + two * WARP * 4)
        for i in unroll(2):
            work.masses[2 * two + i] = bits_to_float(words[2 * i])
            peaks[2 * two + i] = bits_to_float(words[2 * i + 1])
    work.weighings[0] += 1


@helper
def whole_mass(row: Row, work: Work) -> f32:
    mass = f32(0)
    for held in unroll(HELD_SEGMENTS):
        mass += work.masses[held]
    return warp_sum(mass)


@helper
def _send_class_peaks(work: Work, segment: i32, peak: f32) -> None:
    """Lane l has class l: line l of each of the segment's strips."""
    a = float_bits(peak)
    words = a, from_lane_xor(a, 1), from_lane_xor(a, 2), from_lane_xor(a, 3)
    if lane_number() & 3 == 0:
        target = survey_peaks() + i32(segment * CLASSES + lane_number())
        send_4_words(round_of(work), leader(), target, words)


def surveyor(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    read_strip, mass_of = strip_reader(weighting, dtype), mass_adder(weighting)
    nothing, rescale = weighting.nothing, weighting.rescale

    @helper
    def survey(row: Row, work: Work, needs: i32) -> f32:
        values, quads = held_values(), held_quads()
        for turn, segment in enumerate(my_share(row.segments)):
            mass = f32(0)
            lane_peak = class_peak = peak = f32(nothing)
            for strip in strips_of(row, segment):
                wait_for_inputs()  # as late as possible, so that the arithmetic above overlaps it
                read_strip(row, strip, values)
                quad_peaks(values, quads)
                lane_peak = at_least(largest_quad(quads), lane_peak)
                old_peak, peak = peak, value_at_level(warp_max(level_of(lane_peak)))
                if needs & CLASS_PEAKS:
                    class_peak = at_least(line_peak(quads), class_peak)
                if (needs & MASSES != 0) & (peak > f32(nothing)):
                    if mass > f32(0):
                        mass = rounded_product(mass, rescale(old_peak, peak, row.sharpness))
                    mass += mass_of(values, peak, row.sharpness, f32(nothing))
            if needs & CLASS_PEAKS:
                _send_class_peaks(work, segment, class_peak)
            elif needs & SKIPPING:
                lane_peak_in(turn)[0] = lane_peak
            if lane_number() == i32(turn):
                work.turn_peak[0] = peak
            send_segment(work, segment, mass, peak, needs & EVERYONE != 0)
        wait_for_inputs()  # for a warp that has no segment
        if not (leads() or needs & EVERYONE):
            return f32(nothing)
        has_classes = (needs & CLASS_PEAKS != 0) & leads()
        receive(round_of(work), i32(row.segments * (2 + CLASSES if has_classes else 2)))
        if needs == MASSES and warp_number() > 0:  # one warp is enough for one draw
            return f32(nothing)
        peaks = held_segment_peaks()
        read_segments(work, peaks)
        peak = value_at_level(warp_max(level_of(largest_quad(peaks))))
        if needs & MASSES:
            for held in unroll(HELD_SEGMENTS):
                factor = rescale(peaks[held], peak, row.sharpness)
                work.masses[held] = rounded_product(work.masses[held], factor)
        return peak

    return survey
