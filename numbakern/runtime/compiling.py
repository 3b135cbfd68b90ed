"""What surrounds the compiling of a kernel on either device, to shorten a first call."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from numba.core.compiler_lock import global_compiler_lock
from numba.core.types.functions import BaseFunction


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Stand in for a part of Numba, which is as it was afterwards."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def _one_collection() -> Iterator[None]:
    """Numba keeps millions of small objects, which the collector would walk again and again.

    It also leaves cycles of exceptions, whose tracebacks hold every caller's variables. Those are
    all still young at the end, and must go then, or a dropped cache would keep its memory.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.collect(0)
            gc.enable()


def _calls_typed_once() -> contextlib.AbstractContextManager[None]:
    """Numba tries every overload of a function anew for each call, in each round of inference."""
    type_call = BaseFunction.get_call_type
    known: dict[Any, tuple[Any, Any, Any]] = {}

    def type_call_once(function: Any, context: Any, args: Any, keywords: Any) -> Any:
        # Hashing a function is slow. Its entry keeps it alive, so that its id stays its own.
        key = id(function), context, tuple(args), tuple(dict(keywords).items())
        _, signature, implementation = known.get(key, (None, None, None))
        # Lowering asks the function for its latest choice, which another call may have replaced.
        if signature is None or function.get_impl_key(signature) != implementation:
            signature = type_call(function, context, args, keywords)
            known[key] = function, signature, function.get_impl_key(signature)
        return signature

    return replaced(BaseFunction, "get_call_type", type_call_once)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Hold the compiler and spare it repeated work."""
    with global_compiler_lock, _one_collection(), _calls_typed_once():
        yield
