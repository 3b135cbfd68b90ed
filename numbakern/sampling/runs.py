"""Runs of outputs. Those of a run that draw from one row share its reduction and its candidates.

Outputs are first sorted by row. A token depends only on its row, seed and output, so neither the
order nor the runs change it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import INT32
from numbakern.runtime.host.context import Context
from numbakern.runtime.lang import Pointer, f32, i32, i64
from numbakern.sampling.adjustments import Adjustments, make_read_adjusted, place_of
from numbakern.sampling.rows import Batch
from numbakern.sampling.sampler import make_sampler
from numbakern.sampling.settings import Draws, Filters, Request, Tokens, uniforms_for, write_token
from numbakern.sampling.steps import Steps
from numbakern.sampling.weighting import Weighting

#: Sorting counts each row's outputs, which is not worth it with more rows than this for each.
_MOST_ROWS_PER_OUTPUT = 16


class Runs(NamedTuple):
    """Each has `length` outputs. order: [outputs], if not null, and then room for `rows + 2`."""

    order: Pointer[i32]
    outputs: i64
    length: i64


def single_runs(outputs: int) -> Runs:
    return Runs(nl.ABSENT, outputs, 1)


def runs_of(context: Context, outputs: int, most: int, rows: int) -> Runs:
    """If they have an order, the caller fills it in."""
    order = nl.ABSENT
    if 1 < rows <= _MOST_ROWS_PER_OUTPUT * outputs:
        order = context.temporary((outputs + rows + 2,), INT32)
    return Runs(order, outputs, nl.ceil_div(outputs, most))


def make_sort_outputs(threads: nl.ThreadGroup) -> Callable[..., Any]:
    """Make ``sort_outputs(wanted, rows, runs)``: a counting sort, with rows in any order."""
    thread_rank, thread_count, sync = threads.rank, threads.size, threads.sync

    @nl.device_function
    def counter_for(counters: Pointer[i32], rows: i64, row: i64) -> Pointer[i32]:
        return counters + (row if 0 <= row < rows else rows)

    @nl.device_function
    def sort_outputs(wanted: nl.Integers, rows: i64, runs: Runs) -> None:
        counters = runs.order + runs.outputs
        for row in range(thread_rank(), rows + 2, thread_count):
            counters[row] = 0
        sync()
        for output in range(thread_rank(), runs.outputs, thread_count):
            nl.atomic_add(counter_for(counters, rows, nl.read_integer(wanted, output)), 1)
        sync()
        for row in range(thread_rank(), rows + 1, thread_count):
            counters[row] = nl.atomic_add(counters + (rows + 1), counters[row])
        sync()
        for output in range(thread_rank(), runs.outputs, thread_count):
            at = nl.atomic_add(counter_for(counters, rows, nl.read_integer(wanted, output)), 1)
            if at < runs.outputs:  # unless the indices are being overwritten
                runs.order[at] = output

    return sort_outputs


@nl.device_function
def _output_at(runs: Runs, at: i64) -> i64:
    return max(min(i64(runs.order[at]), runs.outputs - 1), 0) if nl.address_of(runs.order) else at


def make_sample_run(weighting: Weighting, dtype: np.dtype, steps: Steps) -> Callable[..., Any]:
    """Make ``sample_run(batch, filters, draws, adjustments, runs, run, work, tokens, writes)``.

    Of the threads that share the run, one `writes`.
    """
    _, prepare, choose = make_sampler(weighting, steps)
    read_adjusted, sync, restart = make_read_adjusted(weighting, dtype), steps.sync, steps.restart

    @nl.device_function
    def sample_run(
        batch: Batch,
        filters: Filters,
        draws: Draws,
        adjustments: Adjustments,
        runs: Runs,
        run: i64,
        work: Any,
        tokens: Tokens,
        writes: bool,
    ) -> None:
        at, end = run * runs.length, min((run + 1) * runs.length, runs.outputs)
        output = _output_at(runs, at)
        place = place_of(batch, draws, adjustments, output)
        while True:
            request = read_adjusted(batch, filters, adjustments, place, output)
            reduced = prepare(request, work)
            while True:
                token, is_reusable = choose(request, work, reduced, place.draws, output)
                if writes:
                    write_token(tokens, output, token)
                at += 1
                if at == end:
                    return
                sync()
                output, last_row = _output_at(runs, at), place.row
                place = place_of(batch, draws, adjustments, output)
                if not is_reusable or place.row != last_row:
                    break
                if request.row.scale < f32(math.inf):  # a greedy row's uniforms are fixed
                    row, k, top_p, min_p, joint, _ = request
                    uniforms = uniforms_for(place.draws, output, 0)
                    request = Request(row, k, top_p, min_p, joint, uniforms)
            restart(work)

    return sample_run
