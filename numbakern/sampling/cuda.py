"""The sampler on the GPU.

A cluster of blocks shares a row and exchanges segment masses through shared memory, so there is no
scratch memory to keep safe across streams and graph replays. Every block then takes the same
decisions from the same numbers.
"""

from typing import Any

import numpy as np

from numbakern.runtime.cuda.collectives import (
    block_max,
    block_sum,
    cluster_number,
    cluster_rank,
    cluster_size,
    lane_number,
    running_sum,
    warp_max,
    warp_sum,
)
from numbakern.runtime.cuda.kernel import CudaKernel, cuda_kernel
from numbakern.runtime.cuda.mailbox import mailbox
from numbakern.runtime.cuda.ptx import (
    rounded_product,
    sync_block,
    thread_number,
    wait_for_inputs,
)
from numbakern.runtime.dtypes import KERNEL_FLOATS
from numbakern.runtime.kernel import variants
from numbakern.runtime.language import (
    Pointer,
    at_least,
    f32,
    helper,
    i32,
    i64,
    local_array,
)
from numbakern.runtime.unrolling import unroll
from numbakern.sampling.cuda_masses import mass_adder
from numbakern.sampling.cuda_strips import (
    HELD,
    THREADS,
    WARPS,
    class_peak,
    held_offset,
    held_values,
    lane_start,
    largest_held,
    segment_in_turn,
    strip_reader,
    strips_of,
    turns,
)
from numbakern.sampling.cuda_top_k import tallies
from numbakern.sampling.ordering import (
    FINE_BITS,
    cut_above,
    index_of,
    key_of,
    level_of,
    value_at_level,
    value_of,
)
from numbakern.sampling.rows import MOST_SEGMENTS, QUAD, STRIP, Row, pick_in_quad, scalar_reader
from numbakern.sampling.rules import (
    Batch,
    Draws,
    Filters,
    Passes,
    planner,
    reads_arrays,
    token_chooser,
)
from numbakern.sampling.top_k import top_k_cutter
from numbakern.sampling.weighting import WEIGHTINGS, Weighting

#: A fourth block would leave too few registers.
_BLOCKS_PER_PROCESSOR = 3

#: The kernel's `work`: thread t holds the latest mass of segment t.
_segment_mass = local_array(f32, 1)
#: Each pass is a round, with a slot for each segment.
_open_mailbox, _send, _receive = mailbox(MOST_SEGMENTS)


@helper
def _pick(mass: f32, uniform: f32, label: i32) -> i32:
    """The label of the first thread whose running mass passes `uniform` of the whole.

    If rounding leaves none, that of the last thread with any mass. Labels ascend with the threads
    and are below `STRIP`, so that both are the highest of one kind of score.
    """
    running, whole = running_sum(mass, WARPS)
    score = i32(2 * STRIP - 1 - label) if running > uniform * whole else label
    best = block_max(score if mass > f32(0) else i32(0), WARPS)
    return min(best, i32(2 * STRIP - 1 - best))


@helper
def _mass(row: Row, work: Pointer[f32]) -> f32:
    return block_sum(work[0], WARPS)


@helper
def _is_kept(value: f32, start: i32, offset: i32, cut: i64) -> bool:
    """Whether `cut` keeps the token at ``start + offset``, with little work for each token."""
    is_early = offset <= i32(index_of(cut) - start)
    return value >= (value_of(cut) if is_early else value_of(cut_above(value_of(cut))))


