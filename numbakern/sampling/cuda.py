"""The sampling kernels on the GPU, and their launches.

A cluster of blocks shares a row and exchanges what it finds through distributed shared memory, so
there is no scratch memory to keep safe across streams and graph replays.
"""

import functools
from typing import Any

import numpy as np

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOAT32, KERNEL_FLOATS
from numbakern.runtime.host.tracing import pure
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8, u32
from numbakern.sampling.adjustments import (
    UNADJUSTED,
    Adjustments,
    drafts_only,
    make_read_adjusted,
    place_of,
)
from numbakern.sampling.draw import make_draw_and_seek
from numbakern.sampling.draw.cuda import make_descend
from numbakern.sampling.epilogue import ChosenIds, make_filter_row, make_softmax_row
from numbakern.sampling.epilogue.cuda import make_write_row
from numbakern.sampling.inverse_cdf import GivenUniforms, make_inverse_cdf, search_sums
from numbakern.sampling.nan_scan import SCAN_CHUNK, make_nan_scan
from numbakern.sampling.radix_select.cuda import make_exact_cut
from numbakern.sampling.reduce.cuda import clear_spare_splits, make_reduce_row, make_split_sums
from numbakern.sampling.rejection.cuda import make_rejection
from numbakern.sampling.rows import TILE, Batch, Logits
from numbakern.sampling.rows.cuda import THREADS, WARPS, Work, leads
from numbakern.sampling.runs import Runs, make_sample_run, make_sort_outputs, runs_of
from numbakern.sampling.sampler import make_sampler
from numbakern.sampling.settings import (
    Draws,
    Filters,
    Tokens,
    make_read_request,
    reads_arrays,
    write_token,
)
from numbakern.sampling.steps import MAX_CANDIDATES, Steps
from numbakern.sampling.topk.any_k import make_top_k_row
from numbakern.sampling.topk.cuda import make_candidate_steps, make_top_k
from numbakern.sampling.weighting import LOGITS, PROBABILITIES, WEIGHTINGS, Weighting

#: Compiled any other way, or for a fourth block, these spill registers. Rows that stream through
#: the L1 cache push the spills out of it, which costs up to half as much time again.
_row_kernel = jit.cuda_kernel(THREADS, blocks=3, is_whole_program=True)
#: For the kernels that need more registers.
_ROOMY_BLOCKS = 2
roomy_kernel = jit.cuda_kernel(THREADS, _ROOMY_BLOCKS, is_whole_program=True)
#: What such a block takes to begin and end, in turns of its warps.
_ROOMY_OVERHEAD = 4
_BLOCK = nl.thread_block(THREADS)
new_work = nl.local_struct(Work)
_scan_for_nan, _sort_outputs = make_nan_scan(_BLOCK), make_sort_outputs(_BLOCK)
#: What a warp reads of a row when rows are many. On an H100 it was fastest, except that twice as
#: much is better where a cluster stays for a second pass, or for several waves of 16-bit rows.
#: Prefetching to L2 only slowed them.
_WARP_BYTES = 8192
_MAX_BLOCKS = 2**31 - 1


@nl.device_function
def _restart(work: Work) -> None:
    work.reductions[0] = work.sums_copy[0] = 0


@functools.cache
def make_steps(weighting: Weighting, dtype: np.dtype) -> Steps:
    draw, seek = make_draw_and_seek(weighting, dtype, make_descend)
    sum_kept, fits, attempt = make_rejection(weighting, dtype, draw)
    draw_candidate, filter_candidates, candidates_cut = make_candidate_steps(weighting)
    return Steps(
        reduce_row=make_reduce_row(weighting, dtype),
        sum_kept=sum_kept,
        total_weight=make_split_sums(weighting)[1],
        draw=draw,
        seek=seek,
        attempt=attempt,
        fits=fits,
        exact_cut=make_exact_cut(weighting, dtype, weighs=weighting is not LOGITS),
        weighed_cut=make_exact_cut(weighting, dtype, weighs=True),
        find_candidates=make_top_k(weighting, dtype),
        draw_candidate=draw_candidate,
        filter_candidates=filter_candidates,
        candidates_cut=candidates_cut,
        leads=leads,
        goes_on=nl.device_function(lambda work: True),
        end_pass=nl.device_function(lambda work: nl.sync_cluster()),
        sync=nl.sync_cluster,
        restart=_restart,
        write_row=make_write_row(weighting, dtype),
    )


