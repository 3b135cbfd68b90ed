"""The CPU runtime: threads, the GIL and the SIMD forms."""

import os
import platform
import threading

import numba
import numpy as np
import pytest
from numbakern.runtime.cpu import features, threads

import numbakern as nk
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i64
from tests.runtime.subprocesses import run_code

LONG = 1e9


@jit.CpuKernel
def meet(task: i64, arrived: Pointer[i64], saw_another: Pointer[i64]):
    """Waits, for some seconds at most, until someone else has arrived too."""
    nl.atomic_add(arrived, 1)
    for _ in range(2_000_000_000):
        if nl.atomic_add(arrived, 0) > 1:
            saw_another[task] = 1
            return


@jit.CpuKernel
def powers(task: i64, values: Pointer[f32]):
    values[task] = nl.exp2(values[task])


@pytest.mark.skipif(nk.get_num_threads() < 2, reason="needs two threads")
def test_long_work_runs_on_several_threads_and_short_work_on_one():
    saw_another = np.zeros(2, np.int64)
    meet.launch(2, LONG, np.zeros(1, np.int64), saw_another)
    assert saw_another.tolist() == [1, 1]
    assert threads.threads_for(tasks=1000, nanoseconds=1000) == 1


def test_python_runs_while_a_kernel_does():
    arrived, saw_another = np.zeros(1, np.int64), np.zeros(1, np.int64)
    worker = threading.Thread(target=meet.launch, args=(1, 0, arrived, saw_another))
    worker.start()
    while worker.is_alive() and not arrived[0]:
        pass
    arrived[0] = 2
    while worker.is_alive():  # the kernel's own update may overwrite one store
        arrived[0] = 2
    assert saw_another[0] == 1


def test_the_thread_count_changes_no_result_and_leaves_numba_alone():
    logits, before = (
        np.random.default_rng(0).standard_normal((64, 5000), np.float32),
        nk.get_num_threads(),
    )
    expected, numbas = nk.sample(logits, seed=1, top_p=0.9), numba.get_num_threads()
    try:
        nk.set_num_threads(1)
        assert nk.get_num_threads() == threads.threads_for(1000, LONG) == 1
        assert nk.sample(logits, seed=1, top_p=0.9).tolist() == expected.tolist()
    finally:
        nk.set_num_threads(before)
    assert numba.get_num_threads() == numbas
    with pytest.raises(ValueError, match="n is 0"):
        nk.set_num_threads(0)


@pytest.mark.kernels
def test_exp2_is_accurate_and_underflows_to_zero():
    given = np.append(np.linspace(-125, 0, 100_001), [-127, -1000, -np.inf]).astype(np.float32)
    found = given.copy()
    powers.launch(len(found), 0, found)
    np.testing.assert_allclose(found[:-3], np.exp2(given[:-3].astype(float)), rtol=2e-7)
    assert found[-4:].tolist() == [1, 0, 0, 0]


@pytest.mark.kernels
def test_a_generic_processor_gets_the_portable_form():
    if os.environ.get("NUMBA_CPU_NAME") == "generic":
        assert features.FORM == "portable"
    else:
        code = "from numbakern.runtime.cpu.features import FORM; print(FORM)"
        assert run_code(code, NUMBA_CPU_NAME="generic", NUMBAKERN_SIMD="") == "portable"


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 compiler")
@pytest.mark.parametrize(
    ("processor", "instructions", "expected"),
    [
        ("haswell", "", "avx2 vpmaddubsw"),
        ("cascadelake", ",+avx512f,+avx512bw,+avx512vl,+avx512vnni", "avx512-vnni vpdpbusd"),
    ],
)
def test_each_x86_form_compiles_to_its_dot_instruction(processor, instructions, expected):
    printed = run_code(
        """
        import numba
        from numbakern.linear.cpu_vector import multiplier
        from numbakern.linear.types_iq import IQ3_S
        from numbakern.runtime.cpu.features import FORM

        kernel = multiplier(IQ3_S)
        compiled = numba.njit(kernel.parameters, no_cpython_wrapper=True)(kernel.function)
        assembly = compiled.inspect_asm(kernel.parameters)
        print(FORM, *(name for name in ("vpmaddubsw", "vpdpbusd") if name in assembly))
        """,
        NUMBA_CPU_NAME=processor,
        NUMBA_CPU_FEATURES="+avx2,+fma,+f16c" + instructions,
        NUMBAKERN_SIMD="",
    )
    assert printed == expected
