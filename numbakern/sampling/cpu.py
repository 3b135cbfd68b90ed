"""The sampling kernels on the CPU, and their launches. A task owns a row, or shares one."""

import functools
from typing import Any

import numpy as np

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import KERNEL_FLOATS
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8, u32
from numbakern.sampling.adjustments import Adjustments
from numbakern.sampling.draw import make_draw_and_seek
from numbakern.sampling.draw.cpu import make_descend
from numbakern.sampling.epilogue import WHOLE_ROWS, ChosenIds, make_filter_row, make_softmax_row
from numbakern.sampling.epilogue.cpu import make_write_row
from numbakern.sampling.inverse_cdf import GivenUniforms, make_inverse_cdf, search_sums
from numbakern.sampling.nan_scan import SCAN_CHUNK, make_nan_scan
from numbakern.sampling.radix_select.cpu import make_exact_cut
from numbakern.sampling.reduce.cpu import make_reduce_row, total_weight
from numbakern.sampling.rejection.cpu import make_rejection
from numbakern.sampling.rows import Batch, Logits
from numbakern.sampling.rows.cpu import UNSHARED, Sharing, Work, join, new_work, sharing_for
from numbakern.sampling.runs import Runs, make_sample_run, make_sort_outputs, runs_of, single_runs
from numbakern.sampling.settings import Draws, Filters, Tokens, write_token
from numbakern.sampling.steps import MAX_CANDIDATES, Steps
from numbakern.sampling.topk.any_k import make_top_k_row
from numbakern.sampling.topk.cpu import make_candidate_steps, make_top_k
from numbakern.sampling.weighting import LOGITS, PROBABILITIES, WEIGHTINGS, Weighting

_TOKENS_PER_NANOSECOND, _NANOSECONDS_PER_ROW = 4, 500
#: Outputs that share rows are divided into this many runs for each thread at most.
_RUNS_PER_THREAD = 8
_scan_for_nan, _sort_outputs = make_nan_scan(nl.SINGLE_THREAD), make_sort_outputs(nl.SINGLE_THREAD)


@nl.device_function
def _go_on_alone(work: Work) -> None:
    """A pool serves one reduction."""
    work.parts[0] = 1


@functools.cache
def make_steps(weighting: Weighting, dtype: np.dtype) -> Steps:
    draw, seek = make_draw_and_seek(weighting, dtype, make_descend)
    sum_kept, fits, attempt = make_rejection(weighting, dtype, draw)
    draw_candidate, filter_candidates, candidates_cut = make_candidate_steps(weighting)
    exact_cut = make_exact_cut(weighting, dtype)
    return Steps(
        reduce_row=make_reduce_row(weighting, dtype),
        sum_kept=sum_kept,
        total_weight=total_weight,
        draw=draw,
        seek=seek,
        attempt=attempt,
        fits=fits,
        exact_cut=exact_cut,
        weighed_cut=exact_cut,
        find_candidates=make_top_k(weighting, dtype),
        draw_candidate=draw_candidate,
        filter_candidates=filter_candidates,
        candidates_cut=candidates_cut,
        leads=nl.device_function(lambda: True),
        goes_on=nl.device_function(lambda work: work.goes_on[0] != 0),
        end_pass=_go_on_alone,
        sync=nl.SINGLE_THREAD.sync,
        restart=nl.device_function(lambda work: None),
        write_row=make_write_row(weighting, dtype),
    )


@jit.variants(WEIGHTINGS, KERNEL_FLOATS)
def make_sample_kernel(weighting: Weighting, dtype: np.dtype) -> jit.CpuKernel:
    sample_run = make_sample_run(weighting, dtype, make_steps(weighting, dtype))

    @jit.CpuKernel
    def sample(
        task: i64,
        sharing: Sharing,
        batch: Batch,
        filters: Filters,
        draws: Draws,
        tokens: Tokens,
        adjustments: Adjustments,
        runs: Runs,
    ) -> None:
        """Sample: tokens[outputs] from batch[rows, V].

        A task owns a run of outputs. A run of one has `sharing.parts` tasks; the first writes it.
        """
        work = new_work()
        run = join(work, sharing, task, False)
        writes = work.goes_on[0] != 0
        sample_run(batch, filters, draws, adjustments, runs, run, work, tokens, writes)

    return sample


