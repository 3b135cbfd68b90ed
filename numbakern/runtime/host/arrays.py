"""Tell what kind of array a value is and where it lies, importing none of their libraries."""

from __future__ import annotations

import ctypes
import functools
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from numbakern.runtime.dtypes import BFLOAT16, INTEGERS
from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.dlpack import ON_GPU, ON_HOST, from_host_dlpack
from numbakern.runtime.host.tracing import fixed, pure, unguarded


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_cupy(value: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def is_on_gpu(name: str, value: Any) -> bool:
    """Whether the array `value` is on a CUDA device. Anything but an array raises."""
    if isinstance(value, np.ndarray):
        return False
    if is_torch(value):
        # A plan needs no guard for this: it asks for the data pointer, which only these have.
        if unguarded(value).layout != sys.modules["torch"].strided:
            raise TypeError(f"{name} is a {value.layout} tensor; expected a dense one")
        if value.is_cpu:
            return False
        if not value.is_cuda:
            raise ValueError(f"{name} is on {value.device}; expected the CPU or a CUDA GPU")
        return True
    if is_cupy(value):
        return True
    if hasattr(value, "__dlpack_device__"):
        kind = value.__dlpack_device__()[0]
        if kind not in ON_HOST + ON_GPU:
            raise ValueError(f"{name} is on DLPack device {kind}; expected the CPU or a CUDA GPU")
        return kind in ON_GPU
    if hasattr(value, "__cuda_array_interface__"):
        return True
    raise TypeError(
        f"{name} is of type {type(value).__name__}; expected a NumPy, CuPy, torch or DLPack array"
    )


def wrong_device(name: str, found: str, expected: str) -> ValueError:
    return ValueError(f"{name} is on {found}; expected {expected}, where this call runs")


@functools.cache
def _numpy_dtype(of_torch: Any) -> np.dtype:
    return np.dtype(str(of_torch).removeprefix("torch."))


def _dtype_of_tensor(name: str, tensor: Any) -> np.dtype:
    dtype = fixed(tensor.dtype)
    try:
        return _numpy_dtype(dtype)
    except TypeError:
        raise TypeError(f"{name} has dtype {dtype}; expected one that NumPy has") from None


def tensor_buffer(name: str, tensor: Any) -> Buffer:
    dtype = _dtype_of_tensor(name, tensor)
    if dtype not in INTEGERS and tensor.is_neg():  # the imaginary part of a conjugate
        tensor = tensor.resolve_neg()
    buffer = Buffer(tensor.data_ptr(), tuple(tensor.shape), dtype, tensor)
    if not buffer.address and buffer.size:
        raise TypeError(f"{name} is a tensor without memory; expected one that holds its values")
    if not tensor.is_contiguous():
        buffer.strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    return buffer


_read_word, _DATA_FIELD = ctypes.c_int64.from_address, object.__basicsize__


def address_of(array: np.ndarray) -> int:
    """NumPy's ABI puts the data pointer first. `array.ctypes.data` takes ten times as long."""
    return _read_word(id(array) + _DATA_FIELD).value


_traced_address_of = pure(address_of)


def numpy_buffer(array: np.ndarray) -> Buffer:
    strides = None if array.flags.c_contiguous else tuple(array.strides)
    address = _traced_address_of(array)
    return Buffer(address, tuple(array.shape), fixed(array.dtype), array, strides)


def numpy_at(address: int, shape: Any, dtype: np.dtype, strides: Any, owner: Any) -> np.ndarray:
    """Host memory as an array."""
    if not address:
        return np.empty(shape, dtype)
    layout = {"shape": shape, "strides": strides, "typestr": f"|V{dtype.itemsize}", "version": 3}
    interface = {**layout, "data": (address, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def as_numpy(name: str, value: Array) -> np.ndarray:
    """An argument in host memory as a NumPy array, without a copy."""
    if is_on_gpu(name, value):
        raise wrong_device(name, "a GPU", "cpu")
    if is_torch(value):
        tensor = value.detach().resolve_neg()
        if _dtype_of_tensor(name, tensor) == BFLOAT16:  # which torch will not hand to NumPy
            return tensor.view(sys.modules["torch"].uint16).numpy().view(BFLOAT16)
        return tensor.numpy()
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; expected a plain one")
    return value if isinstance(value, np.ndarray) else from_host_dlpack(value)
