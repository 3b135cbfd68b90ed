"""Steps within one launch."""

import numpy as np
import pytest

from numbakern.runtime.cuda.kernel import cuda_kernel
from numbakern.runtime.cuda.ptx import grid_size, thread_number, wait_for_inputs
from numbakern.runtime.cuda.steps import finish_task, take_task
from numbakern.runtime.dispatch import place_named
from numbakern.runtime.language import Pointer, i32

pytestmark = pytest.mark.kernels
THREADS, STEPS = 128, 5


@cuda_kernel(THREADS)
def reverse_and_count(values: Pointer[i32], progress: Pointer[i32]) -> None:
    """values: [2, threads of the launch]. Each step reads one row backwards into the other."""
    wait_for_inputs()
    step, task = take_task(progress, STEPS)
    while step < STEPS:
        at, size = task * THREADS + thread_number(), grid_size()
        values[(~step & 1) * size + at] = values[(step & 1) * size + size - 1 - at] + 1
        finish_task(progress)
        step, task = take_task(progress, STEPS)


@pytest.mark.parametrize("blocks", [1, 100, 6000], ids=["one", "all at once", "more than fit"])
def test_a_step_sees_all_that_the_one_before_wrote(cuda, blocks):
    numbers = np.arange(blocks * THREADS)
    values, progress = cuda.array([numbers, -numbers], np.int32), cuda.array([0, 0], np.int32)
    with place_named("cuda") as place:
        reverse_and_count.launch(place, blocks, values, progress)
    np.testing.assert_array_equal(cuda.numpy(values), [numbers + 4, numbers[::-1] + 5])
