"""The kernels that verify drafts on the GPU, and their launches."""

from typing import Any

import numpy as np

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import KERNEL_FLOATS
from numbakern.runtime.lang import Pointer, i64
from numbakern.sampling.adjustments import Adjustments
from numbakern.sampling.cuda import (
    begin,
    launch_roomy_rows,
    launch_rows,
    make_steps,
    new_work,
    roomy_kernel,
    surely_rejects,
)
from numbakern.sampling.rows import Batch
from numbakern.sampling.rows.cuda import THREADS
from numbakern.sampling.settings import Draws, Filters, reads_arrays
from numbakern.sampling.speculative import Chains, DraftProbabilities, Verdicts, make_verify
from numbakern.sampling.speculative.judge import make_judge_row
from numbakern.sampling.weighting import LOGITS, RESIDUALS

_BLOCK = nl.thread_block(THREADS)


@jit.variants(KERNEL_FLOATS)
def make_judge_kernel(dtype: np.dtype) -> jit.CudaKernel:
    judge_row = make_judge_row(dtype, make_steps(LOGITS, dtype), _BLOCK)

    @roomy_kernel
    def judge(
        batch: Batch,
        filters: Filters,
        draws: Draws,
        adjustments: Adjustments,
        drafts: DraftProbabilities,
        summaries: Pointer[i64],
    ) -> None:
        """Judge each row of batch[chains * (n + 1), V] against its draft, into summaries[rows].

        A cluster owns one row.
        """
        work, output = begin(new_work(), batch.splits), i64(nl.cluster_index())
        if reads_arrays(filters, draws):
            nl.wait_for_inputs()
        judge_row(batch, filters, draws, adjustments, drafts, summaries, output, work)

    return judge


@jit.variants(KERNEL_FLOATS)
def make_verify_kernel(dtype: np.dtype) -> jit.CudaKernel:
    verify_chain = make_verify(dtype, make_steps(RESIDUALS, dtype), _BLOCK)

    @roomy_kernel
    def verify(chains: Chains, draws: Draws, verdicts: Verdicts) -> None:
        """Speculative sampling: tokens[chains, n + 1] from drafts of n tokens.

        A cluster owns one chain.
        """
        work = begin(new_work(), chains.targets.splits)
        nl.wait_for_inputs()
        verify_chain(chains, i64(nl.cluster_index()), work, draws, verdicts)

    return verify


def judge(context: Any, batch: Any, filters: Filters, *others: Any) -> None:
    # The exact cut of a rejected row then takes several passes, which the chain must wait for.
    kernel, spread = make_judge_kernel(batch.values.dtype), 2 if surely_rejects(filters) else 1
    launch_roomy_rows(context, kernel, batch.rows, batch, batch, filters, *others, spread=spread)


def verify(context: Any, count: int, chains: Any, *others: Any) -> None:
    kernel = make_verify_kernel(chains.targets.values.dtype)
    # A judged chain that was accepted whole has nothing to read.
    is_sparse = chains.summaries is not nl.ABSENT and count > context.gpu.multiprocessors
    launch = launch_roomy_rows if is_sparse else launch_rows
    launch(context, kernel, count, chains.targets, chains, *others)
