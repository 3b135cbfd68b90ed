"""The memory behind a matrix or a stack: ggml's bytes until first use, and tiles from then on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from numbakern.linear.formats import WORD_BYTES, Format
from numbakern.linear.repack import Tiles, ggml_rows
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import UINT8
from numbakern.runtime.host.arrays import as_numpy, is_torch, wrong_device
from numbakern.runtime.host.borrowing import Borrowed
from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.checks import check_dtype, check_ndim, check_shape
from numbakern.runtime.host.context import Context
from numbakern.runtime.host.dispatch import Backends, context_of
from numbakern.runtime.host.locks import fork_safe_lock

BACKENDS = Backends("numbakern.linear")


class Storage:
    """`count` matrices of one shape and format, whose tiles follow one another in one allocation.

    Their bytes are borrowed as one array, or on the CPU also as an array for each matrix. An array
    is repacked, and let go, when one of its matrices is first used.
    """

    def __init__(
        self, format_: Format, shape: tuple[int, int, int], context: Context, from_torch: bool
    ) -> None:
        self.format, self.device, self.from_torch = format_, context.device, from_torch
        self.count, self.rows, self.columns = shape
        self.row_bytes = format_.row_bytes(self.columns)
        self._units = nl.ceil_div(self.columns, format_.unit_weights)
        tile_rows = BACKENDS[context].TILE_ROWS
        padded_rows = nl.ceil_div(self.rows, tile_rows) * tile_rows
        #: From one matrix's tiles to the next one's.
        self.matrix_words = padded_rows * self._units * format_.unit_words
        #: The arrays that are still to be repacked, by the number of their first matrix.
        self._borrowed: dict[int, Any] = {}
        self._borrowed_shape: tuple[int, ...] = self.rows, self.row_bytes
        self._words: Any = None
        #: On a GPU: the end of the repack, until it has passed, and the tiles' readers.
        self._repacking: Any = None
        self._readers: Any = None
        self._lock = fork_safe_lock()

    @classmethod
    def borrowing(cls, data: Array, format_: Format, ndim: int) -> Storage:
        """Of the argument `data`: one matrix's bytes if `ndim` is 2, and a stack's if it is 3."""
        with context_of("data", data) as context:
            array = context.view("data", data)
        check_dtype("data", array.dtype, (UINT8,))
        check_ndim("data", array, ndim)
        count, rows, row_bytes = (1, *array.shape)[-3:]
        blocks, spare = divmod(row_bytes, format_.block_bytes)
        if spare:
            raise ValueError(
                f"data has rows of {row_bytes} bytes; expected a multiple of "
                f"{format_.block_bytes}, the size of a {format_.name} block"
            )
        shape = count, rows, blocks * format_.block_weights
        storage = cls(format_, shape, context, is_torch(data))
        storage._borrowed[0] = data if context.is_gpu else Borrowed(as_numpy("data", data))
        storage._borrowed_shape = array.shape
        return storage

    def fill(self, context: Any, matrices: Iterable[np.ndarray]) -> None:
        """Take each matrix's bytes from the host. A GPU repacks one before it takes the next."""
        if context.is_gpu or not self.count:
            self._allocate(context)
        for number, data in zip(range(self.count), matrices, strict=True):
            check_shape("data", data, self._borrowed_shape)
            if context.is_gpu:
                self._repack_matrix(context, number, context.upload(data))
            else:
                self._borrowed[number] = Borrowed(data)
        if context.is_gpu:
            context.wait()

    def tiles(self, context: Any, name: str, numbers: range) -> Tiles:
        """The first of these matrices, for kernels that this call launches. All are then ready."""
        if self.device != context.device:
            raise wrong_device(name, self.device, context.device)
        for first in self._arrays_of(numbers) if self._borrowed else ():
            if first in self._borrowed:
                context.postpone_plan()
                with self._lock:
                    self._repack_array(context, name, first)
        if repacking := self._repacking:
            context.postpone_plan()
            if repacking.is_passed():
                self._repacking = None
            else:
                context.follow(repacking)
        if context.is_gpu:
            self._readers.note(context)
        return self._tiles_at(numbers.start)

    def row_range(self, context: Context, number: int, first: int, count: int) -> Storage:
        """Some rows of one matrix, in the same memory. `first` starts a tile."""
        words: Any = self.tiles(context, "w", range(number, number + 1)).words
        part = Storage(self.format, (1, count, self.columns), context, self.from_torch)
        start = WORD_BYTES * first * self._units * self.format.unit_words
        part._words = words.rows(start, WORD_BYTES * part.matrix_words)
        part._repacking, part._readers = self._repacking, self._readers
        return part

    def borrowed_bytes(self, context: Context, number: int) -> Buffer | None:
        """One matrix's, until it is repacked. Their library may move them between calls."""
        is_stacked = len(self._borrowed_shape) == 3
        if (borrowed := self._borrowed.get(0 if is_stacked else number)) is None:
            return None
        data = context.view("data", borrowed if context.is_gpu else borrowed.array)
        check_shape("data", data, self._borrowed_shape)
        if not is_stacked:
            return data
        strides = data.strides and data.strides[1:]
        return Buffer(data.rows(number, 1).address, data.shape[1:], UINT8, data.array, strides)

    def write_bytes(self, context: Context, number: int, target: Buffer) -> None:
        """Write one matrix in ggml's layout."""
        if borrowed := self.borrowed_bytes(context, number):
            context.copy(target, borrowed)
        else:
            tiles = self.tiles(context, "w", range(number, number + 1))
            BACKENDS[context].repack(context, tiles, ggml_rows(target, self.format), False)

    def _arrays_of(self, numbers: range) -> range:
        return range(1) if len(self._borrowed_shape) == 3 else numbers

    def _tiles_at(self, number: int) -> Tiles:
        size = WORD_BYTES * self.matrix_words
        return Tiles(self._words.rows(number * size, size), self.rows, self.columns, self._units)

    def _allocate(self, context: Any) -> None:
        words = context.aligned_bytes(WORD_BYTES * self.count * self.matrix_words)
        self._readers, self._words = context.readers(words) if context.is_gpu else None, words

    def _repack_matrix(self, context: Context, number: int, data: Any) -> None:
        rows = ggml_rows(context.dense(data, UINT8), self.format)
        BACKENDS[context].repack(context, self._tiles_at(number), rows, True)
        context.flush()

    def _repack_array(self, context: Any, name: str, first: int) -> None:
        if first not in self._borrowed:  # another thread came first
            return
        if context.is_capturing:
            raise ValueError(
                f"{name} is first used during graph capture; expected one call before it"
            )
        if self._words is None:
            self._allocate(context)
        count, data = self.count if len(self._borrowed_shape) == 3 else 1, None
        for number in range(first, first + count) if self.matrix_words else ():
            data = self.borrowed_bytes(context, number)
            self._repack_matrix(context, number, data)
        if context.is_gpu:
            repacking = context.fence(data)
            context.mark(repacking)
            self._repacking = repacking
        del self._borrowed[first]
