"""Laying out a launch's arguments as the driver takes them: their size, and then each field.

Numba passes a tuple as its fields. A packer is written out as source, because looping over some
fifty fields took as long as the launch.
"""

from __future__ import annotations

import inspect
import itertools
import struct
from collections.abc import Callable, Iterator
from typing import Any

from numba import types

from numbakern.runtime.language import PointerType, f32, i32, i64, u32, u64

_STRUCT_CODES = {i32: "i", u32: "I", i64: "q", u64: "Q", f32: "f"}
_SIZE_BYTES = 8


def _leaves(tree: Any) -> Iterator[Any]:
    """Of a tuple of values, or of a tuple type."""
    for item in tree:
        yield from _leaves(item) if isinstance(item, (tuple, types.BaseTuple)) else [item]


def _code(kind: Any) -> str:
    return "Q" if isinstance(kind, PointerType) else _STRUCT_CODES[kind]


def _field(name: str, kind: Any) -> str:
    """A pointer is given as an address or as a CuPy array."""
    is_pointer = isinstance(kind, PointerType)
    return f"{name} if type({name}) is int else {name}.data.ptr" if is_pointer else name


def _define(source: str, codes: str) -> Callable[..., None]:
    scope: dict[str, Any] = {"pack_into": struct.Struct(codes).pack_into}
    exec(source, scope)
    return scope["pack"]


def packer(parameters: tuple[Any, ...]) -> Callable[..., None]:
    """Make ``pack(buffer, arguments)``."""
    kinds, numbers = list(_leaves(parameters)), itertools.count()

    def pattern(kind: Any) -> str:
        if isinstance(kind, (tuple, types.BaseTuple)):
            return f"({', '.join(map(pattern, kind))},)"
        return f"field{next(numbers)}"

    codes = "@Q" + "".join(map(_code, kinds))
    fields = ", ".join(_field(f"field{number}", kind) for number, kind in enumerate(kinds))
    size = struct.calcsize(codes) - _SIZE_BYTES
    body = f"{pattern(parameters)} = arguments; pack_into(buffer, 0, {size}, {fields})"
    return _define(f"def pack(buffer, arguments): {body}", codes)


def partial_packer(
    parameters: tuple[Any, ...], arguments_for: Callable[..., tuple[Any, ...]]
) -> Callable[..., None]:
    """Make ``pack(buffer, *changing)``, which packs ``arguments_for(*changing)``.

    That function must only place what it is given among numbers. It is called once, with names,
    and the numbers are packed once.
    """
    names = list(inspect.signature(arguments_for).parameters)
    kinds, values = list(_leaves(parameters)), list(_leaves(arguments_for(*names)))
    whole = "@Q" + "".join(map(_code, kinds))
    numbers = (0 if isinstance(value, str) else value for value in values)
    packed = struct.pack(whole, struct.calcsize(whole) - _SIZE_BYTES, *numbers)
    codes, fields, done = "=", [], 0
    for number, (kind, value) in enumerate(zip(kinds, values, strict=True)):
        if isinstance(value, str):
            end = struct.calcsize(whole[: len("@Q") + number + 1])
            before = packed[done : end - struct.calcsize(_code(kind))]
            codes, done = f"{codes}{len(before)}s{_code(kind)}", end
            fields += [repr(before), _field(value, kind)]
    body = f"pack_into(buffer, 0, {', '.join([*fields, repr(packed[done:])])})"
    return _define(f"def pack(buffer, {', '.join(names)}): {body}", f"{codes}{len(packed) - done}s")
