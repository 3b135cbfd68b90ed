"""Attempts on the CPU. Candidates are judged in turn, each only until its fate is certain."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import f32, i32, i64
from numbakern.sampling.cpu_strips import Values, Work, reaches, strip_reader
from numbakern.sampling.ordering import cut_at, index_of
from numbakern.sampling.passes import NO_TOKEN, Budget
from numbakern.sampling.plan import Draws, uniforms_for
from numbakern.sampling.rows import LINE, Row, strips_of
from numbakern.sampling.weighting import LOGITS, Weighting


def rejecter(weighting: Weighting, dtype: np.dtype, draw: Callable[..., Any]) -> tuple[Any, Any]:
    """Make `weigh` and `attempt`."""
    read_kept, weight = strip_reader(weighting, dtype).kept, weighting.weight
    weights_are_dear = weighting is LOGITS

    @nl.device_function
    def kept_in(row: Row, work: Work, segment: i64, peak: f32, cut: i64, counts: bool) -> f32:
        sums, kept = nl.splat(Values, 0), 0
        for strip in strips_of(row, segment):
            source, count, lowest = read_kept(row, work, strip, cut)
            for at in nl.span(0, count, LINE):
                values = nl.load(Values, source + at)
                if counts:
                    kept += nl.popcount(nl.lanes_to_bits(values >= lowest))
                elif not weights_are_dear or nl.lanes_to_bits(values >= lowest):
                    sums += nl.select(values >= lowest, weight(values, peak, row.sharpness), 0)
        return f32(kept) if counts else nl.reduce_add(sums)

    @nl.device_function
    def weigh(row: Row, work: Work, peak: f32, cut: i64) -> None:
        for segment in nl.span(0, row.segments, 1):
            work.masses[segment] = f32(0)
            if reaches(row, work, segment, cut):
                work.masses[segment] = kept_in(row, work, segment, peak, cut, False)

    @nl.device_function
    def fits(row: Row, work: Work, peak: f32, cut: i64, budget: Budget) -> bool:
        """Whether what `cut` keeps is under the budget. A segment adds no more than its mass."""
        counts, ahead, unread = budget.scale == f32(0), 0, 0.0
        scale = 1.0 if counts else float(budget.scale)
        for segment in nl.span(0, row.segments, 1):
            if reaches(row, work, segment, cut):
                unread += row.length if counts else work.masses[segment] * scale + 1
        for segment in nl.span(0, row.segments, 1):
            if not ahead < budget.wanted <= ahead + unread:
                break
            if reaches(row, work, segment, cut):
                unread -= row.length if counts else work.masses[segment] * scale + 1
                ahead += i64(kept_in(row, work, segment, peak, cut, counts) * scale + 0.5)
        return ahead < budget.wanted

    @nl.device_function
    def attempt(
        row: Row,
        work: Work,
        peak: f32,
        cut: i64,
        floor: f32,
        budget: Budget,
        draws: Draws,
        output: i64,
        numbers: tuple[i32, i32],
    ) -> tuple[i32, i64]:
        shorter = max(cut, cut_at(floor))
        for number in range(numbers[0], numbers[1]):
            key = draw(row, work, peak, cut, uniforms_for(draws, output, number))
            if key >= shorter:
                shorter = key + 1
                if budget.wanted == 0 or fits(row, work, peak, shorter, budget):
                    return index_of(key), cut
        weigh(row, work, peak, shorter)
        return i32(NO_TOKEN), shorter

    return weigh, attempt
