"""CUDA kernels: compiled once, kept on disk and launched with raw pointers."""

from __future__ import annotations

import functools
import importlib.metadata
import re
from collections.abc import Callable
from typing import Any

from numbakern.runtime.cuda import compiler
from numbakern.runtime.cuda import ptx as _defines_the_float_primitives  # noqa: F401
from numbakern.runtime.kernel import Kernel

_COMPILER_PACKAGES = (
    "numba-cuda",
    "nvidia-nvvm",
    "nvidia-nvjitlink",
    "nvidia-cuda-nvcc-cu12",
    "nvidia-nvjitlink-cu12",
)


@functools.cache
def _compiler_versions() -> list[str]:
    """Read from metadata, because importing numba-cuda takes longer than a warm start."""
    found = (importlib.metadata.distributions(name=name) for name in _COMPILER_PACKAGES)
    return [package.version for packages in found for package in packages]


class CudaKernel(Kernel):
    """A kernel whose blocks have `threads` threads at most, `blocks` of which share a processor.

    It must call `wait_for_inputs` before it touches global memory: where the GPU allows, it
    starts while the kernel before it is still running.
    """

    def __init__(self, function: Callable[..., None], threads: int, blocks: int) -> None:
        super().__init__(function)
        self.threads, self._blocks = threads, blocks
        self._loaded: dict[Any, Any] = {}

    def ptx(self, capability: compiler.Capability) -> str:
        bounds = self.threads, self._blocks
        return compiler.to_ptx(self.function, self.parameters, capability, bounds)

    def code(
        self, features: compiler.Capability, capability: compiler.Capability
    ) -> tuple[bytes, bytes]:
        """The entry's name, and machine code for `capability` that uses only `features`."""

        def build() -> bytes:
            ptx = self.ptx(features)
            entry = re.findall(r"\.entry\s+([\w$]+)", ptx)[0]
            return entry.encode() + b"\0" + compiler.to_cubin(ptx, capability)

        stored = self._stored_code(f"{features} {capability} {_compiler_versions()}", build)
        entry, _, cubin = stored.partition(b"\0")
        return entry, cubin

    def on(self, place: Any) -> Any:
        """The kernel as loaded on the GPU of `place`: a `launcher.Launcher`."""
        launcher = self._loaded.get(place.gpu)
        if launcher is None:
            from numbakern.runtime.cuda.launcher import Launcher

            launcher = self._loaded.setdefault(place.gpu, Launcher(self, place.gpu))
        return launcher

    def launch(
        self, place: Any, blocks: int, *arguments: Any, threads: int = 0, cluster: int = 1
    ) -> None:
        """Queue `blocks` blocks on the stream of `place`, in clusters of `cluster`."""
        if blocks:
            launcher = self._loaded.get(place.gpu) or self.on(place)
            launcher.launch(place.stream, blocks, threads or self.threads, cluster, arguments)


def cuda_kernel(threads: int, blocks: int = 1) -> Callable[[Callable[..., None]], CudaKernel]:
    """Decorate a function as a `CudaKernel`."""
    return lambda function: CudaKernel(function, threads, blocks)
