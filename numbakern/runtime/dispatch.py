"""The one dispatcher: an array, or a device's name, picks the place where a call runs."""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime.array_kinds import is_on_gpu, is_torch
from numbakern.runtime.cpu.place import HOST, TORCH_HOST
from numbakern.runtime.cuda import requirements
from numbakern.runtime.place import Array, Place

_DEVICE_NAMES = "'cpu', 'cuda' or 'cuda:N'"


@functools.cache
def _cuda_places() -> Any:
    with requirements.explained():
        return importlib.import_module("numbakern.runtime.cuda.place")


def place_of(name: str, value: Array) -> Place:
    """Where the argument `value` lives, with its library's current stream."""
    if type(value) is np.ndarray:
        return HOST
    if type(value).__module__ == "cupy" or is_on_gpu(name, value):
        return _cuda_places().place_of(value)
    return TORCH_HOST if is_torch(value) else HOST


@functools.lru_cache(maxsize=64)
def place_maker(name: str) -> Callable[[bool], Place]:
    """``make(for_torch)``, which spares an object's calls the reading of its device's name."""
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", name)):
        raise ValueError(f"device is {name!r}; expected {_DEVICE_NAMES}")
    if name == "cpu":
        return lambda for_torch: TORCH_HOST if for_torch else HOST
    return functools.partial(_cuda_places().place_on, int(match[1]) if match[1] else None)


def place_named(device: Any, for_torch: bool = False) -> Place:
    """Read a ``device=`` argument: "cpu", "cuda" for the current GPU, or "cuda:1"."""
    if not isinstance(device, str) and type(device).__module__ != "torch":
        raise TypeError(f"device is {device!r}; expected {_DEVICE_NAMES}")
    return place_maker(str(device))(for_torch)


class Backends:
    """A family's `cpu` and `cuda` modules, each imported when a call first needs it."""

    def __init__(self, package: str) -> None:
        self._import = functools.cache(lambda name: importlib.import_module(f"{package}.{name}"))

    def __getitem__(self, place: Place) -> Any:
        return self._import("cuda" if place.is_gpu else "cpu")
