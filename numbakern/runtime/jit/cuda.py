"""Python to PTX by numba.cuda, and PTX to machine code by nvJitLink. Neither needs a GPU."""

from __future__ import annotations

import re
from collections.abc import Callable

from numba import types

from numbakern.runtime import numba_compat, requirements
from numbakern.runtime.jit import disk_cache
from numbakern.runtime.jit.compiling import compiling
from numbakern.runtime.jit.kernel import Kernel

Capability = tuple[int, int]
_COMPILER_PACKAGES = (
    "numba-cuda",
    "nvidia-nvvm",
    "nvidia-nvjitlink",
    "nvidia-cuda-nvcc-cu12",
    "nvidia-nvjitlink-cu12",
)


class CudaKernel(Kernel):
    """A kernel whose blocks have `threads` threads at most, `blocks` of which share an SM.

    It must call `nl.wait_for_inputs` before it touches global memory: where the GPU allows, it
    starts while the kernel before it is still running.
    """

    def __init__(self, function: Callable[..., None], threads: int, blocks: int) -> None:
        super().__init__(function)
        self.threads, self._blocks = threads, blocks

    def ptx(self, capability: Capability) -> str:
        with numba_compat.global_compiler_lock, requirements.explained():
            cuda = numba_compat.import_numba_cuda()
        with compiling(for_cuda=True), numba_compat.targeting(capability):
            ptx, _ = cuda.compile(
                self.function,
                types.none(*self.parameters),
                device=False,
                abi="numba",
                cc=capability,
                launch_bounds=(self.threads, self._blocks),
            )
        return ptx

    def code(self, features: Capability, capability: Capability) -> tuple[bytes, bytes]:
        """The entry's name, and machine code for `capability` from the PTX for `features`."""

        def build() -> bytes:
            ptx = self.ptx(features)
            if features > capability:  # our kernels use nothing that Hopper lacks
                ptx = re.sub(r"\.target sm_\w+", ".target sm_{}{}".format(*capability), ptx)
            entry = re.findall(r"\.entry\s+([\w$]+)", ptx)[0]
            return entry.encode() + b"\0" + to_cubin(ptx, capability)

        compilers = disk_cache.package_versions(*_COMPILER_PACKAGES)
        stored = self._stored_code(f"{features} {capability} {compilers}", build)
        entry, _, cubin = stored.partition(b"\0")
        return entry, cubin


def cuda_kernel(threads: int, blocks: int = 1) -> Callable[[Callable[..., None]], CudaKernel]:
    """Decorate a function as a `CudaKernel`."""
    return lambda function: CudaKernel(function, threads, blocks)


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
