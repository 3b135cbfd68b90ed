"""Table files: GGUF files that hold embedding tables, each with its name, row type and width.

docs/serving.md defines the format. Every later release must open a file of any version so far.
"""

from __future__ import annotations

import contextlib
import os
import struct
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from numbakern.cache.pages import is_mapped, read_ahead
from numbakern.cache.table import EmbeddingTable
from numbakern.runtime.host.checks import check_flag
from numbakern.runtime.host.files import replacing
from numbakern.runtime.host.progress import with_progress

_VERSION = 1
_ARCHITECTURE, _PREFIX = "numbakern", "numbakern.tables."
#: Each table starts on a page, so that rows of a power of two bytes straddle none.
_ALIGNMENT = 4096
_BYTES_AT_ONCE = 16 << 20
#: A GGUF file's magic, version and two counts come before its first entry.
_COUNTS_END = 24
_GGUF_STRING = 8
_FIRST_ENTRY = struct.pack(
    "<Q20sIQ9s", 20, b"general.architecture", _GGUF_STRING, 9, _ARCHITECTURE.encode()
)


def _check_path(path: Any) -> str:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path is of type {type(path).__name__}; expected a file's path")
    return os.fspath(path)


def check_named_tables(tables: Any) -> dict[str, EmbeddingTable]:
    expected = "expected a mapping from names to EmbeddingTable"
    if not isinstance(tables, Mapping):
        raise TypeError(f"tables is of type {type(tables).__name__}; {expected}")
    named = dict(tables)
    for name, table in named.items():
        if not isinstance(name, str) or not isinstance(table, EmbeddingTable):
            raise TypeError(f"tables maps {name!r} to a {type(table).__name__}; {expected}")
    return named


