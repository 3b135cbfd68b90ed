"""`quantize`: checks, and the chunks that go to the kernel."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbakern.linear.formats.ggml import FORMATS, format_of
from numbakern.linear.matrix import QuantizedMatrix
from numbakern.linear.quantizer.cpu import quantize_rows
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOATS, UINT8, computed_as
from numbakern.runtime.host.buffer import Array
from numbakern.runtime.host.checks import (
    check_dtype,
    check_ndim,
)
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.host.cpu.threads import get_num_threads
from numbakern.runtime.host.dispatch import context_of
from numbakern.runtime.host.progress import with_progress

#: Grids need a search of another kind, and statistics of the activations to be worth having.
_WRITABLE = [format_ for format_ in FORMATS if not (format_.codes and format_.codes.grid)]
#: Each thread's weights between two reports of progress, or two chances to interrupt.
_THREAD_WEIGHTS = 1 << 22


def quantize(values: Array, qtype: Any) -> QuantizedMatrix:
    """Make a matrix, on the device of `values`, from floats ``[out, in]``.

    `qtype` is any type but IQ2_XXS, IQ3_XXS and IQ3_S. Weights that are not finite, or that the
    type cannot hold, raise `ValueError`.
    """
    format_ = format_of(qtype)
    if format_ not in _WRITABLE:
        names = ", ".join(writable.name for writable in _WRITABLE)
        raise ValueError(
            f"qtype is {format_.name!r}, which has no quantizer; expected one of {names}"
        )
    with context_of("values", values) as context:
        array = context.view("values", values)
        computed = computed_as(check_dtype("values", array.dtype, FLOATS))
        check_ndim("values", array, 2)
        rows, columns = array.shape
        if columns % format_.block_weights:
            raise ValueError(
                f"values has rows of {columns}; expected a multiple of "
                f"{format_.block_weights}, the weights in a {format_.name} block"
            )
        data = np.empty((rows, format_.row_bytes(columns)), UINT8)
        thread_tasks = nl.ceil_div(_THREAD_WEIGHTS, nl.LANES * max(columns, 1))
        chunk_rows = thread_tasks * nl.LANES * get_num_threads()
        for first in with_progress(range(0, rows if columns else 0, chunk_rows), "Quantizing"):
            host = CpuContext()
            on_host = context.download(array.rows(first, min(chunk_rows, rows - first)))
            chunk = host.download(host.dense(host.upload(on_host), computed))
            failed = quantize_rows(
                chunk, np.ones(columns), format_, data[first : first + chunk_rows]
            )
            if failed.any():
                raise ValueError(
                    f"values has a NaN, an infinity or a weight too large for {format_.name} "
                    f"in row {first + failed.argmax()}; expected finite weights"
                )
        return QuantizedMatrix(context.result(context.upload(data)), format_.name)
