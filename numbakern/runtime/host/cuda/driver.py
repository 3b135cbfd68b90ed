"""The CUDA driver: checked calls, and what is known of each GPU."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from numbakern.runtime import jit, requirements
from numbakern.runtime.host.checks import check_choice
from numbakern.runtime.host.cuda import launching
from numbakern.runtime.jit.compiling import uninterrupted
from numbakern.runtime.requirements import OLDEST_CAPABILITY

#: The first capability with thread block clusters and overlapping launches.
HOPPER = (9, 0)
#: The values of `NUMBAKERN_CUDA`: the capability that code is compiled for, the least that it
#: needs, and the shared memory that a block may have on such a GPU.
_FORMS = {
    "portable": (OLDEST_CAPABILITY, OLDEST_CAPABILITY, 64 << 10),
    "ampere": ((8, 0), (8, 0), 163 << 10),
    "blackwell": ((12, 0), HOPPER, 99 << 10),
}
_LARGEST_CLUSTER = 16
#: The release whose signatures `launching` follows.
_DRIVER_API = 12000


def checked(answer: tuple[Any, ...]) -> Any:
    """The first value that a driver call returned, if the call succeeded."""
    if answer[0]:
        check_status(answer[0])
    return answer[1] if len(answer) > 1 else None


def check_status(status: int) -> None:
    if status:
        error = MemoryError if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
        raise error(f"the CUDA driver reported {cu.CUresult(status).name}")


class Gpu:
    """One GPU, in the primary context that CuPy and torch also use."""

    def __init__(self, number: int) -> None:
        self.number, self.device = number, f"cuda:{number}"
        handle = checked(cu.cuDeviceGet(number))

        def attribute(name: str) -> int:
            key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return checked(cu.cuDeviceGetAttribute(key, handle))

        self.name = checked(cu.cuDeviceGetName(128, handle)).split(b"\0")[0].decode()
        self.capability = (
            attribute("COMPUTE_CAPABILITY_MAJOR"),
            attribute("COMPUTE_CAPABILITY_MINOR"),
        )
        form = os.environ.get("NUMBAKERN_CUDA") or "best"
        check_choice("NUMBAKERN_CUDA", form, ("best", *_FORMS))
        shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        best = self.capability, OLDEST_CAPABILITY, shared_bytes
        #: The capability whose instructions kernels use.
        self.features, needed, most_bytes = _FORMS.get(form, best)
        #: The most for one block.
        self.shared_bytes = min(shared_bytes, most_bytes)
        if self.capability < needed:
            raise requirements.CudaUnavailableError(
                f"{self.name} has compute capability {self.capability}; expected {needed} or later"
            )
        self.is_hopper = self.features >= HOPPER
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.context = checked(cu.cuDevicePrimaryCtxRetain(handle))
        found = (cu.cuGetProcAddress(n.encode(), _DRIVER_API, 0) for n in launching.FUNCTIONS)
        self._table = np.array([int(self.context), *(int(checked(f)) for f in found)], np.int64)
        #: What the functions of `launching` take.
        self.driver = self._table.ctypes.data
        self._functions: dict[jit.CudaKernel, int] = {}

    def blocks_for(self, items: int, per_block: int) -> int:
        """Blocks for a kernel that strides over `items`: no more than keep the GPU full."""
        return min(-(-items // per_block), 8 * self.multiprocessors)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """For work outside a call, such as a finalizer's, on any thread. See `launching.enter`."""
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        checked(cu.cuCtxPushCurrent(self.context))
        mode = checked(cu.cuThreadExchangeStreamCaptureMode(mode))
        try:
            yield
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)
            cu.cuCtxPopCurrent()

    def function(self, kernel: jit.CudaKernel) -> int:
        """The driver's handle for a kernel."""
        return self._functions.get(kernel) or uninterrupted(lambda: self._load(kernel))

    def _load(self, kernel: jit.CudaKernel) -> int:
        entry, cubin = kernel.code(self.features, self.capability)
        with self.current():
            function = checked(cu.cuModuleGetFunction(checked(cu.cuModuleLoadData(cubin)), entry))
            keys = cu.CUfunction_attribute
            static = checked(
                cu.cuFuncGetAttribute(keys.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            )
            dynamic = keys.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cu.cuFuncSetAttribute(function, dynamic, self.shared_bytes - static))
            if self.is_hopper:
                allow = keys.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
                checked(cu.cuFuncSetAttribute(function, allow, 1))
        return self._functions.setdefault(kernel, int(function))

    def largest_cluster(self, kernel: jit.CudaKernel, stream: int) -> int:
        """The most blocks that can form a cluster there: a power of two, and 1 before Hopper.

        A green context's stream has only some of the multiprocessors, and so may allow fewer.
        """
        if not self.is_hopper:
            return 1
        config, function = cu.CUlaunchConfig(), self.function(kernel)
        config.gridDimX, config.gridDimY, config.gridDimZ = _LARGEST_CLUSTER, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
        config.hStream = cu.CUstream(stream)
        with self.current():
            possible = checked(cu.cuOccupancyMaxPotentialClusterSize(function, config))
        return min(_LARGEST_CLUSTER, 1 << max(possible, 1).bit_length() - 1)


@functools.cache
def gpu_count() -> int:
    with requirements.explained():
        checked(cu.cuInit(0))
        return checked(cu.cuDeviceGetCount())


@functools.cache
def gpu_numbered(number: int) -> Gpu:
    if number >= gpu_count():
        raise ValueError(f"device is 'cuda:{number}'; expected a GPU number below {gpu_count()}")
    return Gpu(number)
