"""Writing a GGUF file, one piece of a tensor at a time.

The `gguf` package's writer needs every tensor's size before the first one's bytes, or else a copy
of them all in the temporary folder. It also cannot write an empty list or keep a nested one's type.
"""

from __future__ import annotations

import collections
import numbers
import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from numbakern.gguf.header import MOST_DIMENSIONS, USUAL_ALIGNMENT, Tensor
from numbakern.gguf.metadata import pack_entry, pack_string
from numbakern.linear import QuantizedExperts, QuantizedMatrix
from numbakern.linear.formats.ggml import DTYPES, format_of
from numbakern.runtime.dtypes import UINT8
from numbakern.runtime.host.checks import check_dtype
from numbakern.runtime.host.dispatch import context_of
from numbakern.runtime.host.files import replacing
from numbakern.runtime.host.progress import with_progress

#: The most that is held at a time, where a tensor can be divided.
PIECE_BYTES = 1 << 24
_VERSION, _LARGEST_ALIGNMENT = 3, 1 << 31
_IDS = {dtype: ggml_id for ggml_id, dtype in DTYPES.items()}
#: They describe the files that a model came in, and would make a whole file look like a part.
_SPLIT_KEYS = "split.no", "split.count", "split.tensors.count"


class Source(NamedTuple):
    """A tensor to write, whose `start` is still unknown, and its bytes, made when asked for."""

    tensor: Tensor
    pieces: Iterable[np.ndarray]


def _on_host(name: str, value: Any) -> np.ndarray:
    with context_of(name, value) as context:
        return context.download(context.view(name, value))


def _array_bytes(name: str, value: Any, dtype: np.dtype) -> Iterator[np.ndarray]:
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    array, count = _on_host(name, value), PIECE_BYTES // dtype.itemsize
    for piece in np.nditer(array, flags, op_dtypes=[dtype], order="C", buffersize=count):
        yield np.ascontiguousarray(piece).view(UINT8)


def source_of(name: Any, value: Any) -> Source:
    if not isinstance(name, str):
        raise TypeError(f"tensors has the name {name!r}; expected a string")
    argument = f"tensors[{name!r}]"
    if isinstance(value, (QuantizedMatrix, QuantizedExperts)):
        matrices = [value] if isinstance(value, QuantizedMatrix) else value
        pieces = (_on_host(argument, matrix.to_ggml()) for matrix in matrices)
        return Source(Tensor(name, format_of(value.qtype).ggml_id, value.shape, 0), pieces)
    with context_of(argument, value) as context:
        array = context.view(argument, value)
    dtype = check_dtype(argument, array.dtype, list(_IDS))
    if array.ndim > MOST_DIMENSIONS:
        raise ValueError(f"{argument} has {array.ndim} axes; expected {MOST_DIMENSIONS} at most")
    tensor = Tensor(name, _IDS[dtype], array.shape or (1,), 0)
    return Source(tensor, _array_bytes(argument, value, dtype))


def _alignment_in(metadata: Mapping[str, Any]) -> int:
    found = metadata.get("general.alignment", USUAL_ALIGNMENT)
    is_integer = isinstance(found, numbers.Integral) and not isinstance(found, bool)
    if not is_integer or not 0 < found <= _LARGEST_ALIGNMENT or found & found - 1:
        raise ValueError(f"metadata['general.alignment'] is {found!r}; expected a power of two")
    return int(found)


def _header(entries: list[bytes], tensors: list[Tensor], alignment: int) -> bytes:
    for name, count in collections.Counter(tensor.name for tensor in tensors).most_common(1):
        if count > 1:
            raise ValueError(f"tensors has the name {name!r} twice; expected each once")
    fields = [b"GGUF", struct.pack("<IQQ", _VERSION, len(tensors), len(entries)), *entries]
    for name, ggml_id, shape, start in tensors:
        layout = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], ggml_id, start)
        fields += [pack_string(name), layout]
    header = b"".join(fields)
    return header + bytes(-len(header) % alignment)


def _move_up(file: BinaryIO, size: int, distance: int) -> None:
    """Move the first `size` bytes, from their end, so that the file needs no room for a copy."""
    for start in with_progress(range(0, size, PIECE_BYTES)[::-1], "Finishing"):
        file.seek(start)
        piece = file.read(min(PIECE_BYTES, size - start))
        file.seek(start + distance)
        file.write(piece)


def write_file(path: Path, sources: Iterable[Source], metadata: Mapping[str, Any]) -> None:
    """Only a list of `sources` tells the header's size ahead. Others' bytes make way at the end."""
    alignment = _alignment_in(metadata)
    if "general.alignment" in metadata:  # ggml reads no other type
        metadata = {**metadata, "general.alignment": alignment}
    entries = [pack_entry(key, value) for key, value in metadata.items() if key not in _SPLIT_KEYS]
    first, tensors = 0, []
    if isinstance(sources, list):
        first = len(_header(entries, [source.tensor for source in sources], alignment))
        sources = with_progress(sources, "Saving")
    with replacing(path) as draft, draft.open("wb+") as file:
        file.seek(first)
        for source in sources:
            tensors.append(source.tensor._replace(start=file.tell() - first))
            file.writelines(source.pieces)  # type: ignore[arg-type]
            file.write(bytes(-file.tell() % alignment))
            del source  # before the caller makes the next one
        header = _header(entries, tensors, alignment)
        if not first:
            _move_up(file, file.tell(), len(header))
        file.seek(0)
        file.write(header)
