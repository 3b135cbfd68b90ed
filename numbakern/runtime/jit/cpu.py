"""Compiling for the CPU, with `njit`."""

from __future__ import annotations

import inspect
import pickle
import re
from collections.abc import Callable
from typing import Any

import numba
from numba import types

from numbakern.runtime import lang as nl
from numbakern.runtime import numba_compat
from numbakern.runtime.jit.compiling import compiling, uninterrupted
from numbakern.runtime.jit.kernel import Kernel
from numbakern.runtime.lang import Pointer, i64

_BARE = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_FROM_C = {"no_cpython_wrapper": True, "no_cfunc_wrapper": False}
_FROM_PYTHON = {"nogil": True, "no_cfunc_wrapper": True}


def _compile(name: str, function: Callable[..., Any], signature: Any, callers: Any) -> bytes:
    # Stored code is found by its symbol, and a factory's variants would otherwise share one.
    function.__qualname__ = re.sub(r"\W", "_", name)
    with compiling(for_cuda=False):
        dispatcher = numba.njit(signature, **numba_compat.STORED_OPTIONS, **callers)(function)
        return numba_compat.serialized(dispatcher)


def _entry_for(parameters: tuple[Any, ...]) -> Callable[..., None]:
    """Make ``enter(task, words)``. The words are a kernel's address, and then its arguments."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        task, words = args
        numbers = iter(range(2**16))

        def read(kind: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(builder, kind, [read(field) for field in kind])
            word = builder.gep(words, [task.type(next(numbers))])
            return builder.load(builder.bitcast(word, context.get_value_type(kind).as_pointer()))

        address, *values = map(read, (i64, *parameters[1:]))
        numba_compat.call_compiled(context, builder, address, parameters, [task, *values])

    call = nl.intrinsic(lambda task, words: (types.none(task, words), emit))

    def enter(task: i64, words: Pointer[i64]) -> None:
        call(task, words)

    return enter


class CpuKernel(Kernel):
    """Decorates ``function(task, ...)``, which a launch calls once for each task number.

    Tasks run in any order, on several threads, with the GIL released.
    """

    _addresses: tuple[int, int] | None = None

    def code(self) -> bytes:
        """Read the kernel from disk, or compile it."""
        return self._stored_code(nl.TARGET, self._build)

    def addresses(self) -> tuple[int, int]:
        """Of the C function ``enter(task, words)``, and of the kernel, which is its first word."""
        return self._addresses or uninterrupted(self._load)

    def _build(self) -> bytes:
        kernel = _compile(self.name, self.function, types.none(*self.parameters), _BARE)
        enter, signature = _entry_for(self.parameters), types.none(i64, Pointer[i64])
        return pickle.dumps((_compile(f"{self.name}.enter", enter, signature, _FROM_C), kernel))

    def _load(self) -> tuple[int, int]:
        with numba_compat.global_compiler_lock:
            if self._addresses is None:
                entry, kernel = map(numba_compat.Loaded, pickle.loads(self.code()))
                self._addresses = entry.c_address, kernel.address
            return self._addresses


class HostFunction(Kernel):
    """Decorates a function that the runtime calls from Python, without the GIL, or from C."""

    _loaded: numba_compat.Loaded | None = None

    def __init__(self, function: Callable[..., Any], from_c: bool = False) -> None:
        super().__init__(function)
        self._callers = _FROM_C if from_c else _FROM_PYTHON

    def code(self) -> bytes:
        result = inspect.signature(self.function).return_annotation or types.none
        recipe = self.name, self.function, result(*self.parameters), self._callers
        return self._stored_code(nl.TARGET, lambda: _compile(*recipe))

    def loaded(self) -> numba_compat.Loaded:
        return self._loaded or uninterrupted(self._load)

    def _load(self) -> numba_compat.Loaded:
        with numba_compat.global_compiler_lock:
            if self._loaded is None:
                self._loaded = numba_compat.Loaded(self.code())
            return self._loaded
