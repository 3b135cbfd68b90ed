"""Attempts on the CPU. Proposals are judged in turn, each only until its fate is certain."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import f32, i32, i64
from numbakern.sampling.ordering import Budget, cut_at, index_of
from numbakern.sampling.rows import GROUP, Row, tiles_of
from numbakern.sampling.rows.cpu import Values, Work, make_tile_reader, reaches
from numbakern.sampling.settings import NO_TOKEN, Draws, uniforms_for
from numbakern.sampling.weighting import LOGITS, Weighting


def make_rejection(
    weighting: Weighting, dtype: np.dtype, draw: Callable[..., Any]
) -> tuple[Any, Any, Any]:
    """Make `sum_kept`, `fits` and `attempt`."""
    read_kept, weight = make_tile_reader(weighting, dtype).kept, weighting.weight
    weights_are_dear = weighting is LOGITS

    @nl.device_function
    def kept_in(row: Row, work: Work, split: i64, row_max: f32, cut: i64, counts: bool) -> f32:
        sums, kept = nl.splat(Values, 0), 0
        for tile in tiles_of(row, split):
            source, count, lowest = read_kept(row, work, tile, cut)
            for at in nl.span(0, count, GROUP):
                values = nl.load(Values, source + at)
                if counts:
                    kept += nl.popcount(nl.lanes_to_bits(values >= lowest))
                elif not weights_are_dear or nl.lanes_to_bits(values >= lowest):
                    sums += nl.select(values >= lowest, weight(values, row_max, row.scale), 0)
        return f32(kept) if counts else nl.reduce_add(sums)

    @nl.device_function
    def sum_kept(row: Row, work: Work, row_max: f32, cut: i64) -> None:
        for split in nl.span(0, row.splits, 1):
            work.split_sums[split] = f32(0)
            if reaches(row, work, split, cut):
                work.split_sums[split] = kept_in(row, work, split, row_max, cut, False)

    @nl.device_function
    def fits(row: Row, work: Work, row_max: f32, cut: i64, budget: Budget) -> bool:
        """A split adds no more than its sum."""
        if budget.wanted == 0:
            return True
        counts, ahead, unread = budget.multiplier == f32(0), 0, 0.0
        multiplier = 1.0 if counts else float(budget.multiplier)
        for split in nl.span(0, row.splits, 1):
            if reaches(row, work, split, cut):
                unread += row.length if counts else work.split_sums[split] * multiplier + 1
        for split in nl.span(0, row.splits, 1):
            if not ahead < budget.wanted <= ahead + unread:
                break
            if reaches(row, work, split, cut):
                unread -= row.length if counts else work.split_sums[split] * multiplier + 1
                ahead += i64(kept_in(row, work, split, row_max, cut, counts) * multiplier + 0.5)
        return ahead < budget.wanted

    @nl.device_function
    def attempt(
        row: Row,
        work: Work,
        row_max: f32,
        cut: i64,
        floor: f32,
        budget: Budget,
        draws: Draws,
        output: i64,
        numbers: tuple[i32, i32],
    ) -> tuple[i32, i64]:
        shorter = max(cut, cut_at(floor))
        for number in range(numbers[0], numbers[1]):
            key = draw(row, work, row_max, cut, uniforms_for(draws, output, number))
            if key >= shorter:
                shorter = key + 1
                if fits(row, work, row_max, shorter, budget):
                    return index_of(key), cut
        sum_kept(row, work, row_max, shorter)
        return i32(NO_TOKEN), shorter

    return sum_kept, fits, attempt
