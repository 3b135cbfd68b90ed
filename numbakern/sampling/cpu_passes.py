"""The CPU's passes. A task keeps all that it needs on its stack."""

import functools

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import f32, i64
from numbakern.sampling.cpu_draw import descender, list_users, sum_of
from numbakern.sampling.cpu_rejection import rejecter
from numbakern.sampling.cpu_sharing import segments_in
from numbakern.sampling.cpu_shortlist import cpu_shortlister
from numbakern.sampling.cpu_strips import Values, Work, reaches, strip_reader, write_line
from numbakern.sampling.cpu_survey import surveyor
from numbakern.sampling.cpu_tallies import exact_cutter
from numbakern.sampling.ordering import cut_above
from numbakern.sampling.passes import Passes
from numbakern.sampling.philox import Uniforms
from numbakern.sampling.plan import first_in_row
from numbakern.sampling.rewriting import Rule, transformer
from numbakern.sampling.rows import LINE, STRIP, Row, strips_of
from numbakern.sampling.weighting import Weighting


@nl.device_function
def _mass(row: Row, work: Work) -> f32:
    return f32(sum_of(work.masses, row.segments))


@functools.cache
def passes_for(weighting: Weighting, dtype: np.dtype) -> Passes:
    read_kept, transform = strip_reader(weighting, dtype).kept, transformer(weighting)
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
        dropped = transform(nl.splat(Values, nothing), rule, row.sharpness)
        for segment in segments_in(row, work, work.part[0]):
            is_read = reaches(row, work, segment, rule.cut)
            for strip in strips_of(row, segment):
                first, source, lowest = strip * STRIP, work.strip, f32(nothing)
                if is_read:
                    source, _, lowest = read_kept(row, work, strip, rule.cut)
                for at in nl.span(0, min(row.length - first, STRIP), LINE):
                    values = dropped
                    if is_read:
                        values = nl.load(Values, source + at)
                        values = nl.select(values >= lowest, values, nothing)
                        values = transform(values, rule, row.sharpness)
                    write_line(work, values, target, start + first + at, row.length - first - at)

    weigh, attempt = rejecter(weighting, dtype, draw)
    pick_listed, listed_cut = list_users(weighting)
    return Passes(
        survey=surveyor(weighting, dtype),
        weigh=weigh,
        mass=_mass,
        draw=draw,
        seek=seek,
        attempt=attempt,
        exact_cut=exact_cutter(weighting, dtype),
        shortlist=cpu_shortlister(weighting, dtype),
        pick_listed=pick_listed,
        listed_cut=listed_cut,
        leads=nl.device_function(lambda: True),
        rewrite=rewrite,
    )