def _passes(weighting: Weighting, dtype: np.dtype) -> Passes:
    read_strip, read_quad = strip_reader(weighting, dtype), scalar_reader(weighting, dtype).quad
    mass_of = mass_adder(weighting)
    nothing, weight, rescale = weighting.nothing, weighting.weight, weighting.rescale

    @helper
    def survey(row: Row, work: Pointer[f32], is_filtered: bool) -> f32:
        values = held_values()
        for turn in range(turns(row)):
            segment = segment_in_turn(turn)
            lane_peak, peak, mass = f32(nothing), f32(nothing), f32(0)
            for strip in strips_of(row, segment):
                wait_for_inputs()  # as late as possible, so that the arithmetic above overlaps it
                read_strip(row, strip, values)
                lane_peak = at_least(largest_held(values), lane_peak)
                old_peak, peak = peak, value_at_level(warp_max(level_of(lane_peak)))
                if peak > f32(nothing):
                    if mass > f32(0):
                        mass = rounded_product(mass, rescale(old_peak, peak, row.sharpness))
                    mass += mass_of(values, peak, row.sharpness)
            class_peak(turn)[0] = key_of(lane_peak, 0) >> FINE_BITS
            mass = warp_sum(mass)
            if lane_number() < (cluster_size() if is_filtered else 1):
                _send(0, lane_number(), segment, mass, peak)
        wait_for_inputs()  # for a warp that has no segment
        if cluster_rank() > 0 and not is_filtered:
            return f32(nothing)
        mine, peak, mass = _receive(0, row.segments) + 2 * thread_number(), f32(nothing), f32(0)
        if thread_number() < row.segments:
            mass, peak = mine[0], mine[1]
        row_peak = value_at_level(block_max(level_of(peak), WARPS))
        work[0] = rounded_product(mass, rescale(peak, row_peak, row.sharpness))
        return row_peak

    @helper
    def weigh(row: Row, work: Pointer[f32], peak: f32, cut: i64, number: i32) -> None:
        values = held_values()
        for turn in range(turns(row)):
            segment, mass = segment_in_turn(turn), f32(0)
            if class_peak(turn)[0] >= i32(cut >> FINE_BITS):
                for strip in strips_of(row, segment):
                    read_strip(row, strip, values)
                    for held in unroll(HELD):
                        if not _is_kept(values[held], lane_start(strip), held_offset(held), cut):
                            values[held] = f32(nothing)
                    mass += mass_of(values, peak, row.sharpness)
            mass = warp_sum(mass)
            if lane_number() < cluster_size():
                _send(number, lane_number(), segment, mass, peak)
        mine = _receive(number, row.segments) + 2 * thread_number()
        work[0] = mine[0] if thread_number() < row.segments else f32(0)

    @helper
    def quad_weights(row: Row, strip: i32, peak: f32, cut: i64) -> tuple[f32, f32, f32, f32]:
        """Thread t weighs quad t."""
        start = i32(strip * STRIP + thread_number() * QUAD)
        a, b, c, d = read_quad(row, start)
        a = a if _is_kept(a, start, 0, cut) else f32(nothing)
        b = b if _is_kept(b, start, 1, cut) else f32(nothing)
        c = c if _is_kept(c, start, 2, cut) else f32(nothing)
        d = d if _is_kept(d, start, 3, cut) else f32(nothing)
        a, b = weight(a, peak, row.sharpness), weight(b, peak, row.sharpness)
        return a, b, weight(c, peak, row.sharpness), weight(d, peak, row.sharpness)

    @helper
    def draw(row: Row, work: Pointer[f32], peak: f32, cut: i64, uniforms: tuple[f32, ...]) -> i32:
        strip = i32(_pick(work[0], uniforms[0], thread_number()) * row.strips)
        if row.strips > 1:
            mine = f32(0)
            for number in range(row.strips):
                a, b, c, d = quad_weights(row, i32(strip + number), peak, cut)
                mass = block_sum(a + b + c + d, WARPS)
                mine = mass if number == thread_number() else mine
                sync_block()
            strip = i32(strip + _pick(mine, uniforms[1], thread_number()))
        a, b, c, d = quad_weights(row, strip, peak, cut)
        in_strip = i32(thread_number() * QUAD + pick_in_quad(a, b, c, d, uniforms[3]))
        index = i32(strip * STRIP + _pick(a + b + c + d, uniforms[2], in_strip))
        return min(index, i32(row.length - 1))

    top_k_cut = top_k_cutter(weighting, tallies(weighting, dtype))
    return Passes(survey, weigh, _mass, draw, top_k_cut)


@variants(WEIGHTINGS, KERNEL_FLOATS)
def sampler(weighting: Weighting, dtype: np.dtype) -> CudaKernel:
    make_plan = planner(weighting, dtype)
    choose_token = token_chooser(weighting, dtype, _passes(weighting, dtype))

    @cuda_kernel(THREADS, _BLOCKS_PER_PROCESSOR)
    def sample(batch: Batch, filters: Filters, draws: Draws, tokens: Pointer[i32]) -> None:
        """tokens: [outputs]. A cluster owns one output, which its first thread writes."""
        _open_mailbox()
        if reads_arrays(filters, draws):
            wait_for_inputs()
        output = i64(cluster_number())
        plan = make_plan(batch, filters, draws, output)
        token = choose_token(plan, _segment_mass(), filters.joint, draws, output)
        wait_for_inputs()  # for a row that was never read
        if cluster_rank() == 0 and thread_number() == 0:
            tokens[output] = token

    return sample


def _cluster_for(outputs: int, segments: int, processors: int, largest: int) -> int:
    """Few rows are spread thin, to use every processor. With many, a warp takes four segments."""
    if outputs * 16 <= processors:
        wanted = -(-segments // WARPS)
    elif outputs * 2 <= processors:
        wanted = min(-(-segments // WARPS), 8)
    else:
        wanted = -(-segments // (4 * WARPS))
    return min(1 << (wanted - 1).bit_length(), largest)


def sample(
    place: Any, weighting: Weighting, batch: Any, filters: Filters, draws: Draws, tokens: Any
) -> None:
    kernel, outputs = sampler(weighting, batch.values.dtype), tokens.size
    largest = kernel.on(place).largest_cluster
    cluster = _cluster_for(outputs, batch.segments, place.gpu.multiprocessors, largest)
    kernel.launch(place, outputs * cluster, batch, filters, draws, tokens, cluster=cluster)
