"""Kernels that are written once, and run on both devices."""

from collections.abc import Callable

from numbakern.runtime.jit.cpu import CpuKernel
from numbakern.runtime.jit.cuda import CudaKernel


class GridStrideKernel:
    """Decorates ``function(task, ...)``, which loops over `nl.my_items` or `nl.my_chunks`.

    It must begin with `nl.wait_for_inputs`.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.cpu, self.cuda = CpuKernel(function), CudaKernel(function, threads=128, blocks=1)
