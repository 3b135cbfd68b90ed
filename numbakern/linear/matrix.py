"""A weight matrix in one of ggml's formats."""

from __future__ import annotations

from typing import Any

from numbakern.linear.format import Format
from numbakern.linear.ggml_types import format_of
from numbakern.linear.tiles import Tiles, ggml_rows
from numbakern.runtime.array_kinds import is_torch, wrong_device
from numbakern.runtime.checks import check_dtype, check_ndim
from numbakern.runtime.dispatch import Backends, place_named, place_of
from numbakern.runtime.dtypes import UINT8
from numbakern.runtime.locks import fork_safe_lock
from numbakern.runtime.place import Array, Native, Place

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
        with place_of("data", data) as place:
            rows = place.view("data", data)
        check_dtype("data", rows.dtype, (UINT8,))
        check_ndim("data", rows, 2)
        blocks, spare = divmod(rows.shape[1], format_.block_bytes)
        if spare:
            raise ValueError(
                f"data has rows of {rows.shape[1]} bytes; expected a multiple of "
                f"{format_.block_bytes}, the size of a {format_.name} block"
            )
        self._format, self._device, self._from_torch = format_, place.device, is_torch(data)
        self._shape = rows.shape[0], blocks * format_.block_weights
        self._borrowed: Native | None = rows
        self._tiles: Tiles | None = None
        #: On a GPU, the end of the repack, and the bytes that it reads, until it has finished.
        self._repacking: tuple[Any, Native] | None = None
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
        """Copies and pickles hold ggml's bytes, since tiles suit only one kind of processor."""
        return QuantizedMatrix, (self.to_ggml(), self.qtype)

    def to(self, device: Any) -> QuantizedMatrix:
        """This matrix on "cpu", "cuda" or "cuda:N": itself, if it is already there."""
        target = place_named(device, self._from_torch)
        if target.device == self._device:
            return self
        with place_named(self._device, self._from_torch) as source:
            on_host = source.download(self._ggml_bytes(source))
        with target:
            moved = QuantizedMatrix(target.upload(on_host), self.qtype)
            moved._from_torch = self._from_torch
            if target.is_gpu:
                tiles_of(moved, target)
                moved._finish_repack()
        return moved

    def to_ggml(self) -> Array:
        """A copy of the original bytes, uint8 ``[out, row bytes]``, on this matrix's device."""
        with place_named(self._device, self._from_torch) as place:
            return place.result(self._ggml_bytes(place, own=True))

    def _ggml_bytes(self, place: Place, own: bool = False) -> Native:
        borrowed = self._borrowed
        if borrowed is not None and not own:
            return borrowed
        rows, columns = self._shape
        data = place.empty((rows, self._format.row_bytes(columns)), UINT8)
        if borrowed is not None:
            place.copy(data, borrowed)
        else:
            BACKENDS[place].move_tiles(
                place, tiles_of(self, place), ggml_rows(data, self._format), False
            )
        return data

    def _repack(self, place: Any) -> Tiles:
        if place.is_capturing():
            raise ValueError("w is first used during graph capture; expected one call before it")
        (rows, columns), format_, backend = self._shape, self._format, BACKENDS[place]
        units = -(-columns // format_.unit_weights)
        padded_rows = -(-rows // backend.TILE_ROWS) * backend.TILE_ROWS
        words = place.aligned_bytes(4 * padded_rows * units * format_.unit_words)
        tiles, data = Tiles(words, rows, columns, units), place.dense(self._borrowed, UINT8)
        backend.move_tiles(place, tiles, ggml_rows(data, format_), True)
        if place.is_gpu:
            fence = place.fence()
            fence.mark(place.stream)
            self._repacking = fence, (self._borrowed, data)
        self._tiles, self._borrowed = tiles, None
        return tiles

    def _finish_repack(self) -> None:
        if repacking := self._repacking:
            repacking[0].wait()
            self._repacking = None


def tiles_of(w: QuantizedMatrix, place: Any) -> Tiles:
    """The matrix as kernels at `place` may read it."""
    if w._device != place.device:
        raise wrong_device("w", w._device, place.device)
    tiles = w._tiles
    if tiles is None:
        with w._lock:
            tiles = w._tiles or w._repack(place)
    if repacking := w._repacking:
        if repacking[0].is_passed():
            w._repacking = None
        else:
            repacking[0].hold_back(place.stream)
    return tiles


def format_in(w: Any) -> Format:
    if not isinstance(w, QuantizedMatrix):
        raise TypeError(f"w is of type {type(w).__name__}; expected a QuantizedMatrix")
    return w._format


def home_of(w: QuantizedMatrix, companion: Any) -> Place:
    """Where a call runs whose only other array, if any, is `companion`."""
    return place_named(w._device, w._from_torch if companion is None else is_torch(companion))
