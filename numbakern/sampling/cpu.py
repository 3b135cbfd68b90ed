"""The sampling kernels on the CPU, and their launches. A task owns a row, or shares one."""

from typing import Any

import numpy as np

from numbakern.runtime.cpu.kernel import CpuKernel
from numbakern.runtime.dtypes import KERNEL_FLOATS
from numbakern.runtime.kernel import variants
from numbakern.runtime.language import Pointer, f32, i32, i64, u8, u32
from numbakern.runtime.operands import Floats, Setting
from numbakern.runtime.place import Place
from numbakern.runtime.team import ALONE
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

_NANOSECONDS_PER_TOKEN, _NANOSECONDS_PER_ROW = 0.25, 500
_penalize, _scan_for_nan = penalizer(ALONE), nan_scanner(ALONE)


@variants(WEIGHTINGS, KERNEL_FLOATS)
def samplers(weighting: Weighting, dtype: np.dtype) -> CpuKernel:
    make_plan = planner(weighting, dtype)
    choose_token = token_chooser(weighting, passes_for(weighting, dtype))

    @CpuKernel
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


@variants(KERNEL_FLOATS)
def inverters(dtype: np.dtype) -> CpuKernel:
    find_token = inverter(dtype, passes_for(PROBABILITIES, dtype))

    @CpuKernel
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


@variants(KERNEL_FLOATS)
def verifiers(dtype: np.dtype) -> CpuKernel:
    verify_chain = verifier(dtype, passes_for(RESIDUALS, dtype))

    @CpuKernel
    def verify(
        task: i64, sharing: Sharing, chains: Chains, draws: Draws, verdicts: Verdicts
    ) -> None:
        """A task owns one chain, unshared, since it may survey twice."""
        work = new_work()
        verify_chain(chains, join(work, sharing, task, True), work, draws, verdicts, True)

    return verify


@variants(KERNEL_FLOATS)
def normalizers(dtype: np.dtype) -> CpuKernel:
    normalize_row = normalizer(dtype, passes_for(LOGITS, dtype), ALONE)

    @CpuKernel
    def normalize(
        task: i64,
        sharing: Sharing,
        batch: Batch,
        temperature: Setting,
        form: i32,
        chosen: Chosen,
        target: Floats,
    ) -> None:
        """target: the shape of the batch, or of the chosen ids, whose rows are unshared."""
        work = new_work()
        number = join(work, sharing, task, True)
        normalize_row(batch, number, work, temperature, form, chosen, target)

    return normalize


@variants(WEIGHTINGS, KERNEL_FLOATS)
def keepers(weighting: Weighting, dtype: np.dtype) -> CpuKernel:
    keep_row = keeper(weighting, dtype, passes_for(weighting, dtype))

    @CpuKernel
    def keep(task: i64, sharing: Sharing, batch: Batch, filters: Filters, target: Floats) -> None:
        """target: the shape of the batch. Each of a row's tasks finds the cut for itself."""
        work = new_work()
        keep_row(batch, join(work, sharing, task, True), work, filters, target)

    return keep


@variants(KERNEL_FLOATS)
def rankers(dtype: np.dtype) -> CpuKernel:
    rank_row = ranker(dtype, passes_for(LOGITS, dtype), ALONE)

    @CpuKernel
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


@CpuKernel
def searcher(
    output: i64, sums: Floats, rows: i64, length: i32, given: Given, tokens: Tokens
) -> None:
    """sums: [rows, length]. A task owns one output."""
    write_token(tokens, output, search_sums(sums, rows, length, given, output))


@CpuKernel
def tile_penalizer(task: i64, logits: Floats, vocabulary: i32, penalties: Penalties) -> None:
    """logits: [rows, vocabulary], changed in place. A task owns one tile of a row."""
    _penalize(logits, vocabulary, penalties, task)


@CpuKernel
def nan_finder(task: i64, values: Floats, count: i64, found: Pointer[u32]) -> None:
    """values: [count]. A task reads `SCANNED` of them."""
    _scan_for_nan(values, count, found, task)


def _launch(kernel: CpuKernel, tasks: int, tokens: int, *arguments: Any) -> None:
    """Each task reads about `tokens` tokens."""
    kernel.launch(
        tasks, tasks * (_NANOSECONDS_PER_ROW + tokens * _NANOSECONDS_PER_TOKEN), *arguments
    )


def _launch_rows(
    kernel: CpuKernel, rows: int, passes: int, may_share: bool, batch: Any, *others: Any
) -> None:
    """A row takes about as long as reading it `passes` times."""
    nanoseconds = rows * (_NANOSECONDS_PER_ROW + passes * batch.length * _NANOSECONDS_PER_TOKEN)
    sharing = sharing_for(rows, batch.segments, nanoseconds) if may_share else UNSHARED
    kernel.launch(rows * sharing.parts, nanoseconds, sharing, batch, *others)


def sample(place: Place, weighting: Weighting, outputs: int, batch: Any, *others: Any) -> None:
    _launch_rows(samplers(weighting, batch.values.dtype), outputs, 1, True, batch, *others)


def bind_sampler(place: Place, weighting: Weighting, batch: Any, arguments_for: Any) -> Any:
    """See `repeats`."""
    kernel, rows = samplers(weighting, batch.values.dtype), batch.rows
    return lambda place, *changing: _launch_rows(kernel, rows, 1, True, *arguments_for(*changing))


def invert(place: Place, outputs: int, batch: Any, *others: Any) -> None:
    _launch_rows(inverters(batch.values.dtype), outputs, 1, True, batch, *others)


def verify(place: Place, count: int, chains: Any, *others: Any) -> None:
    targets = chains.targets
    _launch(verifiers(targets.values.dtype), count, targets.length, UNSHARED, chains, *others)


def normalize(
    place: Place, batch: Any, temperature: Setting, form: int, chosen: Chosen, target: Floats
) -> None:
    kernel, may_share = normalizers(batch.values.dtype), chosen.width == 0
    _launch_rows(kernel, batch.rows, 3, may_share, batch, temperature, form, chosen, target)


def keep(place: Place, weighting: Weighting, batch: Any, filters: Filters, target: Floats) -> None:
    may_share = 0 < filters.top_k.scalar <= LONGEST_SHORTLIST  # other cuts take too long to repeat
    kernel = keepers(weighting, batch.values.dtype)
    _launch_rows(kernel, batch.rows, 2, may_share, batch, filters, target)


def rank(place: Place, batch: Any, *others: Any) -> None:
    _launch_rows(rankers(batch.values.dtype), batch.rows, 1, False, batch, *others)


def search(place: Place, count: int, *arguments: Any) -> None:
    _launch(searcher, count, 0, *arguments)


def penalize(
    place: Place, rows: int, logits: Floats, vocabulary: int, penalties: Penalties
) -> None:
    tasks = rows * -(-vocabulary // TILE)
    _launch(tile_penalizer, tasks, 2 * min(vocabulary, TILE), logits, vocabulary, penalties)


def find_nan(place: Place, values: Floats, count: int, found: Any) -> None:
    _launch(nan_finder, -(-count // SCANNED), SCANNED, values, count, found)
