"""Every CUDA kernel compiles, for Turing, Ada, Hopper and Blackwell, with no GPU present."""

import re

import pytest

from numbakern.inventory import every_kernel
from numbakern.runtime import jit
from numbakern.runtime.jit.cuda import to_cubin
from tests.runtime.subprocesses import run_code

pytestmark = pytest.mark.compiles_cuda

KERNELS = every_kernel(jit.CudaKernel)


def test_every_family_has_kernels():
    assert {name.split(".")[0] for name in KERNELS} == {"sampling", "linear", "cache", "runtime"}


# From capability 10.0 on, NVVM is a newer compiler.
@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (12, 0)], ids=str)
@pytest.mark.parametrize("name", sorted(KERNELS))
def test_a_kernel_compiles_to_machine_code(name, capability):
    ptx = KERNELS[name].ptx(capability)
    assert to_cubin(ptx, capability).startswith(b"\x7fELF")
    converts = name.endswith("copy_elements")
    assert converts or ".f64" not in ptx, (
        "a float literal or a uint64 has widened arithmetic to float64"
    )
    assert not re.search(r"^\s*\.local", ptx, re.MULTILINE), "a local array has left the registers"
    assert not re.search(r"bar\.sync|barrier\S*aligned", ptx), "it hangs if a warp is split"
    assert "%clusterid" not in ptx, "it is wrong past 2**24 blocks"
    assert ("griddepcontrol.wait" in ptx) == (capability >= (9, 0)), "it must call wait_for_inputs"


def test_compiling_needs_no_row_stack_and_leaves_none_behind():
    printed = run_code("""
        import numpy as np
        vars(np).pop("row_stack", None)  # as in NumPy 2.5
        from numbakern.runtime.host.cuda.copying import copy_elements
        print(".entry" in copy_elements.ptx((9, 0)), hasattr(np, "row_stack"))
    """)
    assert printed == "True False"
