"""The scoring kernels on the CPU, and their launches."""

import math
from typing import Any

import numpy as np

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import KERNEL_FLOATS
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, f32, i32, i64
from numbakern.sampling.adjustments import Adjustments
from numbakern.sampling.cpu import launch_rows, make_steps
from numbakern.sampling.rows import GROUP, TILE, Batch, Logits, Row
from numbakern.sampling.rows.cpu import (
    Indices,
    Sharing,
    Values,
    Work,
    join,
    load_group,
    make_tile_reader,
    new_work,
    write_group,
)
from numbakern.sampling.scores.entropy import Described, chance_and_surprise, describe
from numbakern.sampling.scores.scorer import Scores, ScoringSteps, make_score_row
from numbakern.sampling.scores.summary import read_summary
from numbakern.sampling.settings import Draws, Filters, Tokens
from numbakern.sampling.softcap import softcap_lanes
from numbakern.sampling.weighting import LOGITS


def _make_scoring_steps(dtype: np.dtype) -> ScoringSteps:
    read_kept = make_tile_reader(LOGITS, dtype).kept

    @nl.device_function
    def count_kept(row: Row, work: Work, cut: i64) -> i32:
        counts = nl.splat(Indices, 0)
        for tile in nl.span(0, nl.ceil_div(row.length, TILE), 1):
            source, count, lowest = read_kept(row, work, tile, cut)
            for at in nl.span(0, count, GROUP):
                counts += nl.select(nl.load(Values, source + at) >= lowest, nl.splat(Indices, 1), 0)
        return nl.reduce_add(counts)

    return ScoringSteps(count_kept, nl.device_function(lambda value: value))


@jit.variants(KERNEL_FLOATS)
def make_score_kernel(dtype: np.dtype) -> jit.CpuKernel:
    steps = make_steps(LOGITS, dtype)
    score_row = make_score_row(dtype, steps, _make_scoring_steps(dtype), nl.SINGLE_THREAD)

    @jit.CpuKernel
    def score(
        task: i64,
        sharing: Sharing,
        batch: Batch,
        filters: Filters,
        draws: Draws,
        tokens: Tokens,
        adjustments: Adjustments,
        scores: Scores,
    ) -> None:
        """Sample and score: tokens[outputs] and `scores` from batch[rows, V].

        An output has `sharing.parts` tasks, of which the first writes it.
        """
        work = new_work()
        output = join(work, sharing, task, False)
        score_row(batch, filters, draws, tokens, adjustments, scores, output, work)

    return score


@jit.CpuKernel
def entropy_kernel(number: i64, logits: Logits, summaries: Pointer[i64], target: Described) -> None:
    """Write the distributions of logits[rows, V], and their entropy. A task owns one row."""
    work, summary, entropy = new_work(), read_summary(summaries, number), 0.0
    for tile in nl.span(0, logits.vocabulary, TILE):
        sums = nl.splat(Values, 0)
        for at in nl.span(tile, min(tile + TILE, logits.vocabulary), GROUP):
            left = logits.vocabulary - at
            values = load_group(logits.values, number * logits.stride + at, left, f32(-math.inf))
            if summary.softcap:
                values = softcap_lanes(values, summary.softcap)
            if summary.scale == f32(math.inf):
                is_first = nl.lane_indices(Indices) == summary.token - at
                values = nl.select(is_first, values, -math.inf)
            chances, surprises = chance_and_surprise(values, summary)
            sums = nl.fma(chances, surprises, sums)
            write_group(work, chances, target.probs, number * logits.vocabulary + at, left)
        entropy += nl.reduce_add(sums)
    describe(target, number, summary, f32(entropy))


def score(context: CpuContext, outputs: int, batch: Any, *others: Any) -> None:
    launch_rows(context, make_score_kernel(batch.values.dtype), outputs, 1, True, batch, *others)


def find_entropy(context: CpuContext, logits: Logits, *others: Any) -> None:
    context.launch(entropy_kernel, logits.rows, logits.rows * logits.vocabulary, logits, *others)
