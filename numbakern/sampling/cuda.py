"""The sampling kernels on the GPU, and their launches. A cluster of blocks owns a row."""

import functools
from typing import Any

import numpy as np

from numbakern.runtime.cuda.collectives import block_team, cluster_number
from numbakern.runtime.cuda.kernel import CudaKernel, cuda_kernel
from numbakern.runtime.cuda.mailbox import open_mailbox
from numbakern.runtime.cuda.ptx import block_number, grid_thread, thread_number, wait_for_inputs
from numbakern.runtime.dtypes import KERNEL_FLOATS
from numbakern.runtime.kernel import variants
from numbakern.runtime.language import Pointer, f32, helper, i32, i64, local_record, u8, u32
from numbakern.runtime.operands import Floats, Setting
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
_row_kernel = cuda_kernel(THREADS, blocks=3)
_BLOCK = block_team(THREADS)
_new_work = local_record(Work, masses=HELD_SEGMENTS, group=2)
_penalize, _scan_for_nan = penalizer(_BLOCK), nan_scanner(_BLOCK)
#: What a warp reads of a row when rows are many. It was fastest on an H100 for either width.
_WARP_BYTES = 8192


@helper
def _begin(work: Work, segments: i32) -> Work:
    clear_spare_segments(segments)
    open_mailbox()
    work.weighings[0] = 0
    return work


@helper
def _writes() -> bool:
    return leads() & (thread_number() == 0)


@variants(WEIGHTINGS, KERNEL_FLOATS)
def samplers(weighting: Weighting, dtype: np.dtype) -> CudaKernel:
    make_plan = planner(weighting, dtype)
    choose_token = token_chooser(weighting, passes_for(weighting, dtype))

    @_row_kernel
    def sample(batch: Batch, filters: Filters, draws: Draws, tokens: Tokens) -> None:
        """A cluster owns one output."""
        work, output = _begin(_new_work(), batch.segments), i64(cluster_number())
        if reads_arrays(filters, draws):
            wait_for_inputs()
        token = choose_token(make_plan(batch, filters, draws, output), work, draws, output)
        wait_for_inputs()  # for a row that was never read
        if _writes():
            write_token(tokens, output, token)

    return sample


@variants(KERNEL_FLOATS)
def inverters(dtype: np.dtype) -> CudaKernel:
    find_token = inverter(dtype, passes_for(PROBABILITIES, dtype))

    @_row_kernel
    def invert(batch: Batch, given: Given, eps: f32, tokens: Tokens) -> None:
        """A cluster owns one output."""
        work, output = _begin(_new_work(), batch.segments), i64(cluster_number())
        wait_for_inputs()
        token = find_token(batch, work, given, eps, output)
        if _writes():
            write_token(tokens, output, token)

    return invert


@variants(KERNEL_FLOATS)
def verifiers(dtype: np.dtype) -> CudaKernel:
    verify_chain = verifier(dtype, passes_for(RESIDUALS, dtype))

    @cuda_kernel(THREADS, blocks=2)
    def verify(chains: Chains, draws: Draws, verdicts: Verdicts) -> None:
        """A cluster owns one chain."""
        work = _begin(_new_work(), chains.targets.segments)
        wait_for_inputs()
        verify_chain(chains, i64(cluster_number()), work, draws, verdicts, _writes())

    return verify


@variants(KERNEL_FLOATS)
def normalizers(dtype: np.dtype) -> CudaKernel:
    normalize_row = normalizer(dtype, passes_for(LOGITS, dtype), _BLOCK)

    @_row_kernel
    def normalize(
        batch: Batch, temperature: Setting, form: i32, chosen: Chosen, target: Floats
    ) -> None:
        """target: the shape of the batch, or of the chosen ids. A cluster owns one row."""
        work = _begin(_new_work(), batch.segments)
        wait_for_inputs()
        normalize_row(batch, i64(cluster_number()), work, temperature, form, chosen, target)

    return normalize


@variants(WEIGHTINGS, KERNEL_FLOATS)
def keepers(weighting: Weighting, dtype: np.dtype) -> CudaKernel:
    keep_row = keeper(weighting, dtype, passes_for(weighting, dtype))

    @_row_kernel
    def keep(batch: Batch, filters: Filters, target: Floats) -> None:
        """target: the shape of the batch. A cluster owns one row."""
        work = _begin(_new_work(), batch.segments)
        wait_for_inputs()
        keep_row(batch, i64(cluster_number()), work, filters, target)

    return keep


@variants(KERNEL_FLOATS)
def rankers(dtype: np.dtype) -> CudaKernel:
    rank_row = ranker(dtype, passes_for(LOGITS, dtype), _BLOCK)

    @_row_kernel
    def rank(batch: Batch, k: i32, values: Pointer[u8], indices: Pointer[i64]) -> None:
        """values, indices: [rows, k]. A cluster owns one row."""
        work = _begin(_new_work(), batch.segments)
        wait_for_inputs()
        rank_row(batch, i64(cluster_number()), work, k, values, indices)

    return rank


