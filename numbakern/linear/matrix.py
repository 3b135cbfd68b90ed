"""A weight matrix in one of ggml's formats."""

from __future__ import annotations

from typing import Any

from numbakern.linear.formats import WORD_BYTES, Format
from numbakern.linear.formats.ggml import format_of
from numbakern.linear.repack import Tiles, ggml_rows
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import UINT8
from numbakern.runtime.host.arrays import as_numpy, is_torch, wrong_device
from numbakern.runtime.host.borrowing import Borrowed
from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.checks import check_dtype, check_ndim, check_shape, is_list
from numbakern.runtime.host.context import Context
from numbakern.runtime.host.dispatch import Backends, context_of, context_on
from numbakern.runtime.host.locks import fork_safe_lock
from numbakern.runtime.host.plans import new_plans
from numbakern.runtime.host.tracing import trace_of

BACKENDS = Backends("numbakern.linear")


class QuantizedMatrix:
    """Weights ``[out, in]`` in one of ggml's types.

    `data` is uint8 ``[out, row bytes]`` in ggml's layout, on either device. `qtype` is a name such
    as "q4_k" in any case, or ggml's id or enum.

    The bytes are borrowed until first use. They are then repacked, once, into a copy of about the
    same size, and the matrix lets go of them.
    """

    def __init__(self, data: Array, qtype: Any) -> None:
        format_ = format_of(qtype)
        with context_of("data", data) as context:
            rows = context.view("data", data)
        check_dtype("data", rows.dtype, (UINT8,))
        check_ndim("data", rows, 2)
        blocks, spare = divmod(rows.shape[1], format_.block_bytes)
        if spare:
            raise ValueError(
                f"data has rows of {rows.shape[1]} bytes; expected a multiple of "
                f"{format_.block_bytes}, the size of a {format_.name} block"
            )
        self._format, self._device, self._from_torch = format_, context.device, is_torch(data)
        self._shape = rows.shape[0], blocks * format_.block_weights
        self._borrowed: Any = data if context.is_gpu else Borrowed(as_numpy("data", data))
        self._tiles: Tiles | None = None
        #: On a GPU: the end of the repack, until it has passed, and the tiles' readers.
        self._repacking: Any = None
        self._readers: Any = None
        self._plans = new_plans()
        self._lock = fork_safe_lock()

    @property
    def shape(self) -> tuple[int, int]:
        """``(out, in)``, in weights."""
        return self._shape

    @property
    def qtype(self) -> str:
        """The type's name, in lower case."""
        return self._format.name

    @property
    def nbytes(self) -> int:
        """The size in ggml's layout."""
        return self._shape[0] * self._format.row_bytes(self._shape[1])

    @property
    def device(self) -> str:
        """Either "cpu", or "cuda:" and the GPU's number."""
        return self._device

    def __repr__(self) -> str:
        return f"QuantizedMatrix(shape={self.shape}, qtype={self.qtype!r}, device={self.device!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles hold ggml's bytes, since tiles suit only one kind of device."""
        return QuantizedMatrix, (self.to_ggml(), self.qtype)

    def to(self, device: Any) -> QuantizedMatrix:
        """This matrix on "cpu", "cuda" or "cuda:N": itself, if it is already there."""
        target = context_on(device, self._from_torch)
        if target.device == self._device:
            return self
        with context_on(self._device, self._from_torch) as source:
            on_host = source.download(self._ggml_bytes(source))
        with target:
            moved = QuantizedMatrix(target.result(target.upload(on_host)), self.qtype)
            if target.is_gpu:
                tiles_of(moved, target)
                moved._repacking = None  # which waits for it
        return moved

    def to_ggml(self) -> Array:
        """A copy of the original bytes, uint8 ``[out, row bytes]``, on this matrix's device."""
        with context_on(self._device, self._from_torch) as context:
            return context.result(self._ggml_bytes(context, own=True))

    def _borrowed_bytes(self, context: Context) -> Buffer | None:
        """They are looked up each time, since their library may have moved them."""
        if (borrowed := self._borrowed) is None:
            return None
        data = context.view("data", borrowed if context.is_gpu else borrowed.array)
        check_shape("data", data, (self._shape[0], self._format.row_bytes(self._shape[1])))
        return data

    def _ggml_bytes(self, context: Context, own: bool = False) -> Buffer:
        borrowed = self._borrowed_bytes(context)
        if borrowed is not None and not own:
            return borrowed
        rows, columns = self._shape
        data = context.empty((rows, self._format.row_bytes(columns)), UINT8)
        if borrowed is not None:
            context.copy(data, borrowed)
        else:
            BACKENDS[context].repack(
                context, tiles_of(self, context), ggml_rows(data, self._format), False
            )
        return data

    def _repack(self, context: Any) -> Tiles:
        if context.is_capturing:
            raise ValueError("w is first used during graph capture; expected one call before it")
        (rows, columns), format_, backend = self._shape, self._format, BACKENDS[context]
        units = nl.ceil_div(columns, format_.unit_weights)
        padded_rows = nl.ceil_div(rows, backend.TILE_ROWS) * backend.TILE_ROWS
        words = context.aligned_bytes(WORD_BYTES * padded_rows * units * format_.unit_words)
        borrowed = self._borrowed_bytes(context)
        tiles, data = Tiles(words, rows, columns, units), context.dense(borrowed, UINT8)
        backend.repack(context, tiles, ggml_rows(data, format_), True)
        context.flush()
        if context.is_gpu:
            self._readers, self._repacking = context.readers(words), context.fence(borrowed, data)
            context.mark(self._repacking)
        self._tiles, self._borrowed = tiles, None
        return tiles


def tiles_of(w: QuantizedMatrix, context: Any) -> Tiles:
    """The matrix, for kernels that this call launches."""
    if w._device != context.device:
        raise wrong_device("w", w._device, context.device)
    tiles = w._tiles
    if tiles is None:
        context.postpone_plan()
        with w._lock:
            tiles = w._tiles or w._repack(context)
    if repacking := w._repacking:
        context.postpone_plan()
        if repacking.is_passed():
            w._repacking = None
        else:
            context.follow(repacking)
    if context.is_gpu:
        w._readers.note(context)
    return tiles


def format_in(w: Any) -> Format:
    if not isinstance(w, QuantizedMatrix):
        raise TypeError(f"w is of type {type(w).__name__}; expected a QuantizedMatrix")
    return w._format


def context_for(w: QuantizedMatrix, rows: Any, out: Any) -> Context:
    """For a call that follows `rows` if that is an array, and else the matrix."""
    for_torch = w._from_torch if rows is None or is_list(rows) else is_torch(rows)
    return context_on(w._device, for_torch, trace_of(rows, out))
