"""The types of a file's metadata, and its values as bytes.

Python has one integer and one float, which are stored as llama.cpp usually expects them. A loaded
value that was stored in another way is of a subclass that remembers how, so its type survives
copying, pickling and merging into another dictionary.
"""

from __future__ import annotations

import numbers
import struct
from typing import Any

import numpy as np

#: Each type of number, by its id, as `struct` and NumPy both spell it.
NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
DEEPEST_ARRAY = 8
_UINT32, _INT32, _FLOAT32, _BOOL, _UINT64, _INT64, _FLOAT64 = 4, 5, 6, 7, 10, 11, 12
_KINDS_OF_DTYPES = {np.dtype(code).str[1:]: kind for kind, code in NUMBERS.items()}
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class TypedInt(int):
    kind: int


class TypedFloat(float):
    kind: int


class TypedList(list[Any]):
    #: Of its elements.
    kind: int


def _integer_kind(lowest: int, highest: int, usual: int) -> int:
    for kind in (usual, _INT32, _UINT32, _INT64, _UINT64):
        limits = np.iinfo(NUMBERS[kind])
        if limits.min <= lowest and highest <= limits.max:
            return kind
    raise ValueError(f"has {lowest if lowest < 0 else highest}; expected integers of 64 bits")


def _common_kind(values: Any, usual_integer: int) -> int:
    """The type in which these Python values are stored."""
    classes = set(map(type, values))

    def all_are(*bases: type) -> bool:
        return all(issubclass(found, bases) for found in classes)

    if all_are(str, bytes):
        return STRING
    if all_are(list, tuple, np.ndarray):
        return ARRAY
    if all_are(bool, np.bool_):
        return _BOOL
    if all_are(numbers.Integral):
        return _integer_kind(min(values), max(values), usual_integer)
    if all_are(numbers.Real):
        sizes = np.abs(np.array(values, np.float64))
        return _FLOAT64 if (np.isfinite(sizes) & (sizes > _LARGEST_FLOAT32)).any() else _FLOAT32
    names = " and ".join(sorted(found.__name__ for found in classes))
    raise TypeError(f"has {names}; expected a number, a string, or a list of one of those")


def _dtype_kind(dtype: np.dtype) -> int:
    if dtype.str[1:] not in _KINDS_OF_DTYPES:
        raise TypeError(f"has dtype {dtype}; expected an integer, float32, float64 or bool")
    return _KINDS_OF_DTYPES[dtype.str[1:]]


def _kind_of(value: Any) -> int:
    if isinstance(value, (TypedInt, TypedFloat)):
        return value.kind
    if isinstance(value, (np.number, np.bool_)):
        return _dtype_kind(value.dtype)
    return _common_kind([value], _UINT32)


def _element_kind(values: Any) -> int:
    if isinstance(values, TypedList):
        return values.kind
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind not in "OSU":
        return _dtype_kind(values.dtype)
    return _common_kind(values, _INT32)


def with_kind(value: Any, kind: int) -> Any:
    """A loaded number or list, such that saving it gives `kind` again: for a list, its elements."""
    if (_element_kind if isinstance(value, list) else _kind_of)(value) == kind:
        return value
    typed = {int: TypedInt, float: TypedFloat, list: TypedList}[type(value)](value)
    typed.kind = kind
    return typed


def pack_string(text: str | bytes) -> bytes:
    data = text if isinstance(text, bytes) else text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(data)) + data


def _pack(values: Any, kind: int, depth: int) -> bytes:
    if kind in NUMBERS:
        return struct.pack(f"<{len(values)}{NUMBERS[kind]}", *values)
    if kind == STRING:
        return b"".join(map(pack_string, values))
    if depth == DEEPEST_ARRAY and len(values):
        raise ValueError(f"has lists over {depth} deep; expected fewer")
    pairs = ((inner, _element_kind(inner)) for inner in values)
    return b"".join(
        struct.pack("<IQ", own, len(inner)) + _pack(inner, own, depth + 1) for inner, own in pairs
    )


def pack_entry(key: Any, value: Any) -> bytes:
    if not isinstance(key, str):
        raise TypeError(f"metadata has the key {key!r}; expected a string")
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    try:
        kind = _kind_of(value)
        return pack_string(key) + struct.pack("<I", kind) + _pack([value], kind, 0)
    except (struct.error, OverflowError, AttributeError, UnicodeError) as error:
        raise ValueError(f"metadata[{key!r}] does not fit its stored type: {error}") from None
    except TypeError as error:
        raise TypeError(f"metadata[{key!r}] {error}") from None
    except ValueError as error:
        raise ValueError(f"metadata[{key!r}] {error}") from None
