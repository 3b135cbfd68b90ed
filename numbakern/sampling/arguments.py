"""Check a sampler's arguments and turn them into what the kernels take."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from numbakern.runtime.checks import check_dtype, check_integer, check_real, check_shape, is_scalar
from numbakern.runtime.dtypes import FLOATS, INT32, INT64, INTEGERS, UINT32, UINT64, computed_as
from numbakern.runtime.operands import ABSENT, IN_ORDER, Integers, Setting, integers, setting
from numbakern.runtime.place import Array, Native, Place
from numbakern.sampling.ordering import LARGEST_VOCABULARY
from numbakern.sampling.rows import divide
from numbakern.sampling.rules import Batch

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_MOST_OUTPUTS = 2**31 - 1  # a launch's most blocks


@functools.lru_cache(maxsize=256, typed=True)
def _scalar_setting(name: str, value: Any, highest: float) -> Setting:
    return setting(min(check_real(name, value, 0, highest), _LARGEST_FLOAT32))


class Arguments:
    """The arguments of one call. `arrays` collects those that its output must not overwrite."""

    __slots__ = ("arrays", "output_shape", "place", "row_shape", "rows", "values")

    def __init__(self, place: Place, name: str, values: Array, indices: Array | None) -> None:
        array = place.view(name, values)
        dtype = check_dtype(name, array.dtype, FLOATS)
        if array.ndim == 0 or not 1 <= array.shape[-1] <= LARGEST_VOCABULARY:
            raise ValueError(
                f"{name} has shape {array.shape}; expected (..., V) "
                f"with a vocabulary V from 1 to {LARGEST_VOCABULARY}"
            )
        self.place, self.arrays = place, []
        self.output_shape = self.row_shape = array.shape[:-1]
        self.rows = IN_ORDER
        if indices is not None:
            if array.ndim != 2:
                raise ValueError(f"{name} has shape {array.shape}; expected 2-D with indices")
            rows = self._small("indices", indices, INTEGERS)
            self.output_shape, self.rows = rows.shape, integers(rows)
        if math.prod(self.output_shape) > _MOST_OUTPUTS:
            raise ValueError(
                f"the result has shape {self.output_shape}; expected under 2**31 tokens"
            )
        self.values = place.dense(array, computed_as(dtype))
        self.arrays.append(self.values)

    def _small(self, name: str, value: Array, dtypes: Sequence[np.dtype]) -> Native:
        array = self.place.small(name, value, dtypes)
        self.arrays.append(array)
        return array

    def _entries(self, name: str, value: Array, dtypes: Sequence[np.dtype], shape: Any) -> Native:
        """One entry for each element of `shape`, or a single one that serves them all."""
        array = self._small(name, value, dtypes)
        if array.ndim and array.shape != (math.prod(shape),):
            check_shape(name, array, shape)
        return array

    def batch(self, bitmask: Array | None) -> Batch:
        vocabulary = self.values.shape[-1]
        allowed, words, length = ABSENT, 0, vocabulary
        if bitmask is not None:
            allowed = self._small("bitmask", bitmask, (INT32, UINT32, INT64))
            if isinstance(bitmask, (list, tuple)):
                allowed = self.place.dense(allowed, INT32)
            check_dtype("bitmask", allowed.dtype, (INT32, UINT32))
            words = allowed.shape[-1] if allowed.ndim else 0
            check_shape("bitmask", allowed, (*self.row_shape, words))
            length = min(vocabulary, 32 * words)
        rows = self.values.size // vocabulary
        return Batch(self.values, allowed, rows, words, vocabulary, length, *divide(vocabulary))

    def real(self, name: str, value: Any, highest: float) -> Setting:
        """A setting from 0 to `highest`, for all rows or for each."""
        if is_scalar(value):
            return _scalar_setting(name, value, highest)
        return setting(self._entries(name, value, FLOATS, self.row_shape))

    def top_k(self, value: Any) -> Integers:
        if is_scalar(value):
            return integers(check_integer("top_k", value, -(2**63), 2**63 - 1))
        return integers(self._entries("top_k", value, INTEGERS, self.row_shape))

    def seed(self, value: Any) -> Integers:
        if value is not None:
            return self.counter("seed", value)
        if self.place.is_capturing():
            raise ValueError(
                "seed is None during graph capture, where it would freeze; expected a seed, "
                "with an offset in a GPU array that changes between replays"
            )
        return integers(int.from_bytes(os.urandom(8), "little", signed=True))

    def counter(self, name: str, value: Any) -> Integers:
        """A 64-bit seed or offset, for all outputs or for each."""
        if is_scalar(value):
            number = check_integer(name, value, -(2**63), 2**64 - 1)
            return integers(number if number < 2**63 else number - 2**64)
        return integers(self._entries(name, value, (*INTEGERS, UINT64), self.output_shape))
