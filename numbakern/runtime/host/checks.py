"""Argument checks. Each error names the argument, what arrived and what was expected."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from numbakern.runtime.host.tracing import pure


def _one_of(options: Collection[Any]) -> str:
    *others, last = options
    return f"{', '.join(others)} or {last}" if others else last


def is_scalar(value: Any) -> bool:
    """Whether `value` is a Python or NumPy number, as opposed to an array or a list."""
    if isinstance(value, (float, int, np.generic)):
        return True
    return not hasattr(value, "ndim") and isinstance(value, numbers.Number)  # which is slow


def is_list(value: Any) -> bool:
    """Whether `value` is a Python sequence that may stand for a small array."""
    return isinstance(value, (list, tuple, range))


def check_integer(name: str, value: Any, lowest: int, highest: int) -> int:
    if value.__class__ is not int:  # which a symbol also answers
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} is {value!r}; expected an integer")
        value = value.item() if isinstance(value, np.generic) else int(value)
    if not lowest <= value <= highest:
        raise ValueError(f"{name} is {value}; expected an integer from {lowest} to {highest}")
    return value


def check_real(name: str, value: Any, lowest: Any, highest: Any) -> float:
    if value.__class__ is not float and (
        isinstance(value, bool) or not isinstance(value, numbers.Real)
    ):
        raise TypeError(f"{name} is {value!r}; expected a number")
    if isinstance(value, np.generic):  # a half cannot hold the limits
        value = value.item()
    if not lowest <= value <= highest:
        raise ValueError(f"{name} is {value}; expected a number from {lowest} to {highest}")
    return value if isinstance(value, float) else _as_float(value)


@pure
def _as_float(value: Any) -> float:
    try:
        return float(value)
    except OverflowError:  # a Python int can be larger than any float
        return math.inf


def check_flag(name: str, value: Any) -> bool:
    try:
        return bool(value)
    except (ValueError, RuntimeError):  # which is how arrays and tensors object
        raise TypeError(
            f"{name} is of type {type(value).__name__}; expected True or False"
        ) from None


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} is {value!r}; expected {_one_of([repr(choice) for choice in choices])}")


def check_dtype(name: str, dtype: np.dtype, allowed: Sequence[np.dtype]) -> np.dtype:
    """Return `dtype` in this machine's byte order, if that is among `allowed`."""
    if dtype in allowed:
        return dtype
    if not dtype.isnative and dtype.newbyteorder() in allowed:
        return dtype.newbyteorder()
    raise TypeError(f"{name} has dtype {dtype}; expected {_one_of([str(d) for d in allowed])}")


def parse_dtype(name: str, value: Any, allowed: Sequence[np.dtype]) -> np.dtype:
    """Read a ``dtype=`` argument: a name, or a NumPy or torch dtype."""
    try:
        spelled = str(value).removeprefix("torch.") if type(value).__module__ == "torch" else value
        dtype = None if value is None else np.dtype(spelled)
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype not in allowed:
        raise TypeError(f"{name} is {value!r}; expected {_one_of([str(d) for d in allowed])}")
    return dtype


def check_ndim(name: str, array: Any, ndim: int) -> None:
    if array.ndim != ndim:
        raise ValueError(f"{name} has shape {array.shape}; expected a {ndim}-D array")


def check_shape(name: str, array: Any, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; expected {shape}")


def check_size(name: str, array: Any, most: int) -> None:
    if array.size > most:
        raise ValueError(f"{name} has {array.size} entries; expected {most} at most")