@cuda_kernel(threads=32)
def searcher(
    sums: Floats, rows: i64, length: i32, given: Given, count: i64, tokens: Tokens
) -> None:
    """sums: [rows, length]. A thread owns one of `count` outputs."""
    wait_for_inputs()
    output = grid_thread()
    if output < count:
        write_token(tokens, output, search_sums(sums, rows, length, given, output))


@cuda_kernel(THREADS)
def tile_penalizer(logits: Floats, vocabulary: i32, penalties: Penalties) -> None:
    """logits: [rows, vocabulary], changed in place. A block owns one tile of a row."""
    wait_for_inputs()
    _penalize(logits, vocabulary, penalties, i64(block_number()))


@cuda_kernel(THREADS)
def nan_finder(values: Floats, count: i64, found: Pointer[u32]) -> None:
    """values: [count]. A block reads `SCANNED` of them."""
    wait_for_inputs()
    _scan_for_nan(values, count, found, i64(block_number()))


@functools.lru_cache(maxsize=1024)
def _cluster_for(loaded: Any, processors: int, rows: int, segments: int, turns: int) -> int:
    """Warps take `turns` segments each, or fewer while a processor gets at most two blocks."""
    while turns > 1 and rows * -(-segments // (turns // 2 * WARPS)) <= 2 * processors:
        turns //= 2
    return min(-(-segments // (turns * WARPS)), loaded.largest_cluster, (2**31 - 1) // rows)


def _shape(
    kernel: CudaKernel, place: Any, rows: int, batch: Any, turns: int = 0
) -> tuple[Any, ...]:
    """The loaded kernel with its blocks, threads and cluster. By default, see `_WARP_BYTES`."""
    loaded, turns = kernel.on(place), turns or _WARP_BYTES // STRIP // batch.values.itemsize
    cluster = _cluster_for(loaded, place.gpu.multiprocessors, rows, batch.segments, turns)
    return loaded, rows * cluster, THREADS, cluster


def _launch(place: Any, shape: tuple[Any, ...], *arguments: Any) -> None:
    loaded, blocks, threads, cluster = shape
    loaded.launch(place.stream, blocks, threads, cluster, arguments)


def sample(place: Any, weighting: Weighting, outputs: int, batch: Any, *others: Any) -> None:
    kernel = samplers(weighting, batch.values.dtype)
    _launch(place, _shape(kernel, place, outputs, batch), batch, *others)


def bind_sampler(place: Any, weighting: Weighting, batch: Any, arguments_for: Any) -> Any:
    """See `repeats`."""
    loaded, *sizes = _shape(samplers(weighting, batch.values.dtype), place, batch.rows, batch)
    return loaded.bind(*sizes, arguments_for)


def invert(place: Any, outputs: int, batch: Any, *others: Any) -> None:
    _launch(place, _shape(inverters(batch.values.dtype), place, outputs, batch), batch, *others)


def verify(place: Any, count: int, chains: Any, *others: Any) -> None:
    kernel = verifiers(chains.targets.values.dtype)
    _launch(place, _shape(kernel, place, count, chains.targets), chains, *others)


def normalize(place: Any, batch: Any, *others: Any) -> None:
    # The fewer rows are under way, the more are still in L2 for the second pass.
    shape = _shape(normalizers(batch.values.dtype), place, batch.rows, batch, turns=1)
    _launch(place, shape, batch, *others)


def keep(place: Any, weighting: Weighting, batch: Any, *others: Any) -> None:
    kernel = keepers(weighting, batch.values.dtype)
    _launch(place, _shape(kernel, place, batch.rows, batch), batch, *others)


def rank(place: Any, batch: Any, k: int, *others: Any) -> None:
    kernel = rankers(batch.values.dtype)
    if k <= LONGEST_SHORTLIST:
        _launch(place, _shape(kernel, place, batch.rows, batch), batch, k, *others)
    else:
        kernel.launch(place, batch.rows, batch, k, *others)


def search(
    place: Any, count: int, sums: Floats, rows: int, length: int, given: Given, tokens: Tokens
) -> None:
    searcher.launch(place, -(-count // searcher.threads), sums, rows, length, given, count, tokens)


def penalize(place: Any, rows: int, logits: Floats, vocabulary: int, penalties: Penalties) -> None:
    tile_penalizer.launch(place, rows * -(-vocabulary // TILE), logits, vocabulary, penalties)


def find_nan(place: Any, values: Floats, count: int, found: Any) -> None:
    nan_finder.launch(place, -(-count // SCANNED), values, count, found)
