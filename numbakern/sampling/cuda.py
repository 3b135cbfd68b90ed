"""The sampling kernels on the GPU, and their launches. A cluster of blocks owns a row."""

import functools
from typing import Any

import numpy as np

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import KERNEL_FLOATS
from numbakern.runtime.host.tracing import pure
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8, u32
from numbakern.sampling.cuda_passes import passes_for
from numbakern.sampling.cuda_strips import HELD_SEGMENTS, THREADS, WARPS, Work, leads
from numbakern.sampling.cuda_survey import clear_spare_segments
from numbakern.sampling.inversion import Given, inverter, search_sums
from numbakern.sampling.nan_scan import SCANNED, nan_scanner
from numbakern.sampling.penalizing import TILE, Penalties, penalizer
from numbakern.sampling.plan import Draws, Filters, Tokens, planner, reads_arrays, write_token
from numbakern.sampling.ranking import ranker
from numbakern.sampling.rewriting import Chosen, keeper, normalizer
from numbakern.sampling.rows import STRIP, Batch
from numbakern.sampling.rules import token_chooser
from numbakern.sampling.shortlist import LONGEST_SHORTLIST
from numbakern.sampling.speculation import Chains, Verdicts, verifier
from numbakern.sampling.weighting import LOGITS, PROBABILITIES, RESIDUALS, WEIGHTINGS, Weighting

#: A fourth block would leave too few registers.
_row_kernel = jit.cuda_kernel(THREADS, blocks=3)
_BLOCK = nl.thread_block(THREADS)
_new_work = nl.local_struct(Work, masses=HELD_SEGMENTS, group=2)
_penalize, _scan_for_nan = penalizer(_BLOCK), nan_scanner(_BLOCK)
#: What a warp reads of a row when rows are many. It was fastest on an H100 for either width.
_WARP_BYTES = 8192
_MOST_BLOCKS = 2**31 - 1


@nl.device_function
def _begin(work: Work, segments: i32) -> Work:
    clear_spare_segments(segments)
    nl.init_cluster_exchange()
    work.weighings[0] = 0
    return work


@nl.device_function
def _writes() -> bool:
    return leads() & (nl.thread_index() == 0)


@jit.variants(WEIGHTINGS, KERNEL_FLOATS)
def samplers(weighting: Weighting, dtype: np.dtype) -> jit.CudaKernel:
    make_plan = planner(weighting, dtype)
    choose_token = token_chooser(weighting, passes_for(weighting, dtype))

    @_row_kernel
    def sample(batch: Batch, filters: Filters, draws: Draws, tokens: Tokens) -> None:
        """A cluster owns one output."""
        work, output = _begin(_new_work(), batch.segments), i64(nl.cluster_index())
        if reads_arrays(filters, draws):
            nl.wait_for_inputs()
        token = choose_token(make_plan(batch, filters, draws, output), work, draws, output)
        nl.wait_for_inputs()  # for a row that was never read
        if _writes():
            write_token(tokens, output, token)

    return sample


@jit.variants(KERNEL_FLOATS)
def inverters(dtype: np.dtype) -> jit.CudaKernel:
    find_token = inverter(dtype, passes_for(PROBABILITIES, dtype))

    @_row_kernel
    def invert(batch: Batch, given: Given, eps: f32, tokens: Tokens) -> None:
        """A cluster owns one output."""
        work, output = _begin(_new_work(), batch.segments), i64(nl.cluster_index())
        nl.wait_for_inputs()
        token = find_token(batch, work, given, eps, output)
        if _writes():
            write_token(tokens, output, token)

    return invert


@jit.variants(KERNEL_FLOATS)
def verifiers(dtype: np.dtype) -> jit.CudaKernel:
    verify_chain = verifier(dtype, passes_for(RESIDUALS, dtype))

    @jit.cuda_kernel(THREADS, blocks=2)
    def verify(chains: Chains, draws: Draws, verdicts: Verdicts) -> None:
        """A cluster owns one chain."""
        work = _begin(_new_work(), chains.targets.segments)
        nl.wait_for_inputs()
        verify_chain(chains, i64(nl.cluster_index()), work, draws, verdicts, _writes())

    return verify


@jit.variants(KERNEL_FLOATS)
def normalizers(dtype: np.dtype) -> jit.CudaKernel:
    normalize_row = normalizer(dtype, passes_for(LOGITS, dtype), _BLOCK)

    @_row_kernel
    def normalize(
        batch: Batch, temperature: nl.Setting, form: i32, chosen: Chosen, target: nl.Floats
    ) -> None:
        """target: the shape of the batch, or of the chosen ids. A cluster owns one row."""
        work = _begin(_new_work(), batch.segments)
        nl.wait_for_inputs()
        normalize_row(batch, i64(nl.cluster_index()), work, temperature, form, chosen, target)

    return normalize


