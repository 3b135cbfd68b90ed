"""Phases within one launch."""

import numpy as np
import pytest

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.dispatch import context_on
from numbakern.runtime.lang import Pointer, i32

pytestmark = pytest.mark.kernels
THREADS, PHASES = 128, 5


@jit.cuda_kernel(THREADS)
def reverse_and_count(values: Pointer[i32], progress: Pointer[i32]) -> None:
    """values: [2, threads of the launch]. Each phase reads one row backwards into the other."""
    nl.wait_for_inputs()
    phase, task = nl.take_task(progress, PHASES)
    while phase < PHASES:
        at, size = task * THREADS + nl.thread_index(), nl.grid_size()
        values[(~phase & 1) * size + at] = values[(phase & 1) * size + size - 1 - at] + 1
        nl.finish_task(progress)
        phase, task = nl.take_task(progress, PHASES)


@pytest.mark.parametrize("blocks", [1, 100, 6000], ids=["one", "all at once", "more than fit"])
def test_a_phase_sees_all_that_the_one_before_wrote(cuda, blocks):
    numbers = np.arange(blocks * THREADS)
    values, progress = cuda.array([numbers, -numbers], np.int32), cuda.array([0, 0], np.int32)
    with context_on("cuda") as context:
        context.launch(reverse_and_count, blocks, values, progress)
    np.testing.assert_array_equal(cuda.numpy(values), [numbers + 4, numbers[::-1] + 5])
