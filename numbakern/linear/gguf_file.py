"""GGUF files, read through the `gguf` package."""

from __future__ import annotations

import math
import os
import re
import struct
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from numbakern.linear.api import dequantize
from numbakern.linear.format import Format
from numbakern.linear.ggml_types import PLAIN, format_of
from numbakern.linear.matrix import QuantizedMatrix
from numbakern.runtime.dispatch import place_named
from numbakern.runtime.dtypes import UINT8

_HEADER = struct.Struct("<4sIQQ")
_PART_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf")


def _check_header(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer; fetch the file with 'git lfs pull'")
    if not b"GGUF".startswith(start[:4]):
        raise ValueError(
            f"{path} is not a GGUF file: it starts with {start[:4]!r}; expected b'GGUF'"
        )
    if len(start) < _HEADER.size:
        raise ValueError(f"{path} is truncated: it has {len(start)} bytes")
    _, version, tensors, entries = _HEADER.unpack_from(start)
    if version and version & 0xFFFF == 0:
        raise ValueError(f"{path} is big-endian; expected a little-endian GGUF file")
    if version not in (2, 3):
        raise ValueError(f"{path} has GGUF version {version}; expected 2 or 3")
    if 8 * (tensors + entries) > path.stat().st_size:
        raise ValueError(
            f"{path} is truncated or damaged: it claims {tensors} tensors and {entries} entries"
        )


def _read_part(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """One file's metadata and tensors. The tensors' bytes are mapped, not read."""
    from gguf import GGUFReader

    class BoundedReader(GGUFReader):
        """The package reads nothing past the end of a file, and carries on regardless."""

        def _get(self, offset: Any, dtype: Any, count: Any = 1, override_order: Any = None) -> Any:
            if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
                raise EOFError(f"it ends at byte {len(self.data)}, before its contents do")
            return super()._get(offset, dtype, count, override_order)

    _check_header(path)
    try:
        reader = BoundedReader(path)
        fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
        metadata = {key: field.contents() for key, field in fields.items()}
    except EOFError as error:
        raise ValueError(f"{path} is truncated: {error}") from None
    except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    return metadata, {tensor.name: tensor for tensor in reader.tensors}


def _all_parts(path: Path, count: int) -> Iterator[Path]:
    named = _PART_NAME.fullmatch(path.name)
    if not named:
        raise ValueError(
            f"{path} is one of {count} parts; expected a name like x-00001-of-{count:05}.gguf"
        )
    for number in range(1, count + 1):
        yield path.with_name(f"{named[1]}-{number:05}-of-{count:05}.gguf")


class GgufModel(Mapping[str, Any]):
    """A file's tensors by name, and its `metadata`.

    A 2-D tensor is a `QuantizedMatrix`, a 1-D one an array, and a 3-D one a tuple of matrices. Each
    is built, and moved to the device, when it is first asked for.
    """

    def __init__(self, metadata: dict[str, Any], tensors: dict[str, Any], device: str) -> None:
        self.metadata = metadata
        self._tensors, self._device = tensors, device
        self._built: dict[str, Any] = {}
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Any:
        with self._lock:
            if name not in self._built:
                self._built[name] = self._build(self._tensors[name])
            return self._built[name]

    def _build(self, tensor: Any) -> Any:
        try:
            format_ = format_of(tensor.tensor_type)
        except ValueError as error:
            raise ValueError(f"tensor {tensor.name!r} cannot be loaded: {error}") from None
        columns, *outer = map(int, tensor.shape)  # GGUF lists the innermost size first
        row_bytes = columns // format_.block_weights * format_.block_bytes
        data = np.asarray(tensor.data).reshape(-1).view(UINT8)
        if not outer:
            return self._vector(data, format_)
        if math.prod(outer[2:]) != 1:
            raise ValueError(
                f"tensor {tensor.name!r} has {len(outer) + 1} dimensions; expected 3 at most"
            )
        stack = data.reshape(math.prod(outer[1:]), outer[0], row_bytes)
        matrices = tuple(QuantizedMatrix(rows, format_.name).to(self._device) for rows in stack)
        return matrices if outer[1:] else matrices[0]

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
    place = place_named(device)
    metadata, tensors = given = _read_part(Path(path))
    count = metadata.get("split.count", 1)
    if isinstance(count, int) and count > 1:
        metadata, tensors = {}, {}
        for part in _all_parts(Path(path), count):
            more_metadata, more_tensors = given if part == Path(path) else _read_part(part)
            metadata, tensors = more_metadata | metadata, tensors | more_tensors
    return GgufModel(metadata, tensors, place.device)
