"""Load machine code onto a GPU, and launch it with as little Python as possible."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from typing import TYPE_CHECKING, Any

from cuda.bindings import driver as cu
from numba import types

from numbakern.runtime.cuda.driver import Gpu, checked, failure, outside_capture
from numbakern.runtime.language import PointerType, f32, i32, i64, u32, u64

if TYPE_CHECKING:
    from numbakern.runtime.cuda.kernel import CudaKernel

_STRUCT_CODES = {i32: "i", u32: "I", i64: "q", u64: "Q", f32: "f"}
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


def _flattened(parameters: tuple[Any, ...]) -> tuple[list[Any], list[slice]]:
    """Numba passes a tuple as its fields. Give those, and the steps that spread tuples in turn."""
    kinds, steps, at = list(parameters), [], 0
    while at < len(kinds):
        if isinstance(kinds[at], types.BaseTuple):
            steps.append(slice(at, at + 1))
            kinds[steps[-1]] = kinds[at]
        else:
            at += 1
    return kinds, steps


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
        leaves, self._spreads = _flattened(kernel.parameters)
        self._pointers = [at for at, kind in enumerate(leaves) if isinstance(kind, PointerType)]
        codes = ("Q" if isinstance(kind, PointerType) else _STRUCT_CODES[kind] for kind in leaves)
        self._layout = struct.Struct("@Q" + "".join(codes))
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

    def launch(
        self, stream: int, blocks: int, threads: int, cluster: int, arguments: tuple[Any, ...]
    ) -> None:
        flat = list(arguments)
        for step in self._spreads:
            flat[step] = flat[step.start]
        for at in self._pointers:
            if type(flat[at]) is not int:
                flat[at] = flat[at].data.ptr
        self._layout.pack_into(_buffer.bytes, 0, self._layout.size - 8, *flat)
        config = _configuration(stream, blocks, threads, cluster, self._is_hopper)
        if status := cu.cuLaunchKernelEx(config, self._function, 0, _buffer.extra)[0]:
            raise failure(status)
