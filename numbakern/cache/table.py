"""An embedding table in host memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from numbakern.cache import encode, pages, row_types
from numbakern.runtime.dtypes import FLOAT32, FLOATS, UINT8
from numbakern.runtime.host.arrays import as_numpy, is_on_gpu
from numbakern.runtime.host.borrowing import Borrowed
from numbakern.runtime.host.buffer import Array
from numbakern.runtime.host.checks import check_choice, check_dtype, check_integer, check_ndim
from numbakern.runtime.host.cpu.context import aligned_array
from numbakern.runtime.host.dispatch import context_of

LARGEST_DIM = 1 << 24
#: Conversions work on this many values at a time, so that their temporaries stay in the cache.
_VALUES_AT_ONCE = 1 << 17
#: The kernel for integer rows has none, and its threads need more to share.
_VALUES_FOR_THREADS = 1 << 24
_LIMITS = {"fp32": "float32's range", "int8_f32": "float32's range", "fp8": "480 of zero"}


def _row_ranges(rows: int, dim: int, values: int = _VALUES_AT_ONCE) -> Iterator[slice]:
    step = max(values // dim, 1)
    return (slice(start, start + step) for start in range(0, rows, step))


def _host_matrix(name: str, value: Array, dtypes: Sequence[np.dtype]) -> np.ndarray:
    with context_of(name, value) as context:
        array = context.view(name, value)
        check_dtype(name, array.dtype, dtypes)
        check_ndim(name, array, 2)
        return context.download(array)


class EmbeddingTable:
    """Rows of `dim` values, in FBGEMM's layout or torch's.

    `data` is uint8 ``[rows, stride]`` in host memory, where a row may be followed by padding. It is
    borrowed, and may be memory-mapped. `row_type` is FBGEMM's "fp32", "fp16", "fp8", "int8", "int4"
    or "int2", or "int8_f32" for torch's prepacked 8-bit rows.
    """

    def __init__(self, data: Array, row_type: str, dim: int) -> None:
        self._row_type = row_types.check_row_type(row_type)
        self._dim = check_integer("dim", dim, 1, LARGEST_DIM)
        rows = as_numpy("data", data)
        check_dtype("data", rows.dtype, (UINT8,))
        check_ndim("data", rows, 2)
        size = row_types.row_bytes(self._row_type, self._dim)
        if rows.shape[1] < size:
            raise ValueError(
                f"data has rows of {rows.shape[1]} bytes; expected at least {size} "
                f"for {self._dim} {self._row_type} values"
            )
        self._borrowed = Borrowed(rows if type(rows) is np.memmap else np.asarray(rows))
        # Kernels step from row to row by any distance, but need a row's bytes side by side.
        self._copy = None if rows.strides[1] == 1 else np.ascontiguousarray(rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return EmbeddingTable, (np.asarray(self.data), self._row_type, self._dim)

    @classmethod
    def from_float(
        cls, values: Array, row_type: str, *, row_alignment: int = row_types.ROW_ALIGNMENT
    ) -> EmbeddingTable:
        """Encode floats ``[rows, dim]``, padding each row to a multiple of `row_alignment` bytes.

        An integer row gives each value back within half of its scale. A row that the type cannot
        hold raises `ValueError`.
        """
        row_type = row_types.check_row_type(row_type)
        source = _host_matrix("values", values, FLOATS)
        is_integer = row_type in row_types.SCALE_AND_BIAS_BYTES
        return cls._encoded(
            "values",
            (len(source), source.shape[1]),
            row_type,
            row_alignment,
            lambda part, out: encode.encode(source[part], row_type, out),
            _VALUES_FOR_THREADS if is_integer else _VALUES_AT_ONCE,
        )

    @classmethod
    def from_torch_prepacked(
        cls, packed: Array, row_type: str, *, row_alignment: int = row_types.ROW_ALIGNMENT
    ) -> EmbeddingTable:
        """Take what torch's ``embedding_bag_byte_prepack`` ("int8_f32" or "int8"),
        ``embedding_bag_4bit_prepack`` ("int4") or ``embedding_bag_2bit_prepack`` ("int2") gives.

        "int8_f32" borrows the rows as they are, and the others copy them. All are exact but "int8",
        which encodes the values again, as `from_float` does.
        """
        row_type = row_types.check_row_type(row_type)
        check_choice("row_type", row_type, row_types.SCALE_AND_BIAS_BYTES)
        trailer = row_types.SCALE_AND_BIAS_BYTES["int8_f32" if row_type == "int8" else row_type]
        source = _host_matrix("packed", packed, (UINT8,))
        if source.shape[1] <= trailer:
            raise ValueError(
                f"packed has rows of {source.shape[1]} bytes; expected codes, and then "
                f"{trailer} bytes of scale and bias"
            )
        dim = (source.shape[1] - trailer) * 8 // row_types.BITS[row_type]
        if row_type == "int8_f32":
            return cls(source if is_on_gpu("packed", packed) else packed, row_type, dim)
        return cls._encoded(
            "packed",
            (len(source), dim),
            row_type,
            row_alignment,
            lambda part, out: encode.from_torch(source[part], row_type, out),
        )

    @classmethod
    def _encoded(
        cls,
        name: str,
        shape: tuple[int, int],
        row_type: str,
        row_alignment: int,
        fill: Callable[[slice, np.ndarray], int | None],
        values_at_once: int = _VALUES_AT_ONCE,
    ) -> EmbeddingTable:
        rows, dim = shape
        row_alignment = check_integer(
            "row_alignment", row_alignment, 1, row_types.LARGEST_ROW_ALIGNMENT
        )
        if not 1 <= dim <= LARGEST_DIM:
            raise ValueError(f"{name} has rows of {dim}; expected 1 to {LARGEST_DIM} values")
        stride = row_types.row_bytes(row_type, dim, row_alignment)
        data = aligned_array(rows * stride).reshape(rows, stride)
        for part in _row_ranges(rows, dim, values_at_once):
            if (failed := fill(part, data[part])) is not None:
                limit = _LIMITS.get(row_type, "float16's range")
                raise ValueError(
                    f"{name} has a number that {row_type} cannot hold in row "
                    f"{part.start + failed}; expected finite values within {limit}"
                )
        return cls(data, row_type, dim)

    @property
    def data(self) -> np.ndarray:
        """The rows' bytes, as uint8 ``[rows, stride]``."""
        return self._borrowed.array if self._copy is None else self._copy

    @property
    def rows(self) -> int:
        """The number of rows."""
        return len(self.data)

    @property
    def dim(self) -> int:
        """The number of values in a row."""
        return self._dim

    @property
    def row_type(self) -> str:
        """How a row stores its values, such as "int8"."""
        return self._row_type

    def __repr__(self) -> str:
        return f"EmbeddingTable(rows={self.rows}, dim={self.dim}, row_type={self.row_type!r})"

    def to_float(self) -> np.ndarray:
        """Every row, as float32 ``[rows, dim]``."""
        values = np.empty((self.rows, self.dim), FLOAT32)
        is_mapped = pages.is_mapped(self.data)
        for part in _row_ranges(self.rows, self.dim):
            if is_mapped:
                pages.read_ahead(self.data[part])
            values[part] = row_types.decode(self.data[part], self.row_type, self.dim)
        return values


def storage_of(table: EmbeddingTable) -> Any:
    """The torch storage that `table.data` lies in, if any."""
    return table._borrowed.storage if table._copy is None else None


def is_writable(table: EmbeddingTable) -> bool:
    return table._borrowed.array.flags.writeable


def reread_rows(table: EmbeddingTable, rows: np.ndarray) -> None:
    """Bring these rows of the table's copy, if it has one, up to date with the caller's array."""
    if table._copy is not None:
        table._copy[rows] = table._borrowed.array[rows]


def write_rows(table: EmbeddingTable, rows: np.ndarray, data: np.ndarray) -> None:
    """Write unpadded rows to the caller's array, and to the table's copy of it if it has one."""
    for array in (table._borrowed.array, table._copy):
        if array is not None:
            array[rows, : data.shape[1]] = data
