"""From annotated Python functions to machine code, which is kept on disk."""

from numbakern.runtime.jit.cpu import CpuKernel, HostFunction
from numbakern.runtime.jit.cuda import Capability, CudaKernel, cuda_kernel
from numbakern.runtime.jit.grid_stride import GridStrideKernel
from numbakern.runtime.jit.kernel import Kernel, Variants, variants, variants_from

__all__ = [
    "Capability",
    "CpuKernel",
    "CudaKernel",
    "GridStrideKernel",
    "HostFunction",
    "Kernel",
    "Variants",
    "cuda_kernel",
    "variants",
    "variants_from",
]