def save_tables(path: str | os.PathLike[str], tables: Mapping[str, EmbeddingTable]) -> None:
    """Write named tables to one file, a few megabytes at a time.

    The file takes the place of any old one only once it is whole.
    """
    import gguf

    path, tables = _check_path(path), check_named_tables(tables)
    mapped = {table for table in tables.values() if is_mapped(table.data)}
    pieces = [
        (table, slice(start, start + step))
        for table in tables.values()
        for step in [max(_BYTES_AT_ONCE // table.data.shape[1], 1)]
        for start in range(0, table.rows, step)
    ]
    with (
        replacing(path) as draft,
        contextlib.closing(gguf.GGUFWriter(draft, _ARCHITECTURE)) as writer,
    ):
        writer.add_custom_alignment(_ALIGNMENT)
        writer.add_uuid(str(uuid.uuid4()))
        writer.add_uint32(f"{_PREFIX}version", _VERSION)
        writer.add_uint32(f"{_PREFIX}count", len(tables))
        for number, (name, table) in enumerate(tables.items()):
            # `add_string` would leave out an empty name.
            writer.add_key_value(f"{_PREFIX}{number}.name", name, gguf.GGUFValueType.STRING)
            writer.add_string(f"{_PREFIX}{number}.row_type", table.row_type)
            writer.add_uint32(f"{_PREFIX}{number}.dim", table.dim)
            writer.add_tensor_info(f"table.{number}", table.data.shape, np.int8, table.data.size)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        (file,) = writer.fout
        for table, rows in with_progress(pieces, "Saving tables"):
            if rows.start == 0:
                writer.write_padding(file, file.tell())
            if table in mapped:
                read_ahead(table.data[rows])
            file.write(np.ascontiguousarray(table.data[rows]))
        writer.write_padding(file, file.tell())


def _check_start(path: str) -> None:
    """Refuse a foreign file before the library spends seconds on a model's vocabulary."""
    with open(path, "rb") as file:
        start = file.read(_COUNTS_END + len(_FIRST_ENTRY))
    expected = "expected one that save_tables wrote"
    if not b"GGUF".startswith(start[:4]):
        raise ValueError(f"{path} is not a table file: it starts with {start[:24]!r}; {expected}")
    if not _FIRST_ENTRY.startswith(start[_COUNTS_END:]):
        raise ValueError(f"{path} is not a table file, but another kind of GGUF file; {expected}")
    if len(start) < _COUNTS_END + len(_FIRST_ENTRY):
        raise ValueError(f"{path} is truncated: it has only {len(start)} bytes")


def _read_gguf(path: str, writable: bool) -> Any:
    import gguf

    class BoundedReader(gguf.GGUFReader):
        """The library's reader gets empty values past a file's end, for as long as a count says."""

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            end = int(offset) + int(count) * np.dtype(dtype).itemsize
            if end > self.data.size:
                raise ValueError(f"it has {self.data.size} bytes; expected at least {end}")
            return super()._get(offset, dtype, count, override_order)

    try:
        return BoundedReader(path, "r+" if writable else "r")
    except (ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None


def _entry(reader: Any, key: str, kind: type) -> Any:
    field = reader.get_field(key)
    if type(value := field and field.contents()) is not kind:
        raise ValueError(f"its entry {key} is {value!r}; expected a value of type {kind.__name__}")
    return value


class _TableFile:
    """A mapped file. Its tables' pickles share it, so that a worker opens the file once."""

    def __init__(self, path: str, writable: bool, expected_uuid: str | None = None) -> None:
        _check_start(path)
        self._path, self._writable = os.path.realpath(path), writable
        reader = _read_gguf(path, writable)
        try:
            version = _entry(reader, f"{_PREFIX}version", int)
            if version != _VERSION:
                raise ValueError(
                    f"it has version {version} of the format; expected {_VERSION}. "
                    "A later release of numbakern may read it"
                )
            self._uuid, self.contents = _entry(reader, "general.uuid", str), _contents_of(reader)
        except ValueError as error:
            raise ValueError(f"{path} cannot be read as a table file: {error}") from None
        if expected_uuid not in (None, self._uuid):
            raise ValueError(
                f"{path} has been replaced since the pickled table was loaded from it; "
                "expected the same file. Call load_tables for the new one"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return _TableFile, (self._path, self._writable, self._uuid)


def _contents_of(reader: Any) -> dict[str, tuple[np.ndarray, str, int]]:
    """Each table's data, row type and dim, by name."""
    count, contents, end = _entry(reader, f"{_PREFIX}count", int), {}, int(reader.data_offset)
    if count != len(reader.tensors):
        raise ValueError(f"it has {len(reader.tensors)} tensors; expected {count}")
    for number, tensor in enumerate(reader.tensors):
        name = _entry(reader, f"{_PREFIX}{number}.name", str)
        if name in contents:
            raise ValueError(f"it has table {name!r} twice")
        found = tensor.name, tensor.tensor_type.name, tensor.data.ndim, tensor.data_offset
        if found != (expected := (f"table.{number}", "I8", 2, end)):
            raise ValueError(
                f"table {name!r} has the tensor name, type, dimensions and start {found}; "
                f"expected {expected}"
            )
        end += tensor.n_bytes + -tensor.n_bytes % int(reader.alignment)
        row_type = _entry(reader, f"{_PREFIX}{number}.row_type", str)
        dim = _entry(reader, f"{_PREFIX}{number}.dim", int)
        contents[name] = tensor.data.view(np.uint8), row_type, dim
        try:
            EmbeddingTable(*contents[name])
        except ValueError as error:
            raise ValueError(f"in table {name!r}, {error}") from None
    if reader.data.size != end:
        raise ValueError(
            f"it is truncated or damaged, with {reader.data.size} bytes; expected {end}"
        )
    return contents


class _StoredTable(EmbeddingTable):
    _home: tuple[_TableFile, str]

    def __reduce__(self) -> tuple[Any, ...]:
        return _table_in, self._home

    def __deepcopy__(self, memo: Any = None) -> _StoredTable:
        """A second object for the same bytes would leave its caches stale after an update."""
        return self

    __copy__ = __deepcopy__


def _table_in(file: _TableFile, name: str) -> EmbeddingTable:
    table = _StoredTable(*file.contents[name])
    table._home = file, name
    return table


def load_tables(
    path: str | os.PathLike[str], *, writable: bool = False
) -> dict[str, EmbeddingTable]:
    """Map the tables that `save_tables` wrote, in their order. Rows are read when they are used.

    With `writable`, `EmbeddingCache.update` changes the file. A table pickles as its file's path. A
    file that is truncated, damaged or of another kind raises `ValueError`.
    """
    file = _TableFile(_check_path(path), check_flag("writable", writable))
    return {name: _table_in(file, name) for name in file.contents}