@jit.variants(WEIGHTINGS, KERNEL_FLOATS)
def keepers(weighting: Weighting, dtype: np.dtype) -> jit.CudaKernel:
    keep_row = keeper(weighting, dtype, passes_for(weighting, dtype))

    @_row_kernel
    def keep(batch: Batch, filters: Filters, target: nl.Floats) -> None:
        """target: the shape of the batch. A cluster owns one row."""
        work = _begin(_new_work(), batch.segments)
        nl.wait_for_inputs()
        keep_row(batch, i64(nl.cluster_index()), work, filters, target)

    return keep


@jit.variants(KERNEL_FLOATS)
def rankers(dtype: np.dtype) -> jit.CudaKernel:
    rank_row = ranker(dtype, passes_for(LOGITS, dtype), _BLOCK)

    @_row_kernel
    def rank(batch: Batch, k: i32, values: Pointer[u8], indices: Pointer[i64]) -> None:
        """values, indices: [rows, k]. A cluster owns one row."""
        work = _begin(_new_work(), batch.segments)
        nl.wait_for_inputs()
        rank_row(batch, i64(nl.cluster_index()), work, k, values, indices)

    return rank


@jit.cuda_kernel(threads=32)
def searcher(
    sums: nl.Floats, rows: i64, length: i32, given: Given, count: i64, tokens: Tokens
) -> None:
    """sums: [rows, length]. A thread owns one of `count` outputs."""
    nl.wait_for_inputs()
    output = nl.grid_thread()
    if output < count:
        write_token(tokens, output, search_sums(sums, rows, length, given, output))


@jit.cuda_kernel(THREADS)
def tile_penalizer(logits: nl.Floats, vocabulary: i32, penalties: Penalties) -> None:
    """logits: [rows, vocabulary], changed in place. A block owns one tile of a row."""
    nl.wait_for_inputs()
    _penalize(logits, vocabulary, penalties, i64(nl.block_index()))


@jit.cuda_kernel(THREADS)
def nan_finder(values: nl.Floats, count: i64, found: Pointer[u32]) -> None:
    """values: [count]. A block reads `SCANNED` of them."""
    nl.wait_for_inputs()
    _scan_for_nan(values, count, found, i64(nl.block_index()))


@pure
@functools.lru_cache(maxsize=1024)
def _cluster_for(largest: int, multiprocessors: int, rows: int, segments: int, turns: int) -> int:
    """Warps take `turns` segments each, or fewer while an SM gets at most two blocks."""
    while turns > 1 and rows * nl.ceil_div(segments, turns // 2 * WARPS) <= 2 * multiprocessors:
        turns //= 2
    return min(nl.ceil_div(segments, turns * WARPS), largest, _MOST_BLOCKS // rows)


def _launch_rows(
    context: Any, kernel: jit.CudaKernel, rows: int, batch: Any, *arguments: Any, turns: int = 0
) -> None:
    """A cluster for each row. For the default `turns`, see `_WARP_BYTES`."""
    turns = turns or _WARP_BYTES // STRIP // batch.values.itemsize
    limits = context.largest_cluster(kernel), context.gpu.multiprocessors
    cluster = _cluster_for(*limits, rows, batch.segments, turns)
    context.launch(kernel, rows * cluster, *arguments, cluster=cluster)


def sample(context: Any, weighting: Weighting, outputs: int, batch: Any, *others: Any) -> None:
    _launch_rows(context, samplers(weighting, batch.values.dtype), outputs, batch, batch, *others)


def invert(context: Any, outputs: int, batch: Any, *others: Any) -> None:
    _launch_rows(context, inverters(batch.values.dtype), outputs, batch, batch, *others)


def verify(context: Any, count: int, chains: Any, *others: Any) -> None:
    kernel = verifiers(chains.targets.values.dtype)
    _launch_rows(context, kernel, count, chains.targets, chains, *others)


def normalize(context: Any, batch: Any, *others: Any) -> None:
    # The fewer rows are under way, the more are still in L2 for the second pass.
    kernel = normalizers(batch.values.dtype)
    _launch_rows(context, kernel, batch.rows, batch, batch, *others, turns=1)


def keep(context: Any, weighting: Weighting, batch: Any, *others: Any) -> None:
    _launch_rows(context, keepers(weighting, batch.values.dtype), batch.rows, batch, batch, *others)


def rank(context: Any, batch: Any, k: int, *others: Any) -> None:
    kernel = rankers(batch.values.dtype)
    if k <= LONGEST_SHORTLIST:
        _launch_rows(context, kernel, batch.rows, batch, batch, k, *others)
    else:
        context.launch(kernel, batch.rows, batch, k, *others)


def search(
    context: Any, count: int, sums: nl.Floats, rows: int, length: int, given: Given, tokens: Tokens
) -> None:
    context.launch(
        searcher, nl.ceil_div(count, searcher.threads), sums, rows, length, given, count, tokens
    )


def penalize(
    context: Any, rows: int, logits: nl.Floats, vocabulary: int, penalties: Penalties
) -> None:
    context.launch(
        tile_penalizer, rows * nl.ceil_div(vocabulary, TILE), logits, vocabulary, penalties
    )


def find_nan(context: Any, values: nl.Floats, count: int, found: Any) -> None:
    context.launch(nan_finder, nl.ceil_div(count, SCANNED), values, count, found)
