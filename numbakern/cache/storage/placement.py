"""Where a device's kernels read each table: in place, pinned, copied, or staged by the host."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from numbakern.cache.pages import is_mapped, read_ahead
from numbakern.cache.row_types import ROW_ALIGNMENT
from numbakern.runtime import lang as nl
from numbakern.runtime.host.arrays import address_of, is_torch
from numbakern.runtime.host.borrowing import owners_of
from numbakern.runtime.host.checks import check_integer, is_list
from numbakern.runtime.host.dispatch import context_on

#: A table that needs padding goes to a GPU in parts of about this size.
_UPLOAD_BYTES = 64 << 20
#: Pinning takes whole pages, which a small array shares with unrelated data.
_SMALLEST_IN_PLACE = 1 << 20
_LARGEST_ARRAY = 2**62


@dataclass(frozen=True)
class Placement:
    #: Where kernels find the first row, and how far apart rows are. Both are 0 for a table that
    #: only the host can read, whose missing rows it must stage.
    address: int
    stride: int
    #: The bytes to copy for a row.
    row_bytes: int
    #: What keeps the address valid.
    holder: Any = None
    #: A copy in host memory that kernels read instead of the table.
    host_copy: np.ndarray | None = None


def _allocation_of(data: np.ndarray) -> np.ndarray | None:
    """All the memory that a table is part of, if that is known and stays where it is."""
    *_, owner = owners_of(data)
    if isinstance(owner, (bytes, bytearray)):
        return np.frombuffer(owner, np.uint8)
    if is_torch(owner) and owner.is_shared():  # `share_memory_` would free any other
        torch = sys.modules["torch"]
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(owner.untyped_storage()).numpy()
    return owner if isinstance(owner, np.ndarray) and owner.flags.owndata else None


def _pinned_in_place(gpu: Any, data: np.ndarray, used: Counter[int]) -> tuple[int, Any]:
    """The address on the GPU, or 0, and what keeps it valid."""
    from numbakern.runtime.host.cuda import pinning

    if not data.flags.c_contiguous or (address_of(data) | data.shape[1]) % ROW_ALIGNMENT:
        return 0, None
    registration, whole = None, _allocation_of(data)
    if whole is not None:
        registration, size = pinning.registration_of(address_of(whole)), whole.nbytes
        # A copy is cheaper than pinning over twice as much.
        if not registration and _SMALLEST_IN_PLACE <= size <= 2 * used[address_of(whole)]:
            registration = pinning.pin_in_place(gpu, address_of(whole), size, whole)
    return pinning.device_address(gpu, address_of(data), data.nbytes), (data, registration)


def place_tables(
    context: Any, tables: Sequence[np.ndarray], row_bytes: Sequence[int], residents: Sequence[bool]
) -> list[Placement]:
    described = list(zip(tables, row_bytes, residents, strict=True))
    if not context.is_gpu:
        return [
            Placement(address_of(data), data.strides[0], size, data) for data, size, _ in described
        ]
    used: Counter[int] = Counter()
    for data, _, is_resident in described:
        if not is_resident and (whole := _allocation_of(data)) is not None:
            used[address_of(whole)] += data.nbytes
    return [_place_for_gpu(context, *table, used) for table in described]


def _place_for_gpu(
    context: Any, data: np.ndarray, row_bytes: int, is_resident: bool, used: Counter[int]
) -> Placement:
    """`used` has the bytes that cached tables take of each allocation."""
    from numbakern.runtime.host.cuda import pinning

    padded = nl.ceil_div(row_bytes, ROW_ALIGNMENT) * ROW_ALIGNMENT
    if is_resident:
        on_device = _upload_padded(context, data[:, :row_bytes], padded)
        return Placement(on_device.address, padded, padded, on_device)
    if is_mapped(data):  # pinning would load it whole
        return Placement(0, 0, padded)
    address, holder = _pinned_in_place(context.gpu, data, used)
    if address:
        return Placement(address, data.shape[1], padded, holder)
    copy = pinning.pinned_bytes(context.gpu, len(data) * padded).reshape(len(data), padded)
    copy[:, :row_bytes], copy[:, row_bytes:] = data[:, :row_bytes], 0
    address = pinning.device_address(context.gpu, address_of(copy), copy.nbytes)
    return Placement(address, padded, padded, copy, copy)


def _upload_padded(context: Any, rows: np.ndarray, padded: int) -> Any:
    on_device = context.aligned_bytes(len(rows) * padded).reshape(len(rows), padded)
    step, is_in_a_file = max(_UPLOAD_BYTES // padded, 1), is_mapped(rows)
    for start in range(0, len(rows), step):
        if is_in_a_file:
            read_ahead(rows[start : start + step])
        part = np.pad(rows[start : start + step], ((0, 0), (0, padded - rows.shape[1])))
        context.copy(on_device.rows(start, len(part)), context.upload(part))
    return on_device


def pinned_empty(shape: int | tuple[int, ...], dtype: Any = np.uint8) -> np.ndarray:
    """An uninitialized NumPy array in pinned memory. It needs a GPU."""
    sizes: Any = shape if is_list(shape) else [shape]
    sizes = [check_integer("an entry of shape", size, 0, _LARGEST_ARRAY) for size in sizes]
    try:
        parsed = np.dtype(dtype)
    except (TypeError, ValueError):
        parsed = None
    if parsed is None or parsed.hasobject or not parsed.itemsize or parsed.shape:
        raise TypeError(f"dtype is {dtype!r}; expected a NumPy dtype of numbers")
    size = check_integer("the size of shape", math.prod(sizes) * parsed.itemsize, 0, _LARGEST_ARRAY)
    with context_on("cuda") as context:
        from numbakern.runtime.host.cuda import pinning

        return pinning.pinned_bytes(cast(Any, context).gpu, size).view(parsed).reshape(sizes)
