"""A call's launches as compiled code takes them: a list of eight-byte words.

A launch is its own length in words, a header that suits the device, and a word for each of the
kernel's fields. Narrower values lie at the start of their words. A length of 0 ends the list.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from numba import types
from numba.extending import NativeValue, unbox

from numbakern.runtime import lang as nl
from numbakern.runtime.host.buffer import Buffer
from numbakern.runtime.host.tracing import trace_of
from numbakern.runtime.lang import f32, u64

_CODES = {f32: "f4x", u64: "Q"}


@unbox(nl.PointerType)
def _unbox_bytes(kind: Any, value: Any, c: Any) -> NativeValue:
    """A host function's pointer is given as a `bytes` object."""
    start = c.pyapi.bytes_as_string(value)
    return NativeValue(c.builder.bitcast(start, c.context.get_value_type(kind)))


@functools.cache
def _codes_of(fields: tuple[Any, ...]) -> list[str]:
    return ["P" if isinstance(kind, types.CPointer) else _CODES.get(kind, "q") for kind in fields]


@functools.lru_cache(maxsize=256)
def _struct(codes: str) -> struct.Struct:
    return struct.Struct(f"<{codes}")


def _flatten(values: Iterable[Any], leaves: list[Any]) -> list[Any]:
    for value in values:
        if isinstance(value, tuple):
            _flatten(value, leaves)
        else:
            leaves.append(value)
    return leaves


class LaunchList:
    __slots__ = ("_buffers", "_codes", "_words")

    def __init__(self) -> None:
        self._codes: list[str] = []
        self._words: list[Any] = []
        self._buffers: list[Buffer] = []

    def __bool__(self) -> bool:
        return bool(self._words)

    def add(
        self, header: Any, fields: Sequence[Any], arguments: Any, view: Callable[[Any], Buffer]
    ) -> None:
        """A pointer is given as an address, a `Buffer`, or an array that `view` can see."""
        codes, words = ["q"] * (1 + len(header)), [1 + len(header) + len(fields), *header]
        for code, word in zip(_codes_of(fields), _flatten(arguments, []), strict=True):
            if code == "P" and type(word) is not int and trace_of(word) is None:
                self._buffers.append(word if type(word) is Buffer else view(word))
                word = self._buffers[-1].address
            codes.append("q" if code == "P" else code)
            words.append(word)
        self._codes += codes
        self._words += words

    def packer(self, is_traced: bool) -> tuple[Any, ...]:
        """A function that gives the bytes, and its arguments. A plan's constants are packed now."""
        codes, words = [*self._codes, "q"], [*self._words, 0]
        if is_traced:
            pairs, codes, words = zip(codes, words, strict=True), [], []
            for is_constant, run in itertools.groupby(pairs, lambda p: not trace_of(p[1])):
                run_codes, run_words = zip(*run, strict=True)
                if is_constant:
                    packed = struct.pack("<" + "".join(run_codes), *run_words)
                    run_codes, run_words = (f"{len(packed)}s",), (packed,)
                codes += run_codes
                words += run_words
        return _struct("".join(codes)).pack, *words