@jit.variants(KERNEL_FLOATS)
def make_inverse_cdf_kernel(dtype: np.dtype) -> jit.CpuKernel:
    find_token = make_inverse_cdf(dtype, make_steps(PROBABILITIES, dtype))

    @jit.CpuKernel
    def inverse_cdf(
        task: i64, sharing: Sharing, batch: Batch, given: GivenUniforms, eps: f32, tokens: Tokens
    ) -> None:
        """Inverse CDF: tokens[outputs] from probabilities[rows, V] and a uniform for each.

        An output has `sharing.parts` tasks, of which the first writes it.
        """
        work = new_work()
        output = join(work, sharing, task, False)
        token = find_token(batch, work, given, eps, output)
        if work.goes_on[0]:
            write_token(tokens, output, token)

    return inverse_cdf


@jit.variants(KERNEL_FLOATS)
def make_softmax_kernel(dtype: np.dtype) -> jit.CpuKernel:
    softmax_row = make_softmax_row(dtype, make_steps(LOGITS, dtype), nl.SINGLE_THREAD)

    @jit.CpuKernel
    def softmax(
        task: i64,
        sharing: Sharing,
        batch: Batch,
        temperature: nl.Setting,
        form: i32,
        chosen: ChosenIds,
        target: nl.Floats,
    ) -> None:
        """Softmax or its logarithm: target[rows, V], or target[rows, width] at chosen ids.

        A row has `sharing.parts` tasks, or with chosen ids just one.
        """
        work = new_work()
        number = join(work, sharing, task, True)
        softmax_row(batch, number, work, temperature, form, chosen, target)

    return softmax


@jit.variants(WEIGHTINGS, KERNEL_FLOATS)
def make_filter_kernel(weighting: Weighting, dtype: np.dtype) -> jit.CpuKernel:
    filter_row = make_filter_row(weighting, dtype, make_steps(weighting, dtype))

    @jit.CpuKernel
    def mask_or_renormalize(
        task: i64, sharing: Sharing, batch: Batch, filters: Filters, target: nl.Floats
    ) -> None:
        """Mask or renormalize: target[rows, V] is what the filters keep of batch[rows, V].

        A row has `sharing.parts` tasks, each of which finds the cut for itself.
        """
        work = new_work()
        filter_row(batch, join(work, sharing, task, True), work, filters, target)

    return mask_or_renormalize


@jit.variants(KERNEL_FLOATS)
def make_top_k_kernel(dtype: np.dtype) -> jit.CpuKernel:
    top_k_row = make_top_k_row(dtype, make_steps(LOGITS, dtype), nl.SINGLE_THREAD)

    @jit.CpuKernel
    def top_k(
        task: i64,
        sharing: Sharing,
        batch: Batch,
        k: i32,
        values: Pointer[u8],
        indices: Pointer[i64],
    ) -> None:
        """Top-k: values, indices[rows, k] of batch[rows, V]. A task owns one row, unshared."""
        work = new_work()
        top_k_row(batch, join(work, sharing, task, True), work, k, values, indices)

    return top_k


@jit.CpuKernel
def search_kernel(output: i64, sums: Logits, given: GivenUniforms, tokens: Tokens) -> None:
    """Search: tokens[outputs] where ascending sums[rows, V] pass a uniform.

    A task owns one output.
    """
    write_token(tokens, output, search_sums(sums, given, output))


@jit.CpuKernel
def sorting_kernel(task: i64, wanted: nl.Integers, rows: i64, runs: Runs) -> None:
    """Sort the outputs by their row, into `runs.order`. There is one task."""
    _sort_outputs(wanted, rows, runs)


