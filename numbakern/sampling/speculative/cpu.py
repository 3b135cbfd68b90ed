"""The kernels that verify drafts on the CPU, and their launches."""

from typing import Any

import numpy as np

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import KERNEL_FLOATS
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, i64
from numbakern.sampling.adjustments import Adjustments
from numbakern.sampling.cpu import launch_rows, make_steps, nanoseconds_for
from numbakern.sampling.rows import Batch
from numbakern.sampling.rows.cpu import Sharing, join, new_work, sharing_for
from numbakern.sampling.scores.summary import REJECTED, REPLACED, read_summary
from numbakern.sampling.settings import Draws, Filters
from numbakern.sampling.speculative import Chains, DraftProbabilities, Verdicts, make_verify
from numbakern.sampling.speculative.judge import make_judge_row
from numbakern.sampling.weighting import LOGITS, RESIDUALS

#: How many earlier rows of its chain a task looks at, to see if its own can still matter.
_LOOKS_BACK = 16


@nl.device_function
def _follows_a_rejection(summaries: Pointer[i64], positions: i64, output: i64) -> bool:
    """Another task may be writing the summaries, which start as zeros. Either answer is safe."""
    first = output - output % positions
    for earlier in range(first, min(output, first + _LOOKS_BACK)):
        verdict = read_summary(summaries, earlier).verdict
        if (verdict == REJECTED) | (verdict == REPLACED):
            return True
    return False


@jit.variants(KERNEL_FLOATS)
def make_judge_kernel(dtype: np.dtype) -> jit.CpuKernel:
    judge_row = make_judge_row(dtype, make_steps(LOGITS, dtype), nl.SINGLE_THREAD)

    @jit.CpuKernel
    def judge(
        task: i64,
        sharing: Sharing,
        batch: Batch,
        filters: Filters,
        draws: Draws,
        adjustments: Adjustments,
        drafts: DraftProbabilities,
        summaries: Pointer[i64],
    ) -> None:
        """Judge each row of batch[chains * (n + 1), V] against its draft, into summaries[rows].

        A row has `sharing.parts` tasks, of which the first writes its summary.
        """
        work = new_work()
        output = join(work, sharing, task, False)
        if not _follows_a_rejection(summaries, adjustments.positions, output):
            judge_row(batch, filters, draws, adjustments, drafts, summaries, output, work)

    return judge


@jit.variants(KERNEL_FLOATS)
def make_verify_kernel(dtype: np.dtype) -> jit.CpuKernel:
    verify_chain = make_verify(dtype, make_steps(RESIDUALS, dtype), nl.SINGLE_THREAD)

    @jit.CpuKernel
    def verify(
        task: i64, sharing: Sharing, chains: Chains, draws: Draws, verdicts: Verdicts
    ) -> None:
        """Speculative sampling: tokens[chains, n + 1] from drafts of n tokens.

        A chain has `sharing.parts` tasks, of which the first writes it.
        """
        work = new_work()
        verify_chain(chains, join(work, sharing, task, False), work, draws, verdicts)

    return verify


def judge(context: CpuContext, batch: Any, *others: Any) -> None:
    *_, summaries = others
    context.fill_bytes(summaries, 0)
    launch_rows(context, make_judge_kernel(batch.values.dtype), batch.rows, 1, True, batch, *others)


def verify(context: CpuContext, count: int, chains: Any, *others: Any) -> None:
    kernel, targets = make_verify_kernel(chains.targets.values.dtype), chains.targets
    each = nanoseconds_for(2 * targets.length)
    sharing = sharing_for(context, count, targets.splits, each)
    context.launch(kernel, count * sharing.parts, count * each, sharing, chains, *others)
