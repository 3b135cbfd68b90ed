"""The one dispatcher: an array, or a device's name, picks the context in which a call runs."""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from numbakern.runtime import requirements
from numbakern.runtime.dtypes import FLOAT64, INT64, INTEGERS
from numbakern.runtime.host.arrays import is_on_gpu, is_torch
from numbakern.runtime.host.buffer import Array
from numbakern.runtime.host.checks import check_dtype, check_size, is_list
from numbakern.runtime.host.context import MOST_ENTRIES, Context
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.host.lists import array_from_list
from numbakern.runtime.host.tracing import Trace, trace_of

_DEVICE_NAMES = "'cpu', 'cuda' or 'cuda:N'"


@functools.cache
def _cuda_contexts(for_torch: bool) -> Any:
    library = "torch" if for_torch else "cupy"
    with requirements.explained():
        return importlib.import_module(f"numbakern.runtime.host.cuda.{library}_context")


def context_of(name: str, value: Array) -> Context:
    """Where the argument `value` lives, with its library's current stream."""
    if is_on_gpu(name, value):
        return _cuda_contexts(is_torch(value)).context_of(value, trace_of(value))
    return CpuContext(trace_of(value), is_torch(value))


@functools.lru_cache(maxsize=64)
def _gpu_number(name: str) -> int | None:
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise ValueError(f"device is {name!r}; expected {_DEVICE_NAMES}")
    return int(match[1]) if match[1] else None


def context_on(device: Any, for_torch: bool = False, trace: Trace | None = None) -> Context:
    """Read a ``device=`` argument: "cpu", "cuda" for the current GPU, or "cuda:1"."""
    if not isinstance(device, str) and type(device).__module__ != "torch":
        raise TypeError(f"device is {device!r}; expected {_DEVICE_NAMES}")
    if str(device) == "cpu":
        return CpuContext(trace, for_torch)
    number = _gpu_number(str(device))
    return _cuda_contexts(for_torch).context_on(number, trace)


def to_host(name: str, value: Array, dtypes: Sequence[np.dtype]) -> np.ndarray:
    """An argument of either device, or a list, as a NumPy array. Floats keep their precision."""
    if is_list(value):
        return array_from_list(name, value, FLOAT64 if FLOAT64 in dtypes else INT64, MOST_ENTRIES)
    with context_of(name, value) as context:
        buffer = context.view(name, value)
        check_dtype(name, buffer.dtype, (*dtypes, *INTEGERS) if FLOAT64 in dtypes else dtypes)
        check_size(name, buffer, MOST_ENTRIES)
        return context.download(buffer)


class Backends:
    """A family's `cpu` and `cuda` modules, each imported when a call first needs it."""

    def __init__(self, package: str) -> None:
        self._import = functools.cache(lambda name: importlib.import_module(f"{package}.{name}"))

    def __getitem__(self, context: Context) -> Any:
        return self._import("cuda" if context.is_gpu else "cpu")
