"""Calls that run on the CPU."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from numbakern.runtime.array_kinds import dtype_of_tensor, is_on_gpu, is_torch, wrong_device
from numbakern.runtime.dtypes import BFLOAT16, UINT8
from numbakern.runtime.place import ALIGNMENT, Array, Native, Place, piece_starts


class CpuPlace(Place):
    """Results are NumPy arrays."""

    device, is_gpu = "cpu", False

    def view(self, name: str, value: Array) -> Native:
        if type(value) is np.ndarray:
            return value
        if is_on_gpu(name, value):
            raise wrong_device(name, "a GPU", self.device)
        if is_torch(value):
            tensor = value.detach().resolve_neg()
            if dtype_of_tensor(name, tensor) == BFLOAT16:  # which torch will not hand to NumPy
                return tensor.view(sys.modules["torch"].uint16).numpy().view(BFLOAT16)
            return tensor.numpy()
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array; expected a plain one")
        return np.asarray(value) if isinstance(value, np.ndarray) else np.from_dlpack(value)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Native:
        return np.empty(shape, dtype)

    def aligned_bytes(self, count: int) -> Native:
        padded = np.empty(count + ALIGNMENT, UINT8)
        start = -self.address(padded) % ALIGNMENT
        return padded[start : start + count]

    def scratch(self, *sizes: int) -> list[Any]:
        *starts, total = piece_starts(sizes)
        whole = np.empty(total, UINT8)
        return [whole[start:] for start in starts]

    def address(self, array: Native) -> int:
        return array.ctypes.data

    def copy(self, target: Native, source: Native) -> None:
        with np.errstate(over="ignore", invalid="ignore"):  # values never raise, as on a GPU
            np.copyto(target, source, casting="unsafe")

    def fill_bytes(self, array: Native, byte: int) -> None:
        array.reshape(-1).view(UINT8).fill(byte)

    def upload(self, array: np.ndarray) -> Native:
        return array

    def download(self, array: Native) -> np.ndarray:
        return array

    def is_dense(self, array: Native) -> bool:
        flags = array.flags
        return flags.c_contiguous and flags.aligned

    def is_ready(self, value: Array) -> bool:
        return type(value) is np.ndarray and value.flags.carray

    def is_writable(self, value: Array, array: Native) -> bool:
        return array.flags.writeable

    def overlap(self, a: Native, b: Native) -> bool:
        return np.may_share_memory(a, b)


class TorchCpuPlace(CpuPlace):
    """Results are torch tensors."""

    def result(self, array: Native) -> Array:
        torch = sys.modules["torch"]
        if array.dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)
        return torch.from_numpy(array)


HOST, TORCH_HOST = CpuPlace(), TorchCpuPlace()
