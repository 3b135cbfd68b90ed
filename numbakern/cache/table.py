"""An embedding table in host memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from numbakern.cache import row_types
from numbakern.runtime.dtypes import FLOAT32, FLOATS, UINT8
from numbakern.runtime.host.arrays import as_numpy
from numbakern.runtime.host.borrowing import Borrowed
from numbakern.runtime.host.buffer import Array
from numbakern.runtime.host.checks import check_choice, check_dtype, check_integer, check_ndim
from numbakern.runtime.host.cpu.context import aligned_array
from numbakern.runtime.host.dispatch import context_of

LARGEST_DIM = 1 << 24
#: Conversions work on this many values at a time, so that their temporaries stay in the cache.
_VALUES_AT_ONCE = 1 << 17


def _row_ranges(rows: int, dim: int) -> Iterator[slice]:
    step = max(_VALUES_AT_ONCE // dim, 1)
    return (slice(start, start + step) for start in range(0, rows, step))


def _host_matrix(name: str, value: Array, dtypes: Sequence[np.dtype]) -> np.ndarray:
    with context_of(name, value) as context:
        array = context.view(name, value)
        check_dtype(name, array.dtype, dtypes)
        check_ndim(name, array, 2)
        return context.download(array)


class EmbeddingTable:
    """Rows of `dim` values, in FBGEMM's layout.

    `data` is uint8 ``[rows, stride]`` in host memory, where a row may be followed by padding. It is
    borrowed, and may be memory-mapped. `row_type` is "fp32", "fp16", "int8", "int4" or "int2".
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

        def encode(part: slice) -> tuple[np.ndarray, np.ndarray]:
            return row_types.encode(source[part], row_type)

        return cls._encoded(
            "values", (len(source), source.shape[1]), row_type, row_alignment, encode
        )

    @classmethod
    def from_torch_prepacked(
        cls, packed: Array, row_type: str, *, row_alignment: int = row_types.ROW_ALIGNMENT
    ) -> EmbeddingTable:
        """Copy what torch's ``embedding_bag_byte_prepack`` ("int8"), ``embedding_bag_4bit_prepack``
        ("int4") or ``embedding_bag_2bit_prepack`` ("int2") gives.

        An 8-bit row has a float32 scale and bias, so its values are encoded again, as by
        `from_float`. The others are exact.
        """
        row_type = row_types.check_row_type(row_type)
        trailer = row_types.TORCH_TRAILERS[
            check_choice("row_type", row_type, row_types.TORCH_TRAILERS)
        ]
        source = _host_matrix("packed", packed, (UINT8,))
        size = source.shape[1] - 2 * trailer.itemsize
        if size < 1:
            raise ValueError(
                f"packed has rows of {source.shape[1]} bytes; expected codes, and then "
                f"{2 * trailer.itemsize} bytes of scale and bias"
            )
        shape = len(source), size * 8 // row_types.BITS[row_type]
        return cls._encoded(
            "packed",
            shape,
            row_type,
            row_alignment,
            lambda part: row_types.from_torch(source[part], row_type),
        )

    @classmethod
    def _encoded(
        cls,
        name: str,
        shape: tuple[int, int],
        row_type: str,
        row_alignment: int,
        encode: Callable[[slice], tuple[np.ndarray, np.ndarray]],
    ) -> EmbeddingTable:
        rows, dim = shape
        row_alignment = check_integer(
            "row_alignment", row_alignment, 1, row_types.LARGEST_ROW_ALIGNMENT
        )
        if not 1 <= dim <= LARGEST_DIM:
            raise ValueError(f"{name} has rows of {dim}; expected 1 to {LARGEST_DIM} values")
        stride = row_types.row_bytes(row_type, dim, row_alignment)
        data = aligned_array(rows * stride).reshape(rows, stride)
        for part in _row_ranges(rows, dim):
            encoded, failed = encode(part)
            if failed.any():
                limit = "float32" if row_type == "fp32" else "float16"
                raise ValueError(
                    f"{name} has a number that {row_type} cannot hold in row "
                    f"{part.start + failed.argmax()}; expected finite values within {limit}'s range"
                )
            data[part, : encoded.shape[1]], data[part, encoded.shape[1] :] = encoded, 0
        return cls(data, row_type, dim)

    @property
    def data(self) -> np.ndarray:
        return self._borrowed.array if self._copy is None else self._copy

    @property
    def rows(self) -> int:
        return len(self.data)

    @property
    def dim(self) -> int:
        return self._dim

    @property
    def row_type(self) -> str:
        return self._row_type

    def __repr__(self) -> str:
        return f"EmbeddingTable(rows={self.rows}, dim={self.dim}, row_type={self.row_type!r})"

    def to_float(self) -> np.ndarray:
        """Every row, as float32 ``[rows, dim]``."""
        values = np.empty((self.rows, self.dim), FLOAT32)
        for part in _row_ranges(self.rows, self.dim):
            values[part] = row_types.decode(self.data[part], self.row_type, self.dim)
        return values


def storage_of(table: EmbeddingTable) -> Any:
    """The torch storage that `table.data` lies in, if any."""
    return table._borrowed.storage if table._copy is None else None


def is_writable(table: EmbeddingTable) -> bool:
    return table._borrowed.array.flags.writeable


def write_rows(table: EmbeddingTable, rows: np.ndarray, data: np.ndarray) -> None:
    """Write unpadded rows to the caller's array, and to the table's copy of it if it has one."""
    for array in (table._borrowed.array, table._copy):
        if array is not None:
            array[rows, : data.shape[1]] = data
