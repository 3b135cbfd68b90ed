"""The scoring kernels on the GPU, and their launches."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import KERNEL_FLOATS
from numbakern.runtime.lang import Pointer, f32, i32, i64
from numbakern.sampling.adjustments import Adjustments
from numbakern.sampling.cuda import begin, launch_roomy_rows, make_steps, new_work, roomy_kernel
from numbakern.sampling.reduce.cuda import count_from
from numbakern.sampling.rows import Batch, Logits, Row, tiles_of
from numbakern.sampling.rows.cuda import (
    LARGEST_CLUSTER,
    THREADS,
    WARPS,
    Work,
    drop_late_ties,
    held_values,
    leader,
    make_tile_reader,
    my_share,
)
from numbakern.sampling.scores.entropy import Described, chance_and_surprise, describe
from numbakern.sampling.scores.scorer import Scores, ScoringSteps, make_score_row
from numbakern.sampling.scores.summary import read_summary
from numbakern.sampling.settings import Draws, Filters, Tokens, reads_arrays
from numbakern.sampling.softcap import softcap
from numbakern.sampling.weighting import LOGITS

#: The logits that a thread of `entropy_kernel` asks memory for before it waits for any.
_HELD = 8
_ENTROPY_THREADS, _held_logits = 1024, nl.local_array(f32, _HELD)


def _make_all_gather() -> Callable[..., Any]:
    """Make ``all_gather(value)``, for one call. It points to the value of each block, by rank."""
    inbox = nl.shared_array(i32, LARGEST_CLUSTER)

    @nl.device_function
    def all_gather(value: i32) -> Pointer[i32]:
        if nl.thread_index() < nl.cluster_size():
            nl.map_shared_rank(inbox(), nl.thread_index())[nl.cluster_rank()] = value
        nl.sync_cluster()
        return inbox()

    return all_gather


_gather_tokens, _gather_counts = _make_all_gather(), _make_all_gather()


@nl.device_function
def _from_leaders(value: i32) -> i32:
    return _gather_tokens(value)[leader()]


def _make_scoring_steps(dtype: np.dtype) -> ScoringSteps:
    read_tile, nothing = make_tile_reader(LOGITS, dtype, is_last=True), LOGITS.nothing

    @nl.device_function
    def count_kept(row: Row, work: Work, cut: i64) -> i32:
        values, mine, total = held_values(), f32(0), i32(0)
        for split in my_share(row.splits):
            for tile in tiles_of(row, split):
                read_tile(row, tile, values)
                mine += count_from(values, drop_late_ties(values, tile, cut, f32(nothing)))
        counts = _gather_counts(nl.block_integer_sum(i32(mine), WARPS))
        for block in nl.span(0, nl.cluster_size(), 1):
            total = i32(total + counts[block])
        return total

    return ScoringSteps(count_kept, _from_leaders)


@jit.variants(KERNEL_FLOATS)
def make_score_kernel(dtype: np.dtype) -> jit.CudaKernel:
    steps, block = make_steps(LOGITS, dtype), nl.thread_block(THREADS)
    score_row = make_score_row(dtype, steps, _make_scoring_steps(dtype), block)

    @roomy_kernel
    def score(
        batch: Batch,
        filters: Filters,
        draws: Draws,
        tokens: Tokens,
        adjustments: Adjustments,
        scores: Scores,
    ) -> None:
        """Sample and score: tokens[outputs] and `scores` from batch[rows, V].

        A cluster owns one output.
        """
        work, output = begin(new_work(), batch.splits), i64(nl.cluster_index())
        if reads_arrays(filters, draws):
            nl.wait_for_inputs()
        without_drafts = Adjustments(*adjustments[:-1], 0)  # which leaves out their code
        score_row(batch, filters, draws, tokens, without_drafts, scores, output, work)

    return score


@jit.cuda_kernel(_ENTROPY_THREADS)
def entropy_kernel(logits: Logits, summaries: Pointer[i64], target: Described) -> None:
    """Write the distributions of logits[rows, V], and their entropy. A block owns one row."""
    nl.wait_for_inputs()
    number, values, mine = i64(nl.block_index()), _held_logits(), f32(0)
    summary, last = read_summary(summaries, number), logits.vocabulary - 1
    for first in nl.span(nl.thread_index(), logits.vocabulary, _HELD * _ENTROPY_THREADS):
        for held in nl.unroll(_HELD):
            index = min(first + held * _ENTROPY_THREADS, last)
            values[held] = nl.read_float(logits.values, number * logits.stride + index)
        for held in nl.unroll(_HELD):
            index, value = first + held * _ENTROPY_THREADS, values[held]
            value = softcap(value, summary.softcap) if summary.softcap else value
            if summary.scale == f32(math.inf) and index != summary.token:
                value = f32(-math.inf)
            if index <= last:
                chance, surprise = chance_and_surprise(value, summary)
                mine = nl.fma(chance, surprise, mine)
                nl.write_float(target.probs, number * logits.vocabulary + index, chance)
    mean_surprise = nl.block_sum(mine, _ENTROPY_THREADS // nl.WARP)
    if nl.thread_index() == 0:
        describe(target, number, summary, mean_surprise)


def score(context: Any, outputs: int, batch: Any, *others: Any) -> None:
    kernel = make_score_kernel(batch.values.dtype)
    launch_roomy_rows(context, kernel, outputs, batch, batch, *others)


def find_entropy(context: Any, logits: Logits, *others: Any) -> None:
    context.launch(entropy_kernel, logits.rows, logits, *others)
