"""The CPU's float functions and SIMD forms."""

import os
import platform

import numpy as np
import pytest

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, f32, i64
from tests.runtime.subprocesses import run_code


@jit.CpuKernel
def powers(task: i64, values: Pointer[f32]):
    values[task] = nl.exp2(values[task])


@pytest.mark.kernels
def test_exp2_is_accurate_and_underflows_to_zero():
    given = np.append(np.linspace(-125, 0, 100_001), [-127, -1000, -np.inf]).astype(np.float32)
    found = given.copy()
    with CpuContext() as context:
        context.launch(powers, len(found), 0, found)
    np.testing.assert_allclose(found[:-3], np.exp2(given[:-3].astype(float)), rtol=2e-7)
    assert found[-4:].tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("form", ["", "portable"])
def test_flush_to_zero_changes_no_result_of_ordinary_input(form):
    pytest.importorskip("torch")
    printed = run_code(
        """
        import numpy as np, numbakern as nk, torch

        halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 256)
        expected = halves.astype(np.float32)
        rng = np.random.default_rng(0)
        w = nk.quantize(0.02 * rng.standard_normal((4096, 256)), "q6_k")  # with subnormal scales
        x, huge = rng.standard_normal(256, np.float32), np.float32([[1e38, 3e38]] * 4000)

        def results():
            return nk.quantized_linear(x, w), nk.sample(huge, from_probs=True, seed=0)

        before = results()
        torch.set_flush_denormal(True)
        found = nk.dequantize(nk.QuantizedMatrix(halves.view(np.uint8), "f16"))
        same = [np.array_equal(a, b) for a, b in zip(results(), before)]
        print(np.array_equal(found, expected, equal_nan=True), *same, round(before[1].mean(), 1))
        """,
        NUMBAKERN_SIMD=form,
    )
    assert printed in ("True True True 0.7", "True True True 0.8")


@pytest.mark.kernels
def test_a_generic_processor_gets_the_portable_form():
    if os.environ.get("NUMBA_CPU_NAME") == "generic":
        assert nl.SIMD_FORM == "portable"
    else:
        code = "from numbakern.runtime.lang import SIMD_FORM; print(SIMD_FORM)"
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
        from numbakern.linear.gemv.cpu import gemv_kernel
        from numbakern.linear.formats.i_quants import IQ3_S
        from numbakern.runtime.lang import SIMD_FORM

        kernel = gemv_kernel(IQ3_S)
        compiled = numba.njit(kernel.parameters, no_cpython_wrapper=True)(kernel.function)
        assembly = compiled.inspect_asm(kernel.parameters)
        print(SIMD_FORM, *(name for name in ("vpmaddubsw", "vpdpbusd") if name in assembly))
        """,
        NUMBA_CPU_NAME=processor,
        NUMBA_CPU_FEATURES="+avx2,+fma,+f16c" + instructions,
        NUMBAKERN_SIMD="",
    )
    assert printed == expected
