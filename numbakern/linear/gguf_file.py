"""GGUF files as mappings from names to matrices."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import re
import weakref
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numbakern.linear.api import dequantize
from numbakern.linear.format import Format
from numbakern.linear.ggml_types import PLAIN, format_of
from numbakern.linear.gguf_header import Tensor, check_start, read_header
from numbakern.linear.matrix import QuantizedMatrix
from numbakern.runtime.dispatch import place_named
from numbakern.runtime.dtypes import UINT8
from numbakern.runtime.locks import fork_safe_lock
from numbakern.runtime.progress import with_progress

_PART_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf")


class _Part(NamedTuple):
    data: mmap.mmap
    metadata: dict[str, Any]
    tensors: list[Tensor]


def _map_part(path: Path) -> _Part:
    with path.open("rb") as file:
        check_start(path, file.read(64))
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return _Part(data, *read_header(path, data))


def _all_parts(path: Path, count: int) -> Iterator[Path]:
    named = _PART_NAME.fullmatch(path.name)
    if not named:
        raise ValueError(
            f"{path} is one of {count} parts; expected a name like x-00001-of-{count:05}.gguf"
        )
    for number in range(1, count + 1):
        yield path.with_name(f"{named[1]}-{number:05}-of-{count:05}.gguf")


def _drop_pages(data: mmap.mmap, start: int, size: int) -> None:
    with contextlib.suppress(OSError):  # locked memory refuses
        data.madvise(mmap.MADV_DONTNEED, start & -mmap.PAGESIZE, size + start % mmap.PAGESIZE)


def _lend(data: mmap.mmap, start: int, size: int) -> np.ndarray:
    """Bytes that leave this process's memory once a matrix has repacked them and let go."""
    lent = np.frombuffer(data, UINT8, size, start)
    if size and hasattr(mmap, "MADV_DONTNEED"):
        weakref.finalize(lent, _drop_pages, data, start, size).atexit = False
    return lent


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

    A 2-D tensor is a `QuantizedMatrix`, a 1-D one an array, and a 3-D one a tuple of matrices. Each
    is built, and moved to the device, when it is first asked for.
    """

    def __init__(
        self, metadata: dict[str, Any], tensors: dict[str, tuple[Tensor, mmap.mmap]], device: str
    ) -> None:
        self.metadata = metadata
        self._tensors, self._device = tensors, device
        self._built: dict[str, Any] = {}
        self._lock = fork_safe_lock()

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
        try:
            format_ = format_of(tensor.ggml_id)
        except ValueError as error:
            raise ValueError(f"tensor {tensor.name!r} cannot be loaded: {error}") from None
        *outer, columns = tensor.shape
        row_bytes = format_.row_bytes(columns)
        if not outer:
            return self._vector(_lend(data, tensor.start, row_bytes), format_)
        if math.prod(outer[:-2]) != 1:
            raise ValueError(
                f"tensor {tensor.name!r} has {len(tensor.shape)} dimensions; expected 3 at most"
            )

        def matrix(number: int) -> QuantizedMatrix:
            size = outer[-1] * row_bytes
            rows = _lend(data, tensor.start + number * size, size).reshape(outer[-1], row_bytes)
            return QuantizedMatrix(rows, format_.name).to(self._device)

        if len(outer) == 1:
            return matrix(0)
        return tuple(map(matrix, with_progress(range(outer[-2]), f"Loading {tensor.name}")))

    def _vector(self, data: np.ndarray, format_: Format) -> Any:
        if format_ in PLAIN:
            values = data.view(PLAIN[format_])
        else:
            values = dequantize(QuantizedMatrix(data[None], format_.name))[0]
        with place_named(self._device) as place:
            return place.upload(values)


def load_gguf(path: str | os.PathLike[str], device: Any = "cpu") -> GgufModel:
    """Map a GGUF file, or all the parts of a split one given any part.

    A file that is truncated, damaged, big-endian or not GGUF raises `ValueError`. So does asking
    for a tensor whose type has no kernel; the other tensors still load.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path is of type {type(path).__name__}; expected a file's path")
    place, path = place_named(device), Path(path)
    given = _map_part(path)
    parts, count = [given], given.metadata.get("split.count", 1)
    if isinstance(count, int) and count > 1:
        parts = [given if part == path else _map_part(part) for part in _all_parts(path, count)]
    metadata: dict[str, Any] = {}
    tensors = {}
    for part in parts:
        metadata |= {key: value for key, value in part.metadata.items() if key not in metadata}
        for tensor in part.tensors:
            if tensor.name in tensors:
                raise ValueError(f"{path} is damaged: it has tensor {tensor.name!r} twice")
            tensors[tensor.name] = tensor, part.data
    return GgufModel(metadata, tensors, place.device)
