"""The array that a kernel writes, and its way back to the caller."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.checks import check_dtype, check_shape
from numbakern.runtime.host.context import Context


class Output:
    """Kernels write `target`. That is `out` itself, if given, unless it is strided or misaligned,
    of another dtype than `computed`, or overlaps an input; then `deliver` copies.
    """

    __slots__ = ("_context", "_final", "_out", "target")

    def __init__(
        self,
        context: Context,
        out: Array | None,
        shape: tuple[int, ...],
        dtype: np.dtype,
        computed: np.dtype,
        inputs: Iterable[Buffer | None] = (),
        name: str = "out",
        alignment: int = 0,
    ) -> None:
        self._context, self._out = context, out
        if out is None:
            final, is_direct = context.empty(shape, dtype), dtype == computed
        else:
            final = context.view(name, out)
            check_dtype(name, final.dtype, (dtype,))
            check_shape(name, final, shape)
            if not context.is_writable(out, final):
                raise ValueError(f"{name} is read-only; expected a writable array")
            is_direct = final.dtype == computed and final.is_dense(alignment)
            is_direct = is_direct and not any(final.overlaps(some) for some in inputs if some)
        self._final = final
        self.target = final if is_direct else context.temporary(shape, computed)

    def load(self) -> None:
        """For a kernel that adds to its target: start from what `out` holds, or from zeros."""
        if self._out is None:
            self._context.fill_bytes(self.target, 0)
        elif self.target is not self._final:
            self._context.copy(self.target, self._final)

    def deliver(self) -> Array:
        if self.target is not self._final:
            self._context.copy(self._final, self.target)
        if self._out is None:
            return self._context.result(self._final)
        self._context.note_written(self._out)
        return self._out
