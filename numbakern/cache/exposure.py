"""How a table is put within reach of a device's kernels."""

from __future__ import annotations

import contextlib
import mmap
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from numbakern.cache.row_types import ROW_ALIGNMENT

#: A table that needs padding goes to a GPU in parts of about this size.
_UPLOAD_BYTES = 64 << 20


@dataclass(frozen=True)
class Exposure:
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


def is_mapped(data: np.ndarray) -> bool:
    owner: Any = data
    while owner is not None and not isinstance(owner, mmap.mmap):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner is not None or _lies_in_a_file(data.ctypes.data)


def _lies_in_a_file(address: int) -> bool:
    """Linux lists what libraries such as torch have mapped without Python's `mmap`.

    Pinned and shared memory are listed too, but under devices or deleted names.
    """
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as mappings:
        for line in mappings:
            span, *fields = line.rstrip(b"\n").split(maxsplit=5)
            start, end = (int(bound, 16) for bound in span.split(b"-"))
            if start <= address < end:
                return fields[-1].startswith(b"/") and os.path.isfile(fields[-1])
    return False


def expose(place: Any, data: np.ndarray, row_bytes: int, is_resident: bool) -> Exposure:
    if not place.is_gpu:
        return Exposure(data.ctypes.data, data.strides[0], row_bytes, data)
    from numbakern.runtime.cuda import pinning

    padded = -(-row_bytes // ROW_ALIGNMENT) * ROW_ALIGNMENT
    if is_resident:
        on_device = _upload_padded(place, data[:, :row_bytes], padded)
        return Exposure(place.address(on_device), padded, padded, on_device)
    if is_mapped(data):  # pinning would load it whole
        return Exposure(0, 0, padded)
    is_aligned = data.flags.c_contiguous and (data.ctypes.data | data.shape[1]) % ROW_ALIGNMENT == 0
    if is_aligned and (pinned := pinning.pin_in_place(data)):
        return Exposure(pinned.device_address, data.shape[1], padded, pinned)
    pinned = pinning.pinned_bytes((len(data), padded))
    pinned.array[:, :row_bytes], pinned.array[:, row_bytes:] = data[:, :row_bytes], 0
    return Exposure(pinned.device_address, padded, padded, pinned, pinned.array)


def _upload_padded(place: Any, rows: np.ndarray, padded: int) -> Any:
    on_device = place.aligned_bytes(len(rows) * padded).reshape(len(rows), padded)
    step = max(_UPLOAD_BYTES // padded, 1)
    for start in range(0, len(rows), step):
        part = np.pad(rows[start : start + step], ((0, 0), (0, padded - rows.shape[1])))
        place.copy(on_device[start : start + step], place.upload(part))
    return on_device
