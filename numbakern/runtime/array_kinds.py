"""Tell what kind of array a value is and where it lives, importing none of their libraries."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

_DLPACK_ON_HOST, _DLPACK_ON_GPU = (1, 3), (2, 13)  # plain and pinned; plain and managed


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_on_gpu(name: str, value: Any) -> bool:
    """Whether the array `value` is on a CUDA device. Anything but an array raises."""
    if isinstance(value, np.ndarray):
        return False
    if is_torch(value):
        if value.layout is not sys.modules["torch"].strided:
            raise TypeError(f"{name} is a {value.layout} tensor; expected a dense one")
        if not (value.is_cuda or value.is_cpu):
            raise ValueError(f"{name} is on {value.device}; expected the CPU or a CUDA GPU")
        return value.is_cuda
    if hasattr(value, "__dlpack_device__"):
        kind = value.__dlpack_device__()[0]
        if kind not in _DLPACK_ON_HOST + _DLPACK_ON_GPU:
            raise ValueError(f"{name} is on DLPack device {kind}; expected the CPU or a CUDA GPU")
        return kind in _DLPACK_ON_GPU
    if hasattr(value, "__cuda_array_interface__"):
        return True
    raise TypeError(
        f"{name} is of type {type(value).__name__}; expected a NumPy, CuPy, torch or DLPack array"
    )


def wrong_device(name: str, found: str, expected: str) -> ValueError:
    return ValueError(f"{name} is on {found}; expected {expected}, where this call runs")


def dtype_of_tensor(name: str, tensor: Any) -> np.dtype:
    try:
        return np.dtype(str(tensor.dtype).removeprefix("torch."))
    except TypeError:
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected one that NumPy has") from None
