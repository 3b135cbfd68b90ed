"""The sampling kernels on the CPU, and their launches. A task owns a row, or shares one."""

from typing import Any

import numpy as np

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import KERNEL_FLOATS
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8, u32
from numbakern.sampling.cpu_passes import passes_for
from numbakern.sampling.cpu_sharing import UNSHARED, Sharing, join, sharing_for
from numbakern.sampling.cpu_strips import new_work
from numbakern.sampling.inversion import Given, inverter, search_sums
from numbakern.sampling.nan_scan import SCANNED, nan_scanner
from numbakern.sampling.penalizing import TILE, Penalties, penalizer
from numbakern.sampling.plan import Draws, Filters, Tokens, planner, write_token
from numbakern.sampling.ranking import ranker
from numbakern.sampling.rewriting import Chosen, keeper, normalizer
from numbakern.sampling.rows import Batch
from numbakern.sampling.rules import token_chooser
from numbakern.sampling.shortlist import LONGEST_SHORTLIST
from numbakern.sampling.speculation import Chains, Verdicts, verifier
from numbakern.sampling.weighting import LOGITS, PROBABILITIES, RESIDUALS, WEIGHTINGS, Weighting

_TOKENS_PER_NANOSECOND, _NANOSECONDS_PER_ROW = 4, 500
_penalize, _scan_for_nan = penalizer(nl.SINGLE_THREAD), nan_scanner(nl.SINGLE_THREAD)


@jit.variants(WEIGHTINGS, KERNEL_FLOATS)
def samplers(weighting: Weighting, dtype: np.dtype) -> jit.CpuKernel:
    make_plan = planner(weighting, dtype)
    choose_token = token_chooser(weighting, passes_for(weighting, dtype))

    @jit.CpuKernel
    def sample(
        task: i64, sharing: Sharing, batch: Batch, filters: Filters, draws: Draws, tokens: Tokens
    ) -> None:
        """The first of an output's tasks writes it."""
        work = new_work()
        output = join(work, sharing, task, False)
        token = choose_token(make_plan(batch, filters, draws, output), work, draws, output)
        if work.goes_on[0]:
            write_token(tokens, output, token)

    return sample


@jit.variants(KERNEL_FLOATS)
def inverters(dtype: np.dtype) -> jit.CpuKernel:
    find_token = inverter(dtype, passes_for(PROBABILITIES, dtype))

    @jit.CpuKernel
    def invert(
        task: i64, sharing: Sharing, batch: Batch, given: Given, eps: f32, tokens: Tokens
    ) -> None:
        """The first of an output's tasks writes it."""
        work = new_work()
        output = join(work, sharing, task, False)
        token = find_token(batch, work, given, eps, output)
        if work.goes_on[0]:
            write_token(tokens, output, token)

    return invert


@jit.variants(KERNEL_FLOATS)
def verifiers(dtype: np.dtype) -> jit.CpuKernel:
    verify_chain = verifier(dtype, passes_for(RESIDUALS, dtype))

    @jit.CpuKernel
    def verify(
        task: i64, sharing: Sharing, chains: Chains, draws: Draws, verdicts: Verdicts
    ) -> None:
        """A task owns one chain, unshared, since it may survey twice."""
        work = new_work()
        verify_chain(chains, join(work, sharing, task, True), work, draws, verdicts, True)

    return verify


@jit.variants(KERNEL_FLOATS)
def normalizers(dtype: np.dtype) -> jit.CpuKernel:
    normalize_row = normalizer(dtype, passes_for(LOGITS, dtype), nl.SINGLE_THREAD)

    @jit.CpuKernel
    def normalize(
        task: i64,
        sharing: Sharing,
        batch: Batch,
        temperature: nl.Setting,
        form: i32,
        chosen: Chosen,
        target: nl.Floats,
    ) -> None:
        """target: the shape of the batch, or of the chosen ids, whose rows are unshared."""
        work = new_work()
        number = join(work, sharing, task, True)
        normalize_row(batch, number, work, temperature, form, chosen, target)

    return normalize


@jit.variants(WEIGHTINGS, KERNEL_FLOATS)
def keepers(weighting: Weighting, dtype: np.dtype) -> jit.CpuKernel:
    keep_row = keeper(weighting, dtype, passes_for(weighting, dtype))

    @jit.CpuKernel
    def keep(
        task: i64, sharing: Sharing, batch: Batch, filters: Filters, target: nl.Floats
    ) -> None:
        """target: the shape of the batch. Each of a row's tasks finds the cut for itself."""
        work = new_work()
        keep_row(batch, join(work, sharing, task, True), work, filters, target)

    return keep


