"""GGUF files as mappings from names to weights, and back."""

from __future__ import annotations

import itertools
import math
import mmap
import os
from collections.abc import ItemsView, Iterable, Iterator, Mapping, ValuesView
from pathlib import Path
from typing import Any

from numbakern.gguf.header import Tensor
from numbakern.gguf.importance import load_importance
from numbakern.gguf.mapped import lend, read_array
from numbakern.gguf.parts import Part, Stamp, check_path, map_parts
from numbakern.gguf.writing import PIECE_BYTES, Source, source_of, write_file
from numbakern.linear import QuantizedMatrix
from numbakern.linear.formats.ggml import DTYPES, PLAIN, format_of
from numbakern.linear.matrix import stack_of
from numbakern.runtime.host.dispatch import context_on
from numbakern.runtime.host.locks import fork_safe_lock
from numbakern.runtime.host.progress import with_progress

__all__ = ["GgufModel", "load_gguf", "load_importance", "save_gguf"]


def _is_weights(tensor: Tensor) -> bool:
    """Whether it is a matrix, or a stack of them."""
    if len(tensor.shape) == 1 or not all(tensor.shape):
        return False
    if tensor.ggml_id in DTYPES:
        return DTYPES[tensor.ggml_id] in PLAIN.values() and len(tensor.shape) <= 3
    return math.prod(tensor.shape[:-3]) == 1  # some writers pad every shape with ones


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

    2-D weights are a `QuantizedMatrix`, and 3-D ones a `QuantizedExperts`. Any other tensor is an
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
                self._built[name] = self.read(name)
            return self._built[name]

    def items(self) -> ItemsView[str, Any]:
        return _Items(self)

    def values(self) -> ValuesView[Any]:
        return _Values(self)

    def read(self, name: str) -> Any:
        """Build a tensor anew, and do not keep it: its memory is freed when the caller lets go."""
        tensor, data = self._tensors[name]
        if tensor.ggml_id not in DTYPES:
            try:
                format_of(tensor.ggml_id)
            except ValueError as error:
                raise ValueError(f"tensor {tensor.name!r} cannot be loaded: {error}") from None
        if not _is_weights(tensor):
            values = read_array(tensor, data)
            with context_on(self._device) as context:
                return context.result(context.upload(values))
        count, (rows, columns) = math.prod(tensor.shape[:-2]), tensor.shape[-2:]
        size, numbers = tensor.nbytes // count, with_progress(range(count), f"Loading {name}")
        matrices = (lend(data, tensor.start + n * size, size).reshape(rows, -1) for n in numbers)
        if len(tensor.shape) == 2:
            return QuantizedMatrix(next(matrices), tensor.ggml_id).to(self._device)
        return stack_of(matrices, (count, rows, columns), tensor.ggml_id, self._device)

    def _source(self, name: str) -> Source:
        """The file's own bytes, unless the caller has an array of them and may have changed it."""
        tensor, data = self._tensors[name]
        if name in self._built and not _is_weights(tensor):
            return source_of(name, self._built[name])
        if all(tensor.shape) and not tensor.nbytes:
            raise ValueError(f"tensor {name!r} cannot be saved: type {tensor.ggml_id} is unknown")
        end = tensor.start + tensor.nbytes
        starts = range(tensor.start, end, PIECE_BYTES)
        return Source(tensor, (lend(data, at, min(PIECE_BYTES, end - at)) for at in starts))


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
    path, context = check_path(path), context_on(device)
    return GgufModel(map_parts(path), context.device)


def _named(item: Any) -> tuple[Any, Any]:
    if not isinstance(item, (tuple, list)) or len(item) != 2:
        raise TypeError(f"tensors has a {type(item).__name__}; expected pairs (name, tensor)")
    return item[0], item[1]


def save_gguf(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any] | Iterable[tuple[str, Any]],
    metadata: Mapping[str, Any],
) -> None:
    """Write one GGUF file of matrices, stacks and arrays, which may be on any device.

    `tensors` is a mapping from names, or pairs ``(name, tensor)``. Each is written before the next
    is asked for, so a generator can save a model that is larger than memory.

    Any old file stays whole until the new one is, so `path` may be the file that is being read.
    """
    path = check_path(path)
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata is of type {type(metadata).__name__}; expected a mapping")
    if not isinstance(tensors, Iterable):
        raise TypeError(f"tensors is of type {type(tensors).__name__}; expected a mapping or pairs")
    if isinstance(tensors, GgufModel):
        return write_file(path, list(map(tensors._source, tensors)), metadata)
    pairs = tensors.items() if isinstance(tensors, Mapping) else map(_named, tensors)
    sources = itertools.starmap(source_of, pairs)
    write_file(path, list(sources) if isinstance(tensors, (dict, list)) else sources, metadata)
