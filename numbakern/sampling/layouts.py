"""Views of an argument that need no copy."""

from __future__ import annotations

import itertools

from numbakern.runtime.host.buffer import Buffer


def row_stride(array: Buffer) -> int | None:
    """The elements from one row to the next, if rows are dense, aligned and evenly spaced."""
    *strides, last = array.byte_strides()
    if not array.size or last != array.itemsize or array.address % array.itemsize:
        return None
    axes = [axis for axis in zip(array.shape[:-1], strides, strict=True) if axis[0] != 1]
    for (_, outer), (length, inner) in itertools.pairwise(axes):
        if outer != length * inner:
            return None
    step = axes[-1][1] if axes else 0
    return None if step < 0 or step % array.itemsize else step // array.itemsize


def broadcast(array: Buffer, shape: tuple[int, ...]) -> Buffer | None:
    """As NumPy would, if it can."""
    if array.ndim > len(shape):
        return None
    added = len(shape) - array.ndim
    strides = [0] * added
    for length, wanted, stride in zip(
        array.shape, shape[added:], array.byte_strides(), strict=True
    ):
        if length not in (1, wanted):
            return None
        strides.append(0 if length == 1 else stride)
    return Buffer(array.address, shape, array.dtype, array.array, tuple(strides))