@nl.device_function
def begin(work: Work, splits: i32) -> Work:
    clear_spare_splits(splits)
    nl.init_cluster_exchange()
    work.reductions[0] = work.sums_copy[0] = 0
    return work


@nl.device_function
def writes() -> bool:
    return leads() & (nl.thread_index() == 0)


@jit.variants(WEIGHTINGS, KERNEL_FLOATS)
def make_sample_kernel(weighting: Weighting, dtype: np.dtype) -> jit.CudaKernel:
    read_request = make_read_request(weighting, dtype)
    _, prepare, choose = make_sampler(weighting, make_steps(weighting, dtype))

    @_row_kernel
    def sample(batch: Batch, filters: Filters, draws: Draws, tokens: Tokens) -> None:
        """Sample: tokens[outputs] from batch[rows, V]. A cluster owns one output."""
        work, output = begin(new_work(), batch.splits), i64(nl.cluster_index())
        if reads_arrays(filters, draws):
            nl.wait_for_inputs()
        request = read_request(batch, filters, draws, output)
        token = choose(request, work, prepare(request, work), draws, output)[0]
        nl.wait_for_inputs()  # for a row that was never read
        if writes():
            write_token(tokens, output, token)

    return sample


@jit.variants(KERNEL_FLOATS, (False, True))
def make_adjusted_kernel(dtype: np.dtype, changes_logits: bool) -> jit.CudaKernel:
    """A softcap and patches take more registers. The rows of a draft alone do not."""
    read_adjusted = make_read_adjusted(LOGITS, dtype)
    _, prepare, choose = make_sampler(LOGITS, make_steps(LOGITS, dtype))

    @(roomy_kernel if changes_logits else _row_kernel)
    def sample_adjusted(
        batch: Batch, filters: Filters, draws: Draws, tokens: Tokens, adjustments: Adjustments
    ) -> None:
        """`sample`, with the adjustments that would slow that kernel down."""
        work, output = begin(new_work(), batch.splits), i64(nl.cluster_index())
        if reads_arrays(filters, draws):
            nl.wait_for_inputs()
        adjustments = adjustments if changes_logits else drafts_only(adjustments)
        place = place_of(batch, draws, adjustments, output)
        request = read_adjusted(batch, filters, adjustments, place, output)
        token = choose(request, work, prepare(request, work), place.draws, output)[0]
        if writes():
            write_token(tokens, output, token)

    return sample_adjusted


@jit.variants_from([*((LOGITS, dtype) for dtype in KERNEL_FLOATS), (PROBABILITIES, FLOAT32)])
def make_runs_kernel(weighting: Weighting, dtype: np.dtype) -> jit.CudaKernel:
    sample_run = make_sample_run(weighting, dtype, make_steps(weighting, dtype))

    @roomy_kernel
    def sample_runs(
        batch: Batch,
        filters: Filters,
        draws: Draws,
        tokens: Tokens,
        adjustments: Adjustments,
        runs: Runs,
    ) -> None:
        """`sample` for many draws from each row. A block owns a run of outputs."""
        work, run = begin(new_work(), batch.splits), i64(nl.cluster_index())
        nl.wait_for_inputs()
        sample_run(batch, filters, draws, adjustments, runs, run, work, tokens, writes())

    return sample_runs


@jit.variants(KERNEL_FLOATS)
def make_inverse_cdf_kernel(dtype: np.dtype) -> jit.CudaKernel:
    find_token = make_inverse_cdf(dtype, make_steps(PROBABILITIES, dtype))

    @_row_kernel
    def inverse_cdf(batch: Batch, given: GivenUniforms, eps: f32, tokens: Tokens) -> None:
        """Inverse CDF: tokens[outputs] from probabilities[rows, V] and a uniform for each.

        A cluster owns one output.
        """
        work, output = begin(new_work(), batch.splits), i64(nl.cluster_index())
        nl.wait_for_inputs()
        token = find_token(batch, work, given, eps, output)
        if writes():
            write_token(tokens, output, token)

    return inverse_cdf


@jit.variants(KERNEL_FLOATS)
def make_softmax_kernel(dtype: np.dtype) -> jit.CudaKernel:
    softmax_row = make_softmax_row(dtype, make_steps(LOGITS, dtype), _BLOCK)

    @_row_kernel
    def softmax(
        batch: Batch, temperature: nl.Setting, form: i32, chosen: ChosenIds, target: nl.Floats
    ) -> None:
        """Softmax or its logarithm: target[rows, V], or target[rows, width] at chosen ids.

        A cluster owns one row.
        """
        work = begin(new_work(), batch.splits)
        nl.wait_for_inputs()
        softmax_row(batch, i64(nl.cluster_index()), work, temperature, form, chosen, target)

    return softmax


