"""GGUF files as mappings from names to matrices."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import weakref
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from pathlib import Path
from typing import Any

import numpy as np

from numbakern.gguf.header import Tensor
from numbakern.gguf.parts import Part, Stamp, map_parts
from numbakern.linear import QuantizedMatrix, dequantize
from numbakern.linear.formats.ggml import DTYPES, PLAIN, format_of
from numbakern.runtime.dtypes import FLOAT32, UINT8
from numbakern.runtime.host.dispatch import context_on
from numbakern.runtime.host.locks import fork_safe_lock
from numbakern.runtime.host.progress import with_progress


def _drop_pages(data: mmap.mmap, start: int, size: int) -> None:
    with contextlib.suppress(OSError):  # locked memory refuses
        data.madvise(mmap.MADV_DONTNEED, start & -mmap.PAGESIZE, size + start % mmap.PAGESIZE)


def _lend(data: mmap.mmap, start: int, size: int) -> np.ndarray:
    """Bytes that leave this process's memory once a matrix has repacked them and let go."""
    lent = np.frombuffer(data, UINT8, size, start)
    if size and hasattr(mmap, "MADV_DONTNEED"):
        weakref.finalize(lent, _drop_pages, data, start, size).atexit = False
    return lent


def _is_weights(tensor: Tensor) -> bool:
    """Whether it is a matrix, or a stack of them."""
    if len(tensor.shape) == 1 or not all(tensor.shape):
        return False
    if tensor.ggml_id in DTYPES:
        return DTYPES[tensor.ggml_id] in PLAIN.values() and len(tensor.shape) <= 3
    return math.prod(tensor.shape[:-3]) == 1  # some writers pad every shape with ones


def _read_array(tensor: Tensor, data: mmap.mmap) -> np.ndarray:
    """A copy, which later changes to the file do not reach. Quantized values become float32."""
    if not all(tensor.shape):
        return np.empty(tensor.shape, DTYPES.get(tensor.ggml_id, FLOAT32))
    stored = _lend(data, tensor.start, tensor.nbytes)
    if tensor.ggml_id in DTYPES:
        return stored.copy().view(DTYPES[tensor.ggml_id]).reshape(tensor.shape)
    rows = stored.reshape(math.prod(tensor.shape[:-1]), -1)
    return dequantize(QuantizedMatrix(rows, tensor.ggml_id)).reshape(tensor.shape)


class _Items(ItemsView[str, Any]):
    _mapping: GgufModel

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((name, self._mapping[name]) for name in with_progress(self._mapping, "Loading"))


class _Values(ValuesView[Any]):
    _mapping: GgufModel

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self._mapping.items())


class GgufModel(Mapping[str, Any]):
    """A file's tensors by name, and its `metadata`.

    2-D weights are a `QuantizedMatrix`, and 3-D ones a tuple of matrices. Any other tensor is an
    array. Each is built, and moved to the device, when it is first asked for.

    A pickle holds the file's path and the device, and refuses to load once the file has changed.
    """

    def __init__(self, parts: list[Part], device: str) -> None:
        self.metadata: dict[str, Any] = {}
        self._tensors: dict[str, tuple[Tensor, mmap.mmap]] = {}
        homes: dict[str, Path] = {}
        for part in parts:
            for key, value in part.metadata.items():
                self.metadata.setdefault(key, value)
            for tensor in part.tensors:
                if first := homes.get(tensor.name):
                    cause = "is damaged" if first == part.path else f"does not go with {first}"
                    raise ValueError(
                        f"{part.path} {cause}: the model has tensor {tensor.name!r} twice"
                    )
                self._tensors[tensor.name], homes[tensor.name] = (tensor, part.data), part.path
        self._stamps, self._device = {part.path: part.stamp for part in parts}, device
        self._built: dict[str, Any] = {}
        self._lock = fork_safe_lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_unchanged, (self._stamps, self._device)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Any:
        with self._lock:
            if name not in self._built:
                self._built[name] = self._build(*self._tensors[name])
            return self._built[name]

    def items(self) -> ItemsView[str, Any]:
        return _Items(self)

    def values(self) -> ValuesView[Any]:
        return _Values(self)

    def _build(self, tensor: Tensor, data: mmap.mmap) -> Any:
        if tensor.ggml_id not in DTYPES:
            try:
                format_of(tensor.ggml_id)
            except ValueError as error:
                raise ValueError(f"tensor {tensor.name!r} cannot be loaded: {error}") from None
        if not _is_weights(tensor):
            values = _read_array(tensor, data)
            with context_on(self._device) as context:
                return context.result(context.upload(values))
        count, rows = math.prod(tensor.shape[:-2]), tensor.shape[-2]
        size = tensor.nbytes // count

        def matrix(number: int) -> QuantizedMatrix:
            stored = _lend(data, tensor.start + number * size, size).reshape(rows, -1)
            return QuantizedMatrix(stored, tensor.ggml_id).to(self._device)

        if len(tensor.shape) == 2:
            return matrix(0)
        return tuple(map(matrix, with_progress(range(count), f"Loading {tensor.name}")))


def _load_unchanged(stamps: dict[Path, Stamp], device: str) -> GgufModel:
    for path, stamp in stamps.items():
        if (found := Stamp.of(path)) != stamp:
            raise ValueError(
                f"{path} has changed since the pickled model loaded it: it has {found}; "
                f"expected {stamp}. Call load_gguf for the new file"
            )
    return load_gguf(next(iter(stamps)), device)


def load_gguf(path: str | os.PathLike[str], device: Any = "cpu") -> GgufModel:
    """Map a GGUF file, or all the parts of a split one given any part.

    A file that is truncated, damaged, big-endian, not GGUF or the wrong part raises `ValueError`.
    So does asking for a tensor whose type has no kernel; the other tensors still load.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path is of type {type(path).__name__}; expected a file's path")
    context = context_on(device)
    return GgufModel(map_parts(Path(path)), context.device)
