"""Compile and launch CPU kernels."""

from __future__ import annotations

import functools
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from numbakern.runtime import kernel_cache
from numbakern.runtime.compiling import compiling
from numbakern.runtime.cpu import calling, features, floats, threads  # noqa: F401
from numbakern.runtime.kernel import Kernel
from numbakern.runtime.language import i64
from numbakern.runtime.lean_pipeline import lean_pipeline

_OPTIONS = {"error_model": "numpy", "fastmath": False, "no_cfunc_wrapper": True}


def _compile(function: Callable[..., None], parameters: tuple[Any, ...], **options: Any) -> Any:
    """Compile with `njit`, to the form that Numba's own cache would store."""
    with compiling():
        dispatcher = numba.njit(types.none(*parameters), **_OPTIONS, **options)(function)
    compiled = dispatcher.overloads[parameters]
    if compiled.library.has_dynamic_globals:
        raise RuntimeError(f"{function.__name__} holds addresses that no other process could use")
    return compiled._reduce()


def _load(stored: Any) -> CompileResult:
    rtsys.initialize(cpu_target.target_context)
    return CompileResult._rebuild(cpu_target.target_context, *stored)


def _address(compiled: CompileResult) -> int:
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


def stored_pool() -> bytes:
    """The code of the one parallel loop, from disk or else compiled."""

    def build() -> bytes:
        return dumps(_compile(calling.share_tasks, (i64,) * 5, parallel=True))

    return kernel_cache.load_or_build("share_tasks", Path(__file__), features.TARGET, build)


@functools.cache
@global_compiler_lock
def _pool_address() -> int:
    return _address(_load(pickle.loads(stored_pool())))


class CpuKernel(Kernel):
    """Decorates ``function(task, ...)``, which a launch calls once for each task number.

    Tasks run in any order, on several threads, with the GIL released.
    """

    _entry: Callable[..., None] | None = None

    def launch(self, tasks: int, nanoseconds: float, *arguments: Any) -> None:
        """Run `tasks` tasks, which would take one thread about `nanoseconds` in all."""
        entry = self._entry or self.load()
        count = threads.threads_for(tasks, nanoseconds)
        if count == 1:
            entry(0, self._task_address, tasks, 1, arguments)
        else:
            threads.run_on_pool(entry, _pool_address(), self._task_address, tasks, count, arguments)

    def code(self) -> bytes:
        """Read the kernel from disk, or compile it."""
        return self._stored_code(features.TARGET, self._build)

    def load(self) -> Callable[..., None]:
        with global_compiler_lock:
            if self._entry is None:
                task, entry = pickle.loads(self.code())
                self._task_address = _address(_load(task))
                self._entry = _load(entry).entry_point
            return self._entry

    def _build(self) -> bytes:
        # Stored code is found by its symbol, and a factory's variants would otherwise share one.
        self.function.__qualname__ = re.sub(r"\W", "_", self.name)
        arguments = types.Tuple(self.parameters[1:])
        with global_compiler_lock, lean_pipeline("numba.core"):
            task = _compile(self.function, self.parameters, no_cpython_wrapper=True, _nrt=False)
        entry = _compile(calling.enter, (i64, i64, i64, i64, arguments), nogil=True, _nrt=False)
        return dumps((task, entry))
