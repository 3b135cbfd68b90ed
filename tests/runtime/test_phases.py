"""Steps within one launch."""

import numpy as np
import pytest

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.dispatch import context_on
from numbakern.runtime.lang import Pointer, i32

pytestmark = pytest.mark.kernels
THREADS, STEPS = 128, 5


@jit.cuda_kernel(THREADS)
def reverse_and_count(values: Pointer[i32], progress: Pointer[i32]) -> None:
    """values: [2, threads of the launch]. Each step reads one row backwards into the other."""
    nl.wait_for_inputs()
    step, task = nl.take_task(progress, STEPS)
    while step < STEPS:
        at, size = task * THREADS + nl.thread_index(), nl.grid_size()
        values[(~step & 1) * size + at] = values[(step & 1) * size + size - 1 - at] + 1
        nl.finish_task(progress)
        step, task = nl.take_task(progress, STEPS)


@pytest.mark.parametrize("blocks", [1, 100, 6000], ids=["one", "all at once", "more than fit"])
def test_a_step_sees_all_that_the_one_before_wrote(cuda, blocks):
    numbers = np.arange(blocks * THREADS)
    values, progress = cuda.array([numbers, -numbers], np.int32), cuda.array([0, 0], np.int32)
    with context_on("cuda") as context:
        context.launch(reverse_and_count, blocks, values, progress)
    np.testing.assert_array_equal(cuda.numpy(values), [numbers + 4, numbers[::-1] + 5])
