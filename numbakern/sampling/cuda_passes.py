"""The GPU's passes.

A cluster of blocks shares a row and exchanges what it finds through shared memory, so there is no
scratch memory to keep safe across streams and graph replays.
"""

import functools

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import f32, i64
from numbakern.sampling.cuda_draw import descender
from numbakern.sampling.cuda_listed import list_users
from numbakern.sampling.cuda_rejection import rejecter
from numbakern.sampling.cuda_shortlist import cuda_shortlister
from numbakern.sampling.cuda_strips import (
    HELD,
    Work,
    fill,
    held_values,
    keep_only,
    leads,
    my_share,
    strip_reader,
    write_strip,
)
from numbakern.sampling.cuda_survey import surveyor, whole_mass
from numbakern.sampling.cuda_tallies import exact_cutter
from numbakern.sampling.ordering import cut_above, lowest_kept
from numbakern.sampling.passes import Passes
from numbakern.sampling.philox import Uniforms
from numbakern.sampling.plan import first_in_row
from numbakern.sampling.rewriting import Rule, transformer
from numbakern.sampling.rows import STRIP, Row, strips_of
from numbakern.sampling.weighting import LOGITS, Weighting


@functools.cache
def passes_for(weighting: Weighting, dtype: np.dtype) -> Passes:
    read_strip, transform = strip_reader(weighting, dtype), transformer(weighting)
    descend_at_random = descender(weighting, dtype, is_random=True)
    descend_to_target = descender(weighting, dtype, is_random=False)
    nothing = weighting.nothing

    @nl.device_function
    def draw(row: Row, work: Work, peak: f32, cut: i64, uniforms: Uniforms) -> i64:
        return descend_at_random(row, work, peak, cut, uniforms, f32(0))

    @nl.device_function
    def seek(row: Row, work: Work, peak: f32, target: f32) -> i64:
        return descend_to_target(row, work, peak, cut_above(f32(nothing)), first_in_row(), target)

    @nl.device_function
    def rewrite(row: Row, work: Work, rule: Rule, target: nl.Floats, start: i64) -> None:
        values = held_values()
        for turn, segment in enumerate(my_share(row.segments)):
            segment_peak = nl.shuffle(work.turn_peak[0], turn)
            for strip in strips_of(row, segment):
                if segment_peak >= lowest_kept(rule.cut, strip * STRIP):
                    read_strip(row, strip, values)
                    keep_only(values, strip, rule.cut, f32(nothing))
                else:
                    fill(values, f32(nothing))
                for held in nl.unroll(HELD):
                    values[held] = transform(values[held], rule, row.sharpness)
                write_strip(row, strip, values, target, start)

    weigh, attempt = rejecter(weighting, dtype, draw)
    pick_listed, listed_cut = list_users(weighting)
    return Passes(
        survey=surveyor(weighting, dtype),
        weigh=weigh,
        mass=whole_mass,
        draw=draw,
        seek=seek,
        attempt=attempt,
        exact_cut=exact_cutter(weighting, dtype, weighs=weighting is not LOGITS),
        shortlist=cuda_shortlister(weighting, dtype),
        pick_listed=pick_listed,
        listed_cut=listed_cut,
        leads=leads,
        rewrite=rewrite,
    )