@jit.CpuKernel
def nan_finder(task: i64, values: nl.Floats, count: i64, found: Pointer[u32]) -> None:
    """Set found[0] if values[count] holds a NaN. A task reads `SCAN_CHUNK` of them."""
    _scan_for_nan(values, count, found, task)


def nanoseconds_for(tokens: int) -> int:
    """For a task that reads about that many."""
    return _NANOSECONDS_PER_ROW + tokens // _TOKENS_PER_NANOSECOND


def _launch(
    context: CpuContext, kernel: jit.CpuKernel, tasks: int, tokens: int, *arguments: Any
) -> None:
    context.launch(kernel, tasks, tasks * nanoseconds_for(tokens), *arguments)


def launch_rows(
    context: CpuContext,
    kernel: jit.CpuKernel,
    rows: int,
    reads: int,
    may_share: bool,
    batch: Any,
    *others: Any,
) -> None:
    """A row takes about as long as reading it `reads` times."""
    each = nanoseconds_for(reads * batch.length)
    sharing = sharing_for(context, rows, batch.splits, each) if may_share else UNSHARED
    context.launch(kernel, rows * sharing.parts, rows * each, sharing, batch, *others)


def sample(
    context: CpuContext,
    weighting: Weighting,
    outputs: int,
    batch: Any,
    filters: Filters,
    draws: Draws,
    tokens: Tokens,
    adjustments: Adjustments,
) -> None:
    kernel = make_sample_kernel(weighting, batch.values.dtype)
    arguments, tasks = (batch, filters, draws, tokens, adjustments), outputs
    if draws.rows is not nl.IN_ORDER:
        tasks = max(context.threads, min(batch.rows, _RUNS_PER_THREAD * context.threads))
    if outputs <= tasks:
        launch_rows(context, kernel, outputs, 1, True, *arguments, single_runs(outputs))
        return
    runs = runs_of(context, outputs, tasks, batch.rows)
    if runs.order is not nl.ABSENT:
        context.launch(sorting_kernel, 1, 0, draws.rows, batch.rows, runs)
    nanoseconds = tasks * nanoseconds_for(batch.length) + outputs * _NANOSECONDS_PER_ROW
    context.launch(
        kernel, nl.ceil_div(outputs, runs.length), nanoseconds, UNSHARED, *arguments, runs
    )


def inverse_cdf(context: CpuContext, outputs: int, batch: Any, *others: Any) -> None:
    kernel = make_inverse_cdf_kernel(batch.values.dtype)
    launch_rows(context, kernel, outputs, 1, True, batch, *others)


def softmax(
    context: CpuContext,
    batch: Any,
    temperature: nl.Setting,
    form: int,
    chosen: ChosenIds,
    target: nl.Floats,
) -> None:
    kernel, may_share = make_softmax_kernel(batch.values.dtype), chosen.width == WHOLE_ROWS
    launch_rows(context, kernel, batch.rows, 3, may_share, batch, temperature, form, chosen, target)


def mask_or_renormalize(
    context: CpuContext, weighting: Weighting, batch: Any, filters: Filters, target: nl.Floats
) -> None:
    may_share = 0 < filters.top_k.scalar <= MAX_CANDIDATES  # other cuts take too long to repeat
    kernel = make_filter_kernel(weighting, batch.values.dtype)
    launch_rows(context, kernel, batch.rows, 2, may_share, batch, filters, target)


def top_k(context: CpuContext, batch: Any, *others: Any) -> None:
    kernel = make_top_k_kernel(batch.values.dtype)
    launch_rows(context, kernel, batch.rows, 1, False, batch, *others)


def search(context: CpuContext, count: int, *arguments: Any) -> None:
    _launch(context, search_kernel, count, 0, *arguments)


def find_nan(context: CpuContext, values: nl.Floats, count: int, found: Any) -> None:
    _launch(context, nan_finder, nl.ceil_div(count, SCAN_CHUNK), SCAN_CHUNK, values, count, found)
