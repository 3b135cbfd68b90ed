"""The CUDA driver: checked calls, and what is known of each GPU."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver as cu

from numbakern.runtime.checks import check_choice
from numbakern.runtime.cuda import requirements
from numbakern.runtime.cuda.requirements import OLDEST_CAPABILITY

#: The first capability with thread block clusters and overlapping launches.
HOPPER = (9, 0)
_FORMS = ("best", "portable")
#: Freed scratch memory up to this size stays in the pool for the next call.
_POOLED_BYTES = 256 << 20


def checked(answer: tuple[Any, ...]) -> Any:
    """The first value that a driver call returned, if the call succeeded."""
    if answer[0]:
        raise failure(answer[0])
    return answer[1] if len(answer) > 1 else None


def failure(status: Any) -> Exception:
    error = MemoryError if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
    return error(f"the CUDA driver reported {status.name}")


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    """Allow calls that a strict graph capture forbids, for work that is no part of the graph."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = checked(cu.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        checked(cu.cuThreadExchangeStreamCaptureMode(previous))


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
        if self.capability < OLDEST_CAPABILITY:
            raise requirements.CudaUnavailableError(
                f"{self.name} has compute capability {self.capability}; "
                f"expected {OLDEST_CAPABILITY} or later"
            )
        form = check_choice("NUMBAKERN_CUDA", os.environ.get("NUMBAKERN_CUDA") or "best", _FORMS)
        #: The capability whose instructions kernels use.
        self.features = self.capability if form == "best" else OLDEST_CAPABILITY
        self.is_hopper = self.features >= HOPPER
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.context = checked(cu.cuDevicePrimaryCtxRetain(handle))
        self.context_address = int(self.context)

    def blocks_for(self, items: int, per_block: int) -> int:
        """Blocks for a kernel that strides over `items`: no more than keep the GPU full."""
        return min(-(-items // per_block), 8 * self.multiprocessors)

    @functools.cached_property
    def pool(self) -> Any:
        """Stream-ordered memory for scratch. The default pool would let go of it at each wait."""
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.number
        pool = checked(cu.cuMemPoolCreate(properties))
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        checked(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(_POOLED_BYTES)))
        return pool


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


class Fence:
    """Marks a point in one stream, so that work on other streams can follow it.

    It does nothing during graph capture: a replay is for the caller to order.
    """

    def __init__(self) -> None:
        self._event = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self._destroy = cu.cuEventDestroy  # module globals may be gone when `__del__` runs

    def __del__(self) -> None:
        if hasattr(self, "_destroy"):
            self._destroy(self._event)

    def mark(self, stream: int) -> None:
        if not is_capturing(stream):
            checked(cu.cuEventRecord(self._event, stream))

    def hold_back(self, stream: int) -> None:
        """Make later work on `stream` wait for the mark. The host does not wait."""
        if not is_capturing(stream):
            checked(cu.cuStreamWaitEvent(stream, self._event, 0))

    def is_passed(self) -> bool:
        with outside_capture():
            return not cu.cuEventQuery(self._event)[0]

    def wait(self) -> None:
        with outside_capture():
            checked(cu.cuEventSynchronize(self._event))


def is_capturing(stream: int) -> bool:
    return stream != 0 and bool(checked(cu.cuStreamIsCapturing(stream)))


def is_pinned(host_address: int) -> bool:
    kind = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    return not cu.cuPointerGetAttribute(kind, host_address)[0]
