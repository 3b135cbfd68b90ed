"""Every kernel that the package has."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterator
from types import ModuleType

from numbakern.runtime import jit
from numbakern.runtime.jit.kernel import SomeKernel


def _modules() -> Iterator[ModuleType]:
    """Of the GPU's host code, only the modules with kernels load without a GPU."""
    for name in ("cpu.thread_pool", "cuda.launching", "cuda.copying"):
        yield importlib.import_module(f"numbakern.runtime.host.{name}")
    for family in ("sampling", "linear", "cache", "distributed"):
        package = importlib.import_module(f"numbakern.{family}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            yield importlib.import_module(module.name)


def every_kernel(kind: type[SomeKernel]) -> dict[str, SomeKernel]:
    """The `CpuKernel`s, `CudaKernel`s or `HostFunction`s, by name. Listing them needs no GPU."""
    found = {}
    for module in _modules():
        for value in vars(module).values():
            kernels = (
                [value.cpu, value.cuda] if isinstance(value, jit.GridStrideKernel) else [value]
            )
            for kernel in value if isinstance(value, jit.Variants) else kernels:
                if isinstance(kernel, kind):
                    found[kernel.name.removeprefix("numbakern.")] = kernel
    return found
