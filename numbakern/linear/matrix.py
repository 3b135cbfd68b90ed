"""Weights in one of ggml's formats: a matrix, or a stack of them with one for each expert."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Self, overload

import numpy as np

from numbakern.linear.formats import Format
from numbakern.linear.formats.ggml import format_of
from numbakern.linear.repack import Tiles
from numbakern.linear.storage import Storage
from numbakern.runtime.dtypes import UINT8
from numbakern.runtime.host.arrays import is_torch
from numbakern.runtime.host.buffer import Array
from numbakern.runtime.host.checks import is_list
from numbakern.runtime.host.context import Context
from numbakern.runtime.host.dispatch import context_on
from numbakern.runtime.host.plans import new_plans
from numbakern.runtime.host.tracing import fixed, trace_of

#: Every device's tiles start at the multiples of this row.
_ROW_MULTIPLE = 16


class _Weights:
    """Some of a storage's matrices."""

    shape: Any

    def _show(self, storage: Storage, matrices: range) -> None:
        self._storage, self._numbers, self._plans = storage, matrices, new_plans()

    @classmethod
    def _view(cls, storage: Storage, matrices: range) -> Self:
        view = cls.__new__(cls)
        view._show(storage, matrices)
        return view

    @property
    def qtype(self) -> str:
        """The type's name, in lower case."""
        return self._storage.format.name

    @property
    def nbytes(self) -> int:
        """The size in ggml's layout."""
        return len(self._numbers) * self._storage.rows * self._storage.row_bytes

    @property
    def device(self) -> str:
        """Either "cpu", or "cuda:" and the GPU's number."""
        return self._storage.device

    def __repr__(self) -> str:
        members = f"shape={self.shape}, qtype={self.qtype!r}, device={self.device!r}"
        return f"{type(self).__name__}({members})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles hold ggml's bytes, since tiles suit only one kind of device."""
        return type(self), (self.to_ggml(), self.qtype)

    def to(self, device: Any) -> Self:
        """These weights on "cpu", "cuda" or "cuda:N": themselves, if they are already there."""
        old = self._storage
        target = context_on(device, old.from_torch)
        if target.device == old.device:
            return self
        shape = len(self._numbers), old.rows, old.columns
        with target:
            new = Storage(old.format, shape, target, old.from_torch)
            new.fill(target, map(self._bytes_on_host, self._numbers))
        return self._view(new, range(new.count))

    def to_ggml(self) -> Array:
        """A copy of the original bytes, uint8 ``[..., out, row bytes]``, on the same device."""
        storage = self._storage
        with context_on(storage.device, storage.from_torch) as context:
            data = context.empty((*self.shape[:-1], storage.row_bytes), UINT8)
            rows = data.reshape(len(self._numbers) * storage.rows, storage.row_bytes)
            for at, number in enumerate(self._numbers if data.size else ()):
                storage.write_bytes(context, number, rows.rows(at * storage.rows, storage.rows))
            return context.result(data)

    def _bytes_on_host(self, number: int) -> np.ndarray:
        storage = self._storage
        with context_on(storage.device, storage.from_torch) as context:
            if (data := storage.borrowed_bytes(context, number)) is None:
                data = context.empty((storage.rows, storage.row_bytes), UINT8)
                storage.write_bytes(context, number, data)
            return context.download(data)


class QuantizedMatrix(_Weights):
    """Weights ``[out, in]`` in one of ggml's types.

    `data` is uint8 ``[out, row bytes]`` in ggml's layout, on either device. `qtype` is a name such
    as "q4_k" in any case, or ggml's id or enum.

    The bytes are borrowed until first use. They are then repacked, once, into a copy of about the
    same size, and the matrix lets go of them.
    """

    def __init__(self, data: Array, qtype: Any) -> None:
        self._show(Storage.borrowing(data, format_of(qtype), ndim=2), range(1))

    @property
    def shape(self) -> tuple[int, int]:
        """``(out, in)``, in weights."""
        return self._storage.rows, self._storage.columns


