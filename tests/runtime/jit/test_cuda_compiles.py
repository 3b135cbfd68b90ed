"""Every CUDA kernel compiles, for Turing, Ada, Hopper and Blackwell, with no GPU present."""

import itertools
import os
import re

import pytest

from numbakern.inventory import every_kernel
from numbakern.linear.formats.ggml import FORMATS
from numbakern.runtime import jit
from numbakern.runtime.dtypes import KERNEL_FLOATS
from numbakern.runtime.jit.cuda import link
from tests.runtime.subprocesses import run_code

pytestmark = pytest.mark.compiles_cuda

KERNELS = every_kernel(jit.CudaKernel)
#: From capability 10.0 on, NVVM is a newer compiler.
CAPABILITIES = [(7, 5), (8, 9), (9, 0), (12, 0)]
#: A weight type of each kind, and a dtype of logits.
FULLY_COMPILED = {"q4_k", "q5_0", "iq3_s", "f16", "f8_e4m3", "bfloat16"}


def test_every_family_has_kernels():
    folders = {name.split(".")[0] for name in KERNELS}
    assert folders == {"sampling", "linear", "cache", "distributed", "runtime"}


def kernels_and_capabilities():
    """Types share all but their loads, so most types' kernels take the capabilities in turns."""
    types = [*(format_.name for format_ in FORMATS), *map(str, KERNEL_FLOATS)]
    turns = {
        name: itertools.cycle(CAPABILITIES[at % 4 :] + CAPABILITIES[: at % 4])
        for at, name in enumerate(types)
        if name not in FULLY_COMPILED and not os.environ.get("COMPILE_EVERYTHING")
    }
    for name in sorted(KERNELS):
        suited = list(filter(KERNELS[name].suits, CAPABILITIES))
        in_turn = [
            next(filter(suited.__contains__, turns[w])) for w in name.split("-") if w in turns
        ]
        for capability in in_turn[:1] or suited:
            yield pytest.param(name, capability, id=f"{name}-{capability}")


@pytest.mark.parametrize(("name", "capability"), list(kernels_and_capabilities()))
def test_a_kernel_compiles_to_machine_code(name, capability):
    kernel = KERNELS[name]
    if kernel.is_whole_program:
        cubin, remarks = link(kernel.ltoir(capability), capability)
        assert cubin.startswith(b"\x7fELF") and "Performance Loss" not in remarks
        if name.startswith("linear") and FULLY_COMPILED.isdisjoint(name.split("-")):
            return  # its PTX would take another compilation
    ptx = kernel.ptx(capability)
    assert kernel.is_whole_program or link(ptx, capability)[0].startswith(b"\x7fELF")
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
