"""Python to PTX by numba.cuda, and PTX to machine code by nvJitLink. Neither needs a GPU."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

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


def _any_capability(capability: Capability) -> bool:
    return True


class CudaKernel(Kernel):
    """A kernel whose blocks have `threads` threads at most, `blocks` of which share an SM.

    It must call `nl.wait_for_inputs` before it touches global memory: where the GPU allows, it
    starts while the kernel before it is still running. It serves the capabilities that `suits`.

    Given PTX, the linker allows for calls from other files. It then keeps registers back, and drops
    `setmaxnreg` and the alignment of dynamic shared memory. A kernel that `is_whole_program` goes
    through link-time optimization instead, and on capability 9.0 it may use `wgmma`.
    """

    def __init__(
        self,
        function: Callable[..., None],
        threads: int,
        blocks: int = 1,
        suits: Callable[[Capability], bool] = _any_capability,
        is_whole_program: bool = False,
    ) -> None:
        super().__init__(function)
        self.threads, self._blocks = threads, blocks
        self.suits, self.is_whole_program = suits, is_whole_program

    def _compile(self, capability: Capability, output: str) -> Any:
        with numba_compat.global_compiler_lock, requirements.explained():
            cuda = numba_compat.import_numba_cuda()
        with compiling(for_cuda=True), numba_compat.targeting(capability):
            code, _ = cuda.compile(
                self.function,
                types.none(*self.parameters),
                device=False,
                abi="numba",
                cc=capability,
                output=output,
                launch_bounds=(self.threads, self._blocks),
            )
        return code

    def ptx(self, capability: Capability) -> str:
        return self._compile(capability, "ptx")

    def ltoir(self, capability: Capability) -> bytes:
        return bytes(self._compile(capability, "ltoir"))

    def cubin(self, features: Capability, capability: Capability) -> bytes:
        """Machine code for `capability`, from the code for `features`."""
        if self.is_whole_program and features == capability:
            return link(self.ltoir(features), capability)[0]
        ptx = self.ptx(features)
        if features > capability:  # our kernels use nothing that Hopper lacks
            ptx = re.sub(r"\.target sm_\w+", ".target sm_{}{}".format(*capability), ptx)
        return link(ptx, capability)[0]

    def code(self, features: Capability, capability: Capability) -> tuple[bytes, bytes]:
        """The entry's name and `cubin`, by way of the disk cache."""
        compilers = disk_cache.package_versions(*_COMPILER_PACKAGES)
        build = functools.partial(self.cubin, features, capability)
        cubin = self._stored_code(f"{features} {capability} {compilers}", build)
        return re.findall(rb"\.nv\.constant0\.([\w$]+)", cubin)[0], cubin


def cuda_kernel(
    threads: int, blocks: int = 1, **options: Any
) -> Callable[[Callable[..., None]], CudaKernel]:
    """Decorate a function as a `CudaKernel`."""
    return lambda function: CudaKernel(function, threads, blocks, **options)


def link(code: str | bytes, capability: Capability) -> tuple[bytes, str]:
    """Machine code from PTX or LTO IR, and the assembler's remarks.

    A driver older than the compiler would refuse its PTX, but it runs its machine code.
    """
    options = ["-arch=sm_{}{}".format(*capability)]
    if isinstance(code, bytes):
        options = [options[0] + "a" * (capability == (9, 0)), "-lto"]
    with requirements.explained():
        from cuda.bindings import nvjitlink

        linker = nvjitlink.create(len(options), options)
    try:
        kinds = nvjitlink.InputType
        kind, data = (kinds.LTOIR, code) if isinstance(code, bytes) else (kinds.PTX, code.encode())
        nvjitlink.add_data(linker, kind, data, len(data), "kernel")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        remarks = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        if remarks:
            nvjitlink.get_info_log(linker, remarks)
        return bytes(cubin), remarks.decode(errors="replace")
    finally:
        nvjitlink.destroy(linker)