class QuantizedExperts(_Weights, Sequence[QuantizedMatrix]):
    """A stack of weights ``[experts, out, in]`` in one of ggml's types.

    `data` is uint8 ``[experts, out, row bytes]``, and is borrowed as a `QuantizedMatrix` borrows.
    An index gives an expert's matrix, and a slice a stack. Both share this stack's memory.

    Example:
        >>> stack = QuantizedExperts(np.zeros((8, 64, 144), np.uint8), "q4_k")
        >>> stack.shape, stack[0].shape, len(stack[:2])
        ((8, 64, 256), (64, 256), 2)
    """

    def __init__(self, data: Array, qtype: Any) -> None:
        storage = Storage.borrowing(data, format_of(qtype), ndim=3)
        self._show(storage, range(storage.count))

    def _show(self, storage: Storage, matrices: range) -> None:
        super()._show(storage, matrices)
        #: The matrices that were asked for, which keep their call plans.
        self._matrices: dict[int, QuantizedMatrix] = {}
        self._reference = weakref.ref(self)

    @property
    def shape(self) -> tuple[int, int, int]:
        """``(experts, out, in)``, in weights."""
        return len(self._numbers), self._storage.rows, self._storage.columns

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> QuantizedMatrix: ...

    @overload
    def __getitem__(self, index: slice) -> QuantizedExperts: ...

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            part = self._view(self._storage, self._numbers[index])
            part._matrices = self._matrices
            return part
        if not hasattr(index, "__index__"):
            raise TypeError(f"the index is {index!r}; expected an expert's number or a slice")
        if not -len(self) <= index < len(self):
            raise IndexError(f"the index is {index}; expected one of {len(self)} experts")
        number = self._numbers[index]
        if number not in self._matrices:
            matrix = QuantizedMatrix._view(self._storage, range(number, number + 1))
            self._matrices.setdefault(number, matrix)
        return self._matrices[number]


def stack_of(
    matrices: Iterable[np.ndarray],
    shape: tuple[int, int, int],
    qtype: Any,
    device: Any = "cpu",
    from_torch: bool = False,
) -> QuantizedExperts:
    """A stack of `shape` weights from each expert's bytes on the host, uint8 ``[out, row bytes]``.

    It lets go of each array once that is repacked, so the stack is never held twice.
    """
    with context_on(device, from_torch) as context:
        storage = Storage(format_of(qtype), shape, context, from_torch)
        storage.fill(context, matrices)
    return QuantizedExperts._view(storage, range(storage.count))


def row_range(w: QuantizedMatrix, first: int, count: int) -> QuantizedMatrix:
    """`count` of a matrix's rows, which share its memory."""
    if first % _ROW_MULTIPLE or not 0 <= first <= first + count <= w.shape[0]:
        raise ValueError(
            f"the rows are {first} to {first + count}; expected some of {w.shape[0]}, "
            f"from a multiple of {_ROW_MULTIPLE}"
        )
    with context_for(w, None, None) as context:
        storage = w._storage.row_range(context, w._numbers.start, first, count)
    return QuantizedMatrix._view(storage, range(1))


def repack_now(w: QuantizedMatrix | QuantizedExperts) -> None:
    """Do what first use would: repack the weights, and let go of the borrowed bytes."""
    with context_for(w, None, None) as context:
        tiles_of(w, context)


def tiles_of(w: _Weights, context: Any, name: str = "w") -> Tiles:
    """The matrix, or a stack's first one, for kernels that this call launches."""
    return w._storage.tiles(context, name, w._numbers)


def expert_words(stack: QuantizedExperts) -> int:
    """From one expert's tiles to the next one's."""
    return stack._numbers.step * stack._storage.matrix_words if len(stack) > 1 else 0


def format_in(w: Any, kind: type[_Weights] = QuantizedMatrix, name: str = "w") -> Format:
    if not isinstance(w, kind):
        raise TypeError(f"{name} is of type {type(w).__name__}; expected a {kind.__name__}")
    return w._storage.format


def stack_in(name: str, value: Any) -> QuantizedExperts:
    """Read a stack argument. It is a constant of a plan, which does not keep it alive."""
    format_in(value, QuantizedExperts, name)
    return fixed(value._reference)()


def context_for(w: _Weights, rows: Any, out: Any) -> Context:
    """For a call that follows `rows` if that is an array, and else the weights."""
    for_torch = w._storage.from_torch if rows is None or is_list(rows) else is_torch(rows)
    return context_on(w.device, for_torch, trace_of(rows, out))
