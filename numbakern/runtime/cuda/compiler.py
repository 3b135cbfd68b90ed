"""Python to PTX by numba.cuda, and PTX to machine code by nvJitLink. Neither needs a GPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import types

from numbakern.runtime.compiling import compiling, replaced
from numbakern.runtime.cuda import requirements
from numbakern.runtime.lean_pipeline import lean_pipeline

Capability = tuple[int, int]


@contextlib.contextmanager
def _row_stack_restored() -> Iterator[None]:
    """numba-cuda's registries name `np.row_stack`, which NumPy 2.5 removed."""
    if hasattr(np, "row_stack"):
        yield
        return
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        yield
    finally:
        del vars(np)["row_stack"]


@functools.cache
def _numba_cuda() -> Any:
    with requirements.explained(), _row_stack_restored():
        import numba_cuda  # noqa: F401  (without it, the next line finds Numba's retired target)
        from numba import cuda
        from numba.cuda.descriptor import cuda_target

        cuda.cudadrv.nvvm.NVVM()
        cuda_target.target_context.refresh()
    return cuda


def _helpers_target(cuda: Any, capability: Capability) -> contextlib.AbstractContextManager[None]:
    """Helpers are compiled for the current device, whatever their kernel is compiled for."""
    device = SimpleNamespace(compute_capability=capability)
    return replaced(cuda.dispatcher, "get_current_device", lambda: device)


@compiling()
def to_ptx(
    function: Callable[..., None],
    parameters: tuple[Any, ...],
    capability: Capability,
    launch_bounds: tuple[int, int],
) -> str:
    cuda = _numba_cuda()
    with _helpers_target(cuda, capability), lean_pipeline("numba.cuda.core"):
        ptx, _ = cuda.compile(
            function,
            types.none(*parameters),
            device=False,
            abi="numba",
            cc=capability,
            launch_bounds=launch_bounds,
        )
    return ptx


def to_cubin(ptx: str, capability: Capability) -> bytes:
    """A driver older than the compiler would refuse its PTX, but it runs its machine code."""
    with requirements.explained():
        from cuda.bindings import nvjitlink

        linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
    try:
        text = ptx.encode()
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "kernel")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        return bytes(cubin)
    finally:
        nvjitlink.destroy(linker)