@jit.variants(WEIGHTINGS, KERNEL_FLOATS)
def make_filter_kernel(weighting: Weighting, dtype: np.dtype) -> jit.CudaKernel:
    filter_row = make_filter_row(weighting, dtype, make_steps(weighting, dtype))

    @_row_kernel
    def mask_or_renormalize(batch: Batch, filters: Filters, target: nl.Floats) -> None:
        """Mask or renormalize: target[rows, V] is what the filters keep of batch[rows, V].

        A cluster owns one row.
        """
        work = begin(new_work(), batch.splits)
        nl.wait_for_inputs()
        filter_row(batch, i64(nl.cluster_index()), work, filters, target)

    return mask_or_renormalize


@jit.variants(KERNEL_FLOATS)
def make_top_k_kernel(dtype: np.dtype) -> jit.CudaKernel:
    top_k_row = make_top_k_row(dtype, make_steps(LOGITS, dtype), _BLOCK)

    @_row_kernel
    def top_k(batch: Batch, k: i32, values: Pointer[u8], indices: Pointer[i64]) -> None:
        """Top-k: values[rows, k] and indices[rows, k] of batch[rows, V].

        A cluster owns one row, and is one block if k is above `MAX_CANDIDATES`.
        """
        work = begin(new_work(), batch.splits)
        nl.wait_for_inputs()
        top_k_row(batch, i64(nl.cluster_index()), work, k, values, indices)

    return top_k


@jit.cuda_kernel(threads=nl.WARP)
def search_kernel(sums: Logits, given: GivenUniforms, count: i64, tokens: Tokens) -> None:
    """Search: tokens[outputs] where ascending sums[rows, V] pass a uniform.

    A thread owns one of `count` outputs.
    """
    nl.wait_for_inputs()
    output = nl.grid_thread()
    if output < count:
        write_token(tokens, output, search_sums(sums, given, output))


@jit.cuda_kernel(THREADS)
def sorting_kernel(wanted: nl.Integers, rows: i64, runs: Runs) -> None:
    """Sort the outputs by their row, into `runs.order`. There is one block."""
    nl.wait_for_inputs()
    _sort_outputs(wanted, rows, runs)


@jit.cuda_kernel(THREADS)
def nan_finder(values: nl.Floats, count: i64, found: Pointer[u32]) -> None:
    """Set found[0] if values[count] holds a NaN. A block reads `SCAN_CHUNK` of them."""
    nl.wait_for_inputs()
    _scan_for_nan(values, count, found, i64(nl.block_index()))