@jit.variants(KERNEL_FLOATS)
def rankers(dtype: np.dtype) -> jit.CpuKernel:
    rank_row = ranker(dtype, passes_for(LOGITS, dtype), nl.SINGLE_THREAD)

    @jit.CpuKernel
    def rank(
        task: i64,
        sharing: Sharing,
        batch: Batch,
        k: i32,
        values: Pointer[u8],
        indices: Pointer[i64],
    ) -> None:
        """values, indices: [rows, k]. A task owns one row, unshared."""
        work = new_work()
        rank_row(batch, join(work, sharing, task, True), work, k, values, indices)

    return rank


@jit.CpuKernel
def searcher(
    output: i64, sums: nl.Floats, rows: i64, length: i32, given: Given, tokens: Tokens
) -> None:
    """sums: [rows, length]. A task owns one output."""
    write_token(tokens, output, search_sums(sums, rows, length, given, output))


@jit.CpuKernel
def tile_penalizer(task: i64, logits: nl.Floats, vocabulary: i32, penalties: Penalties) -> None:
    """logits: [rows, vocabulary], changed in place. A task owns one tile of a row."""
    _penalize(logits, vocabulary, penalties, task)


@jit.CpuKernel
def nan_finder(task: i64, values: nl.Floats, count: i64, found: Pointer[u32]) -> None:
    """values: [count]. A task reads `SCANNED` of them."""
    _scan_for_nan(values, count, found, task)


def _nanoseconds(tokens: int) -> int:
    """For a task that reads about that many."""
    return _NANOSECONDS_PER_ROW + tokens // _TOKENS_PER_NANOSECOND


def _launch(
    context: CpuContext, kernel: jit.CpuKernel, tasks: int, tokens: int, *arguments: Any
) -> None:
    context.launch(kernel, tasks, tasks * _nanoseconds(tokens), *arguments)


def _launch_rows(
    context: CpuContext,
    kernel: jit.CpuKernel,
    rows: int,
    passes: int,
    may_share: bool,
    batch: Any,
    *others: Any,
) -> None:
    """A row takes about as long as reading it `passes` times."""
    each = _nanoseconds(passes * batch.length)
    sharing = sharing_for(context, rows, batch.segments, each) if may_share else UNSHARED
    context.launch(kernel, rows * sharing.parts, rows * each, sharing, batch, *others)


def sample(
    context: CpuContext, weighting: Weighting, outputs: int, batch: Any, *others: Any
) -> None:
    _launch_rows(context, samplers(weighting, batch.values.dtype), outputs, 1, True, batch, *others)


def invert(context: CpuContext, outputs: int, batch: Any, *others: Any) -> None:
    _launch_rows(context, inverters(batch.values.dtype), outputs, 1, True, batch, *others)


def verify(context: CpuContext, count: int, chains: Any, *others: Any) -> None:
    targets = chains.targets
    _launch(
        context, verifiers(targets.values.dtype), count, targets.length, UNSHARED, chains, *others
    )


def normalize(
    context: CpuContext,
    batch: Any,
    temperature: nl.Setting,
    form: int,
    chosen: Chosen,
    target: nl.Floats,
) -> None:
    kernel, may_share = normalizers(batch.values.dtype), chosen.width == 0
    _launch_rows(
        context, kernel, batch.rows, 3, may_share, batch, temperature, form, chosen, target
    )


def keep(
    context: CpuContext, weighting: Weighting, batch: Any, filters: Filters, target: nl.Floats
) -> None:
    may_share = 0 < filters.top_k.scalar <= LONGEST_SHORTLIST  # other cuts take too long to repeat
    kernel = keepers(weighting, batch.values.dtype)
    _launch_rows(context, kernel, batch.rows, 2, may_share, batch, filters, target)


def rank(context: CpuContext, batch: Any, *others: Any) -> None:
    _launch_rows(context, rankers(batch.values.dtype), batch.rows, 1, False, batch, *others)


def search(context: CpuContext, count: int, *arguments: Any) -> None:
    _launch(context, searcher, count, 0, *arguments)


def penalize(
    context: CpuContext, rows: int, logits: nl.Floats, vocabulary: int, penalties: Penalties
) -> None:
    tasks = rows * nl.ceil_div(vocabulary, TILE)
    _launch(
        context, tile_penalizer, tasks, 2 * min(vocabulary, TILE), logits, vocabulary, penalties
    )


def find_nan(context: CpuContext, values: nl.Floats, count: int, found: Any) -> None:
    _launch(context, nan_finder, nl.ceil_div(count, SCANNED), SCANNED, values, count, found)
