"""Every kernel that the package has."""

from __future__ import annotations

import importlib
import pkgutil

from numbakern.runtime.kernel import Kernel, Variants
from numbakern.runtime.sweep import Sweep

FAMILIES = ("sampling", "linear", "cache")


def every_kernel(kind: type[Kernel]) -> dict[str, Kernel]:
    """The `CpuKernel`s or the `CudaKernel`s, by name. Listing them needs no GPU."""
    found = {}
    for family in FAMILIES:
        package = importlib.import_module(f"numbakern.{family}")
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            for value in vars(importlib.import_module(module.name)).values():
                if isinstance(value, Sweep):
                    value = value.cpu if isinstance(value.cpu, kind) else value.cuda
                for kernel in value if isinstance(value, Variants) else [value]:
                    if isinstance(kernel, kind):
                        found[kernel.name.removeprefix("numbakern.")] = kernel
    return found
