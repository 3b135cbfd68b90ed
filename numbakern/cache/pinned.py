"""Host arrays that a GPU can read."""

from __future__ import annotations

import math
from typing import Any, cast

import numpy as np

from numbakern.runtime.host.checks import check_integer, is_list
from numbakern.runtime.host.dispatch import context_on


def pinned_empty(shape: int | tuple[int, ...], dtype: Any = np.uint8) -> np.ndarray:
    """An uninitialized NumPy array in pinned memory. It needs a GPU."""
    sizes: Any = shape if is_list(shape) else [shape]
    sizes = [check_integer("an entry of shape", size, 0, 2**62) for size in sizes]
    try:
        parsed = np.dtype(dtype)
    except (TypeError, ValueError):
        parsed = None
    if parsed is None or parsed.hasobject or not parsed.itemsize or parsed.shape:
        raise TypeError(f"dtype is {dtype!r}; expected a NumPy dtype of numbers")
    size = check_integer("the size of shape", math.prod(sizes) * parsed.itemsize, 0, 2**62)
    with context_on("cuda") as context:
        from numbakern.runtime.host.cuda import pinning

        return pinning.pinned_bytes(cast(Any, context).gpu, size).view(parsed).reshape(sizes)
