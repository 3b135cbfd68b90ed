"""Reading the header of one GGUF file.

The `gguf` package's reader takes seconds over a vocabulary, and refuses a whole file for one type
that it does not know.
"""

from __future__ import annotations

import itertools
import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numbakern.gguf.metadata import ARRAY, DEEPEST_ARRAY, NUMBERS, STRING, with_kind
from numbakern.linear.formats.ggml import block_of
from numbakern.runtime import lang as nl

_LENGTH = struct.Struct("<Q")
#: ggml computes on 4 dimensions, but files also hold such things as 5-D convolution kernels.
MOST_DIMENSIONS = 16
USUAL_ALIGNMENT = 32
#: No bytes bound the other sizes of an empty tensor. Beyond this product, they are damage.
_LARGEST_EMPTY = 1 << 36


class Tensor(NamedTuple):
    name: str
    ggml_id: int
    #: Outermost size first, which is the reverse of the file's order.
    shape: tuple[int, ...]
    start: int

    @property
    def nbytes(self) -> int:
        """0 for a type of unknown size."""
        weights, size = block_of(self.ggml_id)
        return math.prod(self.shape) // weights * size


class _Reader:
    """A position in a file's bytes. No count is believed before it is known to fit in them."""

    def __init__(self, path: Path, data: Any, at: int) -> None:
        self._path, self._data, self._size, self.at = path, data, len(data), at

    def damaged(self, cause: str) -> ValueError:
        return ValueError(f"{self._path} is damaged: {cause}")

    def require(self, end: int, what: str) -> None:
        if end > self._size:
            raise ValueError(
                f"{self._path} is truncated or damaged: it has {self._size} bytes, "
                f"and {what} would need {end}"
            )

    def _take(self, count: int) -> bytes:
        start, self.at = self.at, self.at + count
        self.require(self.at, "its header")
        return self._data[start : self.at]

    def numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self._take(struct.calcsize(f"<{codes}")))

    def string(self) -> str:
        """Some vocabularies hold pieces of characters, which stay as surrogate escapes."""
        (length,) = _LENGTH.unpack(self._take(_LENGTH.size))
        return self._take(length).decode(errors="surrogateescape")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in NUMBERS:
            return with_kind(self.numbers(NUMBERS[kind])[0], kind)
        if kind == STRING:
            return self.string()
        if kind != ARRAY:
            raise self.damaged(f"its metadata has a value of the unknown type {kind}")
        if depth == DEEPEST_ARRAY:
            raise self.damaged(f"its metadata has arrays over {depth} deep")
        kind, count = self.numbers("IQ")
        if kind in NUMBERS:
            dtype = np.dtype(f"<{NUMBERS[kind]}")
            values = np.frombuffer(self._take(count * dtype.itemsize), dtype)
            return with_kind(values.tolist(), kind)
        if kind not in (STRING, ARRAY):
            raise self.damaged(f"its metadata has an array of the unknown type {kind}")
        self.require(self.at + _LENGTH.size * count, f"an array of {count} values")
        return with_kind([self.value(kind, depth + 1) for _ in range(count)], kind)

    def tensor(self) -> Tensor:
        name, (dimensions,) = self.string(), self.numbers("I")
        if dimensions > MOST_DIMENSIONS:
            raise self.damaged(f"tensor {name!r} has {dimensions} dimensions")
        *sizes, ggml_id, offset = self.numbers("Q" * dimensions + "IQ")
        return Tensor(name, ggml_id, tuple(reversed(sizes)) or (1,), offset)


def check_start(path: Path, start: bytes) -> None:
    """Name what a file is, from its first 64 bytes, unless it is GGUF that can be read."""
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer; fetch the file with 'git lfs pull'")
    if not b"GGUF".startswith(start[:4]):
        raise ValueError(
            f"{path} is not a GGUF file: it starts with {start[:4]!r}; expected b'GGUF'"
        )
    (version,) = _Reader(path, start, 4).numbers("I")
    if version and version & 0xFFFF == 0:
        raise ValueError(f"{path} is big-endian; expected a little-endian GGUF file")
    if version not in (2, 3):
        raise ValueError(f"{path} has GGUF version {version}; expected 2 or 3")


def _check_extent(reader: _Reader, tensor: Tensor) -> None:
    weights, _ = block_of(tensor.ggml_id)
    if tensor.shape[-1] % weights:
        raise reader.damaged(
            f"tensor {tensor.name!r} has rows of {tensor.shape[-1]}; "
            f"expected a multiple of {weights}"
        )
    if all(tensor.shape):
        reader.require(tensor.start + tensor.nbytes, f"tensor {tensor.name!r}")
    elif (claimed := math.prod(filter(None, tensor.shape))) > _LARGEST_EMPTY:
        reader.require(claimed, f"tensor {tensor.name!r}")


def _check_disjoint(reader: _Reader, tensors: list[Tensor]) -> None:
    filled = sorted((tensor for tensor in tensors if all(tensor.shape)), key=lambda t: t.start)
    for first, second in itertools.pairwise(filled):
        end = first.start + max(first.nbytes, 1)  # of an unknown type, only the start is known
        if second.start < end:
            raise reader.damaged(
                f"tensor {second.name!r} starts at byte {second.start} and overlaps "
                f"{first.name!r}; expected it at {end} or later"
            )


def read_header(path: Path, data: Any) -> tuple[dict[str, Any], list[Tensor]]:
    """The metadata and tensors in `data`, whose start has passed `check_start`."""
    reader, metadata = _Reader(path, data, 8), {}
    tensor_count, entry_count = reader.numbers("QQ")
    claim = f"{tensor_count} tensors and {entry_count} entries"
    reader.require(_LENGTH.size * (tensor_count + entry_count), claim)
    for _ in range(entry_count):
        key = reader.string()
        if key in metadata:
            raise reader.damaged(f"its metadata has {key!r} twice")
        metadata[key] = reader.value(*reader.numbers("I"))
    tensors = [reader.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", USUAL_ALIGNMENT)
    is_integer = isinstance(alignment, int) and not isinstance(alignment, bool)
    if not is_integer or alignment < 1 or alignment & alignment - 1:
        raise reader.damaged(f"its alignment is {alignment!r}; expected a power of two")
    for tensor in tensors:
        if tensor.start % alignment:
            raise reader.damaged(
                f"tensor {tensor.name!r} has the misaligned offset {tensor.start}; "
                f"expected a multiple of {alignment}"
            )
    first = nl.ceil_div(reader.at, alignment) * alignment
    tensors = [tensor._replace(start=first + tensor.start) for tensor in tensors]
    for tensor in tensors:
        _check_extent(reader, tensor)
    _check_disjoint(reader, tensors)
    return metadata, tensors
