"""Load machine code onto a GPU, and launch it with as little Python as possible."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from cuda.bindings import driver as cu

from numbakern.runtime.cuda.driver import Gpu, checked, failure, outside_capture
from numbakern.runtime.cuda.packing import packer, partial_packer

if TYPE_CHECKING:
    from numbakern.runtime.cuda.kernel import CudaKernel

_MOST_PARAMETER_BYTES = 4096
_LARGEST_CLUSTER = 16


class _ParameterBuffer(threading.local):
    """The driver's `extra` list, which points to a size and the packed parameters behind it."""

    def __init__(self) -> None:
        self.bytes = ctypes.create_string_buffer(8 + _MOST_PARAMETER_BYTES)
        start = ctypes.addressof(self.bytes)
        pointer_follows, size_follows, end = 1, 2, 0
        self._extra = (ctypes.c_uint64 * 5)(pointer_follows, start + 8, size_follows, start, end)
        self.extra = ctypes.addressof(self._extra)


_buffer = _ParameterBuffer()


@functools.lru_cache(maxsize=1024)
def _configuration(stream: int, blocks: int, threads: int, cluster: int, overlaps: bool) -> Any:
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.hStream = cu.CUstream(stream)
    attributes, ids = [], cu.CUlaunchAttributeID
    if overlaps:
        early_start = cu.CUlaunchAttribute()
        early_start.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early_start.value.programmaticStreamSerializationAllowed = 1
        attributes.append(early_start)
    if cluster > 1:
        grouping = cu.CUlaunchAttribute()
        grouping.id = ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = grouping.value.clusterDim
        size.x, size.y, size.z = cluster, 1, 1
        attributes.append(grouping)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class Launcher:
    """One kernel on one GPU, whose context must be current."""

    def __init__(self, kernel: CudaKernel, gpu: Gpu) -> None:
        entry, cubin = kernel.code(gpu.features, gpu.capability)
        with outside_capture():
            module = checked(cu.cuModuleLoadData(cubin))
            self._function = checked(cu.cuModuleGetFunction(module, entry))
        self._pack = packer(kernel.parameters)
        self._parameters = kernel.parameters
        self._threads, self._is_hopper = kernel.threads, gpu.is_hopper

    @functools.cached_property
    def largest_cluster(self) -> int:
        """The most blocks that can form a cluster: a power of two, and 1 before Hopper."""
        if not self._is_hopper:
            return 1
        allow = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        checked(cu.cuFuncSetAttribute(self._function, allow, 1))
        config = _configuration(0, _LARGEST_CLUSTER, self._threads, 1, False)
        possible = checked(cu.cuOccupancyMaxPotentialClusterSize(self._function, config))
        return min(_LARGEST_CLUSTER, 1 << max(possible, 1).bit_length() - 1)

    def _launch_packed(self, stream: int, blocks: int, threads: int, cluster: int) -> None:
        config = _configuration(stream, blocks, threads, cluster, self._is_hopper)
        if status := cu.cuLaunchKernelEx(config, self._function, 0, _buffer.extra)[0]:
            raise failure(status)

    def launch(
        self, stream: int, blocks: int, threads: int, cluster: int, arguments: tuple[Any, ...]
    ) -> None:
        self._pack(_buffer.bytes, arguments)
        self._launch_packed(stream, blocks, threads, cluster)

    def bind(
        self, blocks: int, threads: int, cluster: int, arguments_for: Callable[..., tuple[Any, ...]]
    ) -> Callable[..., None]:
        """Make ``launch(place, *changing)``, which is quicker. See `partial_packer`."""
        pack = partial_packer(self._parameters, arguments_for)

        def launch(place: Any, *changing: Any) -> None:
            pack(_buffer.bytes, *changing)
            self._launch_packed(place.stream, blocks, threads, cluster)

        return launch

    def bind_with(
        self, later: Sequence[Launcher], arguments_for: Callable[..., tuple[Any, ...]]
    ) -> Callable[..., None]:
        """Make ``launch(stream, blocks, changing)``, which also queues the `later` kernels.

        They all have the same parameters, which are packed once. `blocks` has a number for each.
        """
        pack, launchers = partial_packer(self._parameters, arguments_for), (self, *later)

        def launch(stream: int, blocks: tuple[int, ...], changing: tuple[Any, ...]) -> None:
            pack(_buffer.bytes, *changing)
            for number, launcher in enumerate(launchers):
                if blocks[number]:
                    launcher._launch_packed(stream, blocks[number], launcher._threads, 1)

        return launch
