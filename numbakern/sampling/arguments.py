"""Check the arguments of the sampling functions, and turn them into what the kernels take."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOATS, INT32, INT64, INTEGERS, UINT32, UINT64, computed_as
from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.checks import (
    check_choice,
    check_dtype,
    check_integer,
    check_real,
    check_shape,
    is_list,
    is_scalar,
)
from numbakern.runtime.host.context import Context
from numbakern.runtime.host.dispatch import Backends
from numbakern.runtime.host.output import Output
from numbakern.runtime.host.tracing import fixed
from numbakern.sampling.ordering import LARGEST_VOCABULARY
from numbakern.sampling.rows import MASK_BITS, Batch, split_row
from numbakern.sampling.settings import Draws, Filters, Tokens
from numbakern.sampling.weighting import Weighting

BACKENDS = Backends("numbakern.sampling")
LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
MAX_TASKS = 2**31 - 1  # a launch's most blocks
_ORDERS = ("top_k_first", "joint")
#: The arguments of `Arguments.filters`, in order.
Settings = tuple[Any, Any, Any, Any, bool]


def is_joint(name: str, order: Any) -> bool:
    return check_choice(name, order, _ORDERS) == "joint"


def refuse_frozen_seed(context: Context) -> None:
    if context.is_capturing:
        raise ValueError(
            "seed is None during graph capture, where it would freeze; expected a seed, "
            "with an offset in a GPU array that changes between replays"
        )


def _fresh_seed() -> int:
    return int.from_bytes(os.urandom(8), "little", signed=True)


class Arguments:
    """The arguments of one call on rows `values`, of shape ``(..., V)``.

    `arrays` collects those that an output must not overwrite.
    """

    __slots__ = (
        "arrays",
        "context",
        "dtype",
        "output_shape",
        "row_count",
        "row_shape",
        "rows",
        "values",
        "vocabulary",
    )

    def __init__(self, context: Context, name: str, values: Array) -> None:
        array = context.view(name, values)
        self.dtype, shape = check_dtype(name, array.dtype, FLOATS), array.shape
        vocabulary = fixed(shape[-1]) if shape else 0
        if not 1 <= vocabulary <= LARGEST_VOCABULARY:
            raise ValueError(
                f"{name} has shape {shape}; expected (..., V) "
                f"with a vocabulary V from 1 to {LARGEST_VOCABULARY}"
            )
        self.row_count = math.prod(shape[:-1])
        if self.row_count > MAX_TASKS:
            raise ValueError(f"{name} has shape {shape}; expected under 2**31 rows")
        self.context, self.rows, self.vocabulary = context, nl.IN_ORDER, vocabulary
        self.output_shape = self.row_shape = shape[:-1]
        self.values = context.dense(array, computed_as(self.dtype))
        self.arrays = [self.values]

    def small(self, name: str, value: Array, dtypes: Sequence[np.dtype]) -> Buffer:
        array = self.context.small(name, value, dtypes)
        self.arrays.append(array)
        return array

    def choose_rows(self, name: str, indices: Array, rows_name: str) -> Buffer:
        """Give the call an output for each of `indices`, in place of one for each row."""
        if self.values.ndim != 2:
            raise ValueError(f"{rows_name} has shape {self.values.shape}; expected 2-D with {name}")
        array = self.small(name, indices, INTEGERS)
        self.output_shape, self.rows = array.shape, nl.integers(array)
        return array

    def _entries(self, name: str, value: Array, dtypes: Sequence[np.dtype], shape: Any) -> Buffer:
        """One entry for each element of `shape`, or a single one that serves them all."""
        array = self.small(name, value, dtypes)
        if array.ndim and array.shape != (math.prod(shape),):
            check_shape(name, array, shape)
        return array

    def lists(self, name: str, value: Array, dtypes: Sequence[np.dtype]) -> Buffer:
        """An array with a last axis of any length for each row."""
        array = self.small(name, value, dtypes)
        check_shape(name, array, (*self.row_shape, array.shape[-1] if array.ndim else 0))
        return array

    def batch(self, bitmask: Array | None = None) -> Batch:
        vocabulary = self.vocabulary
        allowed, words, length = nl.ABSENT, 0, vocabulary
        if bitmask is not None:
            allowed = self.lists("bitmask", bitmask, (INT32, UINT32, INT64))
            if is_list(bitmask):
                allowed = self.context.dense(allowed, INT32)
            check_dtype("bitmask", allowed.dtype, (INT32, UINT32))
            words = fixed(allowed.shape[-1])
            length = min(vocabulary, MASK_BITS * words)
        rows = self.row_count
        return Batch(self.values, allowed, rows, words, vocabulary, length, *split_row(vocabulary))

    def real(self, name: str, value: Any, lowest: float, highest: float) -> nl.Setting:
        """A setting for all rows, which must be in range, or for each."""
        if is_scalar(value):
            number = check_real(name, value, lowest, highest)
            return nl.setting(min(number, LARGEST_FLOAT32) if highest == math.inf else number)
        return nl.setting(self._entries(name, value, FLOATS, self.row_shape))

    def temperature(self, value: Any) -> nl.Setting:
        return self.real("temperature", 1.0 if value is None else value, 0, math.inf)

    def _top_k(self, value: Any) -> nl.Integers:
        if is_scalar(value):
            return nl.integers(check_integer("top_k", value, -(2**63), 2**63 - 1))
        return nl.integers(self._entries("top_k", value, INTEGERS, self.row_shape))

    def filters(
        self,
        temperature: Any = 1.0,
        top_k: Any = 0,
        top_p: Any = 1.0,
        min_p: Any = 0.0,
        joint: bool = False,
    ) -> Filters:
        return Filters(
            self.real("temperature", temperature, 0, math.inf),
            self._top_k(top_k),
            self.real("top_p", top_p, 0, 1),
            self.real("min_p", min_p, 0, 1),
            joint,
        )

    def draws(self, seed: Any, offset: Any) -> Draws:
        if seed is None:
            refuse_frozen_seed(self.context)
            return self.draws_of(
                self.context.allocate(_fresh_seed), self._counter("offset", offset)
            )
        return Draws(self.rows, self._counter("seed", seed), self._counter("offset", offset))

    def draws_of(self, seed: int, offset: nl.Integers) -> Draws:
        """For a seed of our own making, which needs no check."""
        return Draws(self.rows, nl.Integers(nl.ABSENT, 0, 0, seed), offset)

    def _counter(self, name: str, value: Any) -> nl.Integers:
        """A 64-bit seed or offset, for all outputs or for each."""
        if is_scalar(value):
            number = check_integer(name, value, -(2**63), 2**64 - 1)
            return nl.integers(number if number < 2**63 else number - 2**64)
        return nl.integers(self._entries(name, value, (*INTEGERS, UINT64), self.output_shape))

    def output(self, out: Array | None, shape: tuple[int, ...], dtype: np.dtype) -> Output:
        computed = computed_as(dtype) if dtype.kind == "f" else dtype
        return Output(self.context, out, shape, dtype, computed, self.arrays)

    def sample(
        self, weighting: Weighting, batch: Batch, filters: Filters, draws: Draws, tokens: Tokens
    ) -> None:
        ids: Any = tokens.ids
        if not batch.rows:  # any index is out of range, and a kernel would read row 0's settings
            self.context.fill_bytes(ids, tokens.missing & 0xFF)
            if tokens.valid is not nl.ABSENT:
                self.context.fill_bytes(cast(Buffer, tokens.valid), 0)
        elif ids.size:
            backend = BACKENDS[self.context]
            backend.sample(self.context, weighting, ids.size, batch, filters, draws, tokens)
