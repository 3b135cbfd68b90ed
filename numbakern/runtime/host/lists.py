"""Python lists that stand for small arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from numbakern.runtime.dtypes import FLOAT64, INT64, UINT64
from numbakern.runtime.host.tracing import pure


@pure
def array_from_list(name: str, value: Sequence[Any], dtype: np.dtype, most: int) -> np.ndarray:
    """`dtype` is a float type or int64; or uint64, whose bits come out as int64."""
    floats, unsigned = dtype.kind == "f", dtype == UINT64
    if value[most:]:
        raise ValueError(f"{name} has too many entries; expected {most} at most")
    try:
        array = np.array(value)
    except ValueError:
        raise ValueError(f"{name} is a ragged list; expected rows of equal length") from None
    if array.dtype in (UINT64, FLOAT64, object) and not floats and array.size:
        # These are what NumPy makes of integers beyond int64, of which only seeds may have any.
        items = np.array(value, object)
        if all(isinstance(item, (int, np.integer)) for item in items.flat):
            limit = 2**64 if unsigned else 2**63
            if not all(-(2**63) <= item < limit for item in items.flat):
                raise ValueError(f"{name} holds too large a number; expected one below {limit}")
            bits = np.array([int(item) % 2**64 for item in items.flat], UINT64)
            return bits.view(INT64).reshape(items.shape)
    if array.size and array.dtype.kind not in ("fiu" if floats else "iu"):
        expected = "numbers" if floats else "integers"
        raise TypeError(f"{name} is a list of {array.dtype}; expected {expected}")
    if not floats:
        return array.astype(INT64, copy=False)
    with np.errstate(over="ignore"):
        return array.astype(dtype)
