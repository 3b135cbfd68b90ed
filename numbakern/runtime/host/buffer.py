"""An array as kernels see it, on either device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numbakern.runtime.lang import Pointer

    _StandsForPointer = Pointer[Any]
else:
    _StandsForPointer = object

#: Scratch pieces start on a multiple of this, which suits every vector width and cache line.
ALIGNMENT = 256
#: Whatever a caller passes or gets: a NumPy, CuPy or torch array, or one that can become one.
Array = Any


class Buffer(_StandsForPointer):
    """Elements at `address`, which `array` keeps alive. `strides` are bytes, or None in C order."""

    __slots__ = ("address", "array", "dtype", "is_new", "shape", "size", "strides")

    def __init__(
        self,
        address: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        array: Array,
        strides: tuple[int, ...] | None = None,
    ) -> None:
        self.address, self.shape, self.dtype = address, shape, dtype
        self.array, self.strides, self.size = array, strides, 1
        #: Whether this call allocated it. It is then aligned, and a plan need not look.
        self.is_new = False
        for length in shape:
            self.size = self.size * length

    @classmethod
    def new(cls, address: int, shape: tuple[int, ...], dtype: np.dtype, array: Array) -> Buffer:
        buffer = cls(address, shape, dtype, array)
        buffer.is_new = True
        return buffer

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def is_dense(self, alignment: int = 0) -> bool:
        """Whether kernels can read it as it is: in C order, with aligned elements."""
        unit = alignment or self.itemsize
        return self.strides is None and (self.is_new or unit == 1 or not self.address % unit)

    def overlaps(self, other: Buffer) -> bool:
        """Both are dense. It takes one branch, so that a plan serves either order of the two."""
        if self.is_new or other.is_new:
            return False
        end, other_end = self.address + self.nbytes, other.address + other.nbytes
        return bool((self.address < other_end) & (other.address < end))

    def byte_strides(self) -> tuple[int, ...]:
        if self.strides is not None:
            return self.strides
        strides, step = [], self.itemsize
        for length in reversed(self.shape):
            strides.append(step)
            step = step * length
        return tuple(reversed(strides))

    def reshape(self, *shape: int) -> Buffer:
        """Of one in C order."""
        return Buffer(self.address, shape, self.dtype, self.array)

    def rows(self, start: int, count: int) -> Buffer:
        address = self.address + start * self.byte_strides()[0]
        return Buffer(address, (count, *self.shape[1:]), self.dtype, self.array, self.strides)