@pure
@functools.lru_cache(maxsize=1024)
def _cluster_for(largest: int, multiprocessors: int, rows: int, splits: int, turns: int) -> int:
    """Warps take `turns` splits each, or fewer while an SM gets at most two blocks."""
    while turns > 1 and rows * nl.ceil_div(splits, turns // 2 * WARPS) <= 2 * multiprocessors:
        turns //= 2
    return min(nl.ceil_div(splits, turns * WARPS), largest, _MAX_BLOCKS // rows)


def launch_rows(
    context: Any, kernel: jit.CudaKernel, rows: int, batch: Any, *arguments: Any, turns: int = 0
) -> None:
    """A cluster for each row. For the default `turns`, see `_WARP_BYTES`."""
    multiprocessors, width = context.gpu.multiprocessors, batch.values.itemsize
    if not turns:
        turns = _WARP_BYTES // TILE // width
        if width == 2 and rows > 2 * multiprocessors:
            turns *= 2
    largest = context.largest_cluster(kernel)
    cluster = _cluster_for(largest, multiprocessors, rows, batch.splits, turns)
    context.launch(kernel, rows * cluster, *arguments, cluster=cluster)


@pure
@functools.lru_cache(maxsize=1024)
def _roomy_cluster_for(
    largest: int, multiprocessors: int, rows: int, splits: int, spread: int
) -> int:
    def turns_in_all(cluster: int) -> int:
        # A cluster lies within one group of SMs, so those of three or more leave slots unused.
        slots = _ROOMY_BLOCKS * multiprocessors if cluster <= 2 else 3 * multiprocessors // 2
        waves = nl.ceil_div(rows * cluster, slots)
        return waves * (nl.ceil_div(splits, cluster * WARPS) + _ROOMY_OVERHEAD)

    most = min(largest, _MAX_BLOCKS // rows, nl.ceil_div(splits, WARPS))
    return min(spread * min(range(1, most + 1), key=turns_in_all), most)


def launch_roomy_rows(
    context: Any, kernel: jit.CudaKernel, rows: int, batch: Any, *arguments: Any, spread: int = 1
) -> None:
    """`launch_rows`, for a `roomy_kernel`, which does best with few blocks in few waves.

    A cluster is `spread` times that size, where it can be.
    """
    limits = context.largest_cluster(kernel), context.gpu.multiprocessors
    cluster = _roomy_cluster_for(*limits, rows, batch.splits, spread)
    context.launch(kernel, rows * cluster, *arguments, cluster=cluster)


def surely_rejects(filters: Filters) -> bool:
    """Whether the rows go to rejection sampling, as far as the host can tell."""
    _, top_k, top_p, min_p, _ = filters
    if top_k.data is not nl.ABSENT or 0 < top_k.scalar <= MAX_CANDIDATES:
        return False
    return bool(top_k.scalar > 0 or top_p.scalar < 1 or min_p.scalar > 0)


def sample(
    context: Any,
    weighting: Weighting,
    outputs: int,
    batch: Any,
    filters: Filters,
    draws: Draws,
    tokens: Tokens,
    adjustments: Adjustments,
) -> None:
    dtype, arguments = batch.values.dtype, (batch, filters, draws, tokens)
    blocks = _ROOMY_BLOCKS * context.gpu.multiprocessors
    has_runs = draws.rows is not nl.IN_ORDER and (weighting is LOGITS or dtype == FLOAT32)
    # Until the outputs fill the GPU, a row's readers work side by side and find it in L2.
    if has_runs and outputs >= 2 * max(blocks, batch.rows):
        runs = runs_of(context, outputs, max(blocks, batch.rows), batch.rows)
        if runs.order is not nl.ABSENT:
            context.launch(sorting_kernel, 1, draws.rows, batch.rows, runs)
        kernel = make_runs_kernel(weighting, dtype)
        context.launch(kernel, nl.ceil_div(outputs, runs.length), *arguments, adjustments, runs)
    elif adjustments.patches is not nl.ABSENT or adjustments.softcap is not UNADJUSTED.softcap:
        kernel = make_adjusted_kernel(dtype, True)
        launch_roomy_rows(context, kernel, outputs, batch, *arguments, adjustments)
    else:
        is_long = dtype == FLOAT32 and outputs * WARPS > blocks and surely_rejects(filters)
        turns = 2 * _WARP_BYTES // TILE // FLOAT32.itemsize if is_long else 0
        if adjustments is UNADJUSTED:
            kernel = make_sample_kernel(weighting, dtype)
            launch_rows(context, kernel, outputs, batch, *arguments, turns=turns)
        else:
            kernel = make_adjusted_kernel(dtype, False)
            launch_rows(context, kernel, outputs, batch, *arguments, adjustments, turns=turns)


def inverse_cdf(context: Any, outputs: int, batch: Any, *others: Any) -> None:
    kernel = make_inverse_cdf_kernel(batch.values.dtype)
    launch_rows(context, kernel, outputs, batch, batch, *others)


def softmax(context: Any, batch: Any, *others: Any) -> None:
    # The fewer rows are under way, the more are still in L2 for the second pass.
    kernel = make_softmax_kernel(batch.values.dtype)
    launch_rows(context, kernel, batch.rows, batch, batch, *others, turns=1)


def mask_or_renormalize(context: Any, weighting: Weighting, batch: Any, *others: Any) -> None:
    kernel = make_filter_kernel(weighting, batch.values.dtype)
    launch_rows(context, kernel, batch.rows, batch, batch, *others)


def top_k(context: Any, batch: Any, k: int, *others: Any) -> None:
    kernel = make_top_k_kernel(batch.values.dtype)
    if k <= MAX_CANDIDATES:
        launch_rows(context, kernel, batch.rows, batch, batch, k, *others)
    else:
        context.launch(kernel, batch.rows, batch, k, *others)


def search(context: Any, count: int, sums: Logits, given: GivenUniforms, tokens: Tokens) -> None:
    blocks = nl.ceil_div(count, search_kernel.threads)
    context.launch(search_kernel, blocks, sums, given, count, tokens)


def find_nan(context: Any, values: nl.Floats, count: int, found: Any) -> None:
    context.launch(nan_finder, nl.ceil_div(count, SCAN_CHUNK), values, count, found)
