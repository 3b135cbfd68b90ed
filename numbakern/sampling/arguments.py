"""Check the arguments of the sampling functions, and turn them into what the kernels take."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import (
    BOOL,
    FLOATS,
    INT32,
    INT64,
    INTEGERS,
    UINT32,
    UINT64,
    computed_as,
)
from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.checks import (
    check_choice,
    check_dtype,
    check_integer,
    check_real,
    check_shape,
    check_size,
    is_list,
    is_scalar,
)
from numbakern.runtime.host.context import MOST_ENTRIES, Context
from numbakern.runtime.host.dispatch import Backends
from numbakern.runtime.host.output import Output
from numbakern.runtime.host.tracing import fixed
from numbakern.sampling.adjustments import UNADJUSTED, Adjustments
from numbakern.sampling.conversions import pack_mask
from numbakern.sampling.layouts import broadcast, row_stride
from numbakern.sampling.ordering import LARGEST_VOCABULARY
from numbakern.sampling.rows import MASK_BITS, Batch, Logits, split_row
from numbakern.sampling.settings import NO_TOKEN, Draws, Filters, Tokens
from numbakern.sampling.weighting import Weighting

BACKENDS = Backends("numbakern.sampling")
LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
MAX_TASKS = 2**31 - 1  # a launch's most blocks
_NANOSECONDS_PER_MASK_WORD = 2
_NO_FILTERS = Filters(nl.setting(1.0), nl.integers(0), nl.setting(1.0), nl.setting(0.0), False)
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


def _has_none(seeds: Sequence[Any]) -> bool:
    return any(
        seed is None or (isinstance(seed, (list, tuple)) and _has_none(seed)) for seed in seeds
    )


def _with_fresh_seeds(seeds: Any) -> Any:
    if isinstance(seeds, (list, tuple)):
        return [_with_fresh_seeds(seed) for seed in seeds]
    return _fresh_seed() if seeds is None else seeds


class Arguments:
    """The arguments of one call on rows `values`, of shape ``(..., V)``.

    `arrays` collects those that an output must not overwrite. The rows lie `stride` apart. Settings
    have `setting_shape`, and seeds `output_shape`.
    """

    __slots__ = (
        "arrays",
        "context",
        "dtype",
        "output_shape",
        "row_count",
        "row_shape",
        "rows",
        "setting_shape",
        "stride",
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
        self.output_shape = self.setting_shape = self.row_shape = shape[:-1]
        self.arrays: list[Buffer] = []
        self.use(array, computed_as(self.dtype))

    def use(self, array: Buffer, dtype: np.dtype) -> None:
        """Take `array` for the rows: in place if it has `dtype`, and they are evenly spaced."""
        stride = row_stride(array) if array.dtype == dtype and array.strides else None
        if stride is None:
            self.values, self.stride = self.context.dense(array, dtype), self.vocabulary
            self.arrays.append(self.values)
        else:
            self.values, self.stride = array, stride
            extent = (self.row_count - 1) * stride + self.vocabulary
            self.arrays.append(Buffer(array.address, (extent,), dtype, array.array))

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
        """One entry for each element of `shape`, or a 0-D one that serves them all."""
        array = self.small(name, value, dtypes)
        if not array.ndim or array.shape == shape:
            return array
        if array.shape in ((math.prod(shape),), (*shape, 1)):
            return array
        return self.spread(name, array, shape)

    def spread(self, name: str, array: Buffer, shape: tuple[int, ...]) -> Buffer:
        """Broadcast a dense array to `shape`, after dropping a last axis of 1 that is too many."""
        if array.ndim == len(shape) + 1 and array.shape[-1] == 1:
            view = broadcast(array.reshape(*array.shape[:-1]), shape)
        else:
            view = broadcast(array, shape)
        if view is None:
            raise ValueError(
                f"{name} has shape {array.shape}; expected one that broadcasts to {shape}"
            )
        if array.size == 1:
            return Buffer(array.address, (), array.dtype, array.array)
        return self.context.converted(view, array.dtype)

    def lists(self, name: str, value: Array, dtypes: Sequence[np.dtype]) -> Buffer:
        """An array with a last axis of any length for each row."""
        array = self.small(name, value, dtypes)
        check_shape(name, array, (*self.row_shape, array.shape[-1] if array.ndim else 0))
        return array

    def _packed(self, flags: Buffer) -> Buffer:
        words = nl.ceil_div(self.vocabulary, MASK_BITS)
        packed = self.context.temporary((*flags.shape[:-1], words), INT32)
        arguments = packed.size, flags, self.vocabulary, packed
        self.context.launch_items(pack_mask, packed.size, _NANOSECONDS_PER_MASK_WORD, *arguments)
        return packed

    def _mask(self, bitmask: Array) -> Buffer:
        """Its words, for each row. It may be given for each setting, where those are fewer."""
        if is_list(bitmask):
            mask = self.context.dense(self.small("bitmask", bitmask, (INT64,)), INT32)
        else:  # one flag for each token may be many more entries than a small array has
            mask = self.context.view("bitmask", bitmask)
        dtype = check_dtype("bitmask", mask.dtype, (INT32, UINT32, BOOL))
        is_shared = self.setting_shape is not self.row_shape and mask.ndim == len(self.row_shape)
        shape = self.setting_shape if is_shared else self.row_shape
        check_shape("bitmask", mask, (*shape, mask.shape[-1] if mask.ndim else 0))
        if dtype == BOOL:
            check_shape("bitmask", mask, (*shape, self.vocabulary))
            mask = self._packed(self.context.dense(mask, BOOL))
        else:
            check_size("bitmask", mask, MOST_ENTRIES)
            mask = self.context.dense(mask, dtype)
            self.arrays.append(mask)
        if is_shared:
            words = mask.shape[-1]
            view: Any = broadcast(mask.reshape(*shape, 1, words), (*self.row_shape, words))
            return self.context.converted(view, mask.dtype)
        return mask

    def batch(self, bitmask: Array | None = None) -> Batch:
        vocabulary = self.vocabulary
        allowed, words, length = nl.ABSENT, 0, vocabulary
        if bitmask is not None:
            allowed = self._mask(bitmask)
            words = fixed(allowed.shape[-1])
            length = min(vocabulary, MASK_BITS * words)
        sizes = self.row_count, words, self.stride, vocabulary, length
        return Batch(self.values, allowed, *sizes, *split_row(vocabulary))

    def logits(self) -> Logits:
        return Logits(nl.floats(self.values), self.row_count, self.stride, self.vocabulary)

    def real(self, name: str, value: Any, lowest: float, highest: float) -> nl.Setting:
        """A setting for all rows, which must be in range, or for each."""
        if is_scalar(value):
            number = check_real(name, value, lowest, highest)
            return nl.setting(min(number, LARGEST_FLOAT32) if highest == math.inf else number)
        return nl.setting(self._entries(name, value, FLOATS, self.setting_shape))

    def temperature(self, value: Any) -> nl.Setting:
        return self.real("temperature", 1.0 if value is None else value, 0, math.inf)

    def integer(self, name: str, value: Any, lowest: int) -> nl.Integers:
        """`real`, for integers."""
        if is_scalar(value):
            return nl.integers(check_integer(name, value, lowest, 2**63 - 1))
        return nl.integers(self._entries(name, value, INTEGERS, self.setting_shape))

    def adjustments(self, softcap: Any) -> Adjustments:
        cap = self.real("softcap", softcap, 0, math.inf)
        if cap.data is nl.ABSENT and cap.scalar == 0:
            return UNADJUSTED
        return UNADJUSTED._replace(softcap=cap)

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
            self.integer("top_k", top_k, -(2**63)),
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
        if isinstance(seed, (list, tuple)) and self.context.read(_has_none, seed):
            self.context.forgo_plan()
            seed = _with_fresh_seeds(seed)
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

    def output(
        self, out: Array | None, shape: tuple[int, ...], dtype: np.dtype, name: str = "out"
    ) -> Output:
        computed = computed_as(dtype) if dtype.kind == "f" else dtype
        return Output(self.context, out, shape, dtype, computed, self.arrays, name)

    def tokens(
        self, out: Array | None, shape: tuple[int, ...], dtype: np.dtype = INT32
    ) -> tuple[Output, Tokens]:
        """Ids are `dtype`, unless `out` has the other width."""
        if out is not None:
            dtype = check_dtype("out", self.context.view("out", out).dtype, INTEGERS)
        output = self.output(out, shape, dtype)
        return output, Tokens(output.target, nl.ABSENT, dtype == INT64, NO_TOKEN)

    def for_kernel(self, filters: Filters, adjustments: Adjustments) -> tuple[Filters, Adjustments]:
        """With no rows, any index is out of range, and a kernel would read row 0's settings."""
        return (filters, adjustments) if self.row_count else (_NO_FILTERS, UNADJUSTED)

    def sample(
        self,
        weighting: Weighting,
        batch: Batch,
        filters: Filters,
        draws: Draws,
        tokens: Tokens,
        adjustments: Adjustments = UNADJUSTED,
    ) -> None:
        ids: Any = tokens.ids
        if ids.size:
            filters, adjustments = self.for_kernel(filters, adjustments)
            arguments = ids.size, batch, filters, draws, tokens, adjustments
            BACKENDS[self.context].sample(self.context, weighting, *arguments)
