"""Where one call runs, and how it reads, makes and returns arrays there."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from numbakern.runtime.checks import check_dtype, check_shape, is_list
from numbakern.runtime.dtypes import FLOAT32, FLOAT64, INT64, INTEGERS, UINT64

#: Whatever a caller passes or gets: a NumPy, CuPy or torch array, or one that can become one.
Array = Any
#: A NumPy array on the CPU and a CuPy array on a GPU. Kernels take only these.
Native = Any

#: Scratch pieces start on a multiple of this, which suits every vector width and cache line.
ALIGNMENT = 256
#: In an array of indices or settings.
MOST_ENTRIES = 2**31 - 1


def piece_starts(sizes: Iterable[int]) -> list[int]:
    """Where each piece starts when laid end to end, aligned; then the total size."""
    starts = [0]
    for size in sizes:
        starts.append(starts[-1] + -(-size // ALIGNMENT) * ALIGNMENT)
    return starts


class Place(ABC):
    """A device, a stream on it, and the kind of array that the caller gets back.

    Use it in a ``with`` block around the whole call.
    """

    #: "cpu", or "cuda:" and the GPU's number.
    device: str
    is_gpu: bool

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        return None

    @abstractmethod
    def view(self, name: str, value: Array) -> Native:
        """See the argument `value` as a native array, without a copy. It must be on this device."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Native: ...

    @abstractmethod
    def aligned_bytes(self, count: int) -> Native:
        """Uninitialized bytes at a multiple of `ALIGNMENT`, for an object to keep."""

    @abstractmethod
    def scratch(self, *sizes: int) -> list[Any]:
        """Uninitialized pieces of these sizes in bytes, as kernel arguments for this call alone."""

    @abstractmethod
    def address(self, array: Native) -> int: ...

    @abstractmethod
    def copy(self, target: Native, source: Native) -> None:
        """Copy between arrays of one shape, converting the elements."""

    @abstractmethod
    def fill_bytes(self, array: Native, byte: int) -> None: ...

    @abstractmethod
    def upload(self, array: np.ndarray) -> Native:
        """Bring a host array here. On the CPU, that is the array itself."""

    @abstractmethod
    def download(self, array: Native) -> np.ndarray:
        """Bring an array to the host, waiting for it. On the CPU, that is the array itself."""

    @abstractmethod
    def is_dense(self, array: Native) -> bool:
        """Whether kernels can read the array as it is: C order, with aligned elements."""

    @abstractmethod
    def is_ready(self, value: Array) -> bool:
        """Whether an argument is a native, dense and writable array here, as most are.

        Such an array skips the general steps, which together take longer than a short kernel.
        """

    @abstractmethod
    def overlap(self, a: Native, b: Native) -> bool:
        """Whether two dense arrays share bytes."""

    def is_capturing(self) -> bool:
        """Whether launches are being recorded into a CUDA graph instead of run."""
        return False

    def is_writable(self, value: Array, array: Native) -> bool:
        """Whether the caller's `value`, which `view` sees as `array`, may be written."""
        return True

    def result(self, array: Native) -> Array:
        """Hand an array from `empty` to the caller."""
        return array

    def dense(self, array: Native, dtype: np.dtype, alignment: int = 0) -> Native:
        """The array if kernels can read it as `dtype`, or else a copy that they can."""
        is_aligned = not alignment or self.address(array) % alignment == 0
        if array.dtype == dtype and self.is_dense(array) and is_aligned:
            return array
        return self._dense_copy(array, dtype)

    def _dense_copy(self, array: Native, dtype: np.dtype) -> Native:
        copy = self.empty(array.shape, dtype)
        self.copy(copy, array)
        return copy

    def small(
        self, name: str, value: Array, dtypes: Sequence[np.dtype], most: int = MOST_ENTRIES
    ) -> Native:
        """Read an argument that may also be a Python list. Where floats are wanted, any
        numbers come out as float32. One with over `most` entries is refused before any copy.
        """
        is_usual = dtypes == INTEGERS and self.is_ready(value) and value.dtype in INTEGERS
        if is_usual and value.size <= most:
            return value
        wants_floats = FLOAT32 in dtypes
        if is_list(value):
            if self.is_capturing():
                raise ValueError(f"{name} is a list during graph capture; expected a GPU array")
            if value[most:]:
                raise ValueError(f"{name} has too many entries; expected {most} at most")
            array = _from_list(name, value, wants_floats, UINT64 in dtypes)
            return self.upload(array)
        array = self.view(name, value)
        dtype = check_dtype(name, array.dtype, (*dtypes, *INTEGERS) if wants_floats else dtypes)
        if array.size > most:
            raise ValueError(f"{name} has {array.size} entries; expected {most} at most")
        return self.dense(array, FLOAT32 if wants_floats else dtype)


def _from_list(name: str, value: Sequence[Any], floats: bool, unsigned: bool) -> np.ndarray:
    try:
        array = np.array(value)
    except ValueError:
        raise ValueError(f"{name} is a ragged list; expected rows of equal length") from None
    if array.dtype in (UINT64, FLOAT64, object) and not floats and array.size:
        # These are what NumPy makes of integers beyond int64, of which only seeds may have any.
        items = np.array(value, object)
        if all(isinstance(item, (int, np.integer)) for item in items.flat):
            limit = 2**64 if unsigned else 2**63
            if not all(-(2**63) <= item < limit for item in items.flat):
                raise ValueError(f"{name} holds too large a number; expected one below {limit}")
            bits = np.array([int(item) % 2**64 for item in items.flat], UINT64)
            return bits.view(INT64).reshape(items.shape)
    if array.size and array.dtype.kind not in ("fiu" if floats else "iu"):
        expected = "numbers" if floats else "integers"
        raise TypeError(f"{name} is a list of {array.dtype}; expected {expected}")
    with np.errstate(over="ignore"):
        return array.astype(FLOAT32 if floats else INT64)


class Output:
    """The array that a kernel writes, and its way back to the caller, through `out=` if given.

    Kernels write `target`. That is `out` itself unless it is strided or misaligned, of another
    dtype than `computed`, or overlaps an input; then `deliver` copies.
    """

    __slots__ = ("_final", "_out", "_place", "target")

    def __init__(
        self,
        place: Place,
        out: Array | None,
        shape: tuple[int, ...],
        dtype: np.dtype,
        computed: np.dtype,
        inputs: Iterable[Native | None] = (),
        name: str = "out",
        alignment: int = 0,
    ) -> None:
        self._place, self._out = place, out
        if out is None:
            final, direct = place.empty(shape, dtype), dtype == computed
        else:
            if place.is_ready(out) and out.dtype == dtype and out.shape == shape:
                final, direct = out, dtype == computed
            else:
                final = place.view(name, out)
                check_dtype(name, final.dtype, (dtype,))
                check_shape(name, final, shape)
                if not place.is_writable(out, final):
                    raise ValueError(f"{name} is read-only; expected a writable array")
                direct = final.dtype == computed and place.is_dense(final)
            if alignment and place.address(final) % alignment:
                direct = False
            for array in inputs:
                if direct and array is not None and place.overlap(final, array):
                    direct = False
        self._final = final
        self.target = final if direct else place.empty(shape, computed)

    def load(self) -> None:
        """For a kernel that adds to its target: start from what `out` holds, or from zeros."""
        if self._out is None:
            self._place.fill_bytes(self.target, 0)
        elif self.target is not self._final:
            self._place.copy(self.target, self._final)

    def deliver(self) -> Array:
        if self.target is not self._final:
            self._place.copy(self._final, self.target)
        return self._place.result(self._final) if self._out is None else self._out
