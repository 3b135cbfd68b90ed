"""`quantize`: checks, and the chunks that go to the kernel."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from numbakern.linear.formats.ggml import FORMATS, format_of
from numbakern.linear.matrix import QuantizedExperts, QuantizedMatrix
from numbakern.linear.quantizer.cpu import quantize_rows
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOATS, UINT8, computed_as
from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.checks import check_dtype
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.host.cpu.threads import get_num_threads
from numbakern.runtime.host.dispatch import context_of, to_host
from numbakern.runtime.host.progress import with_progress

#: Grids need a search of another kind.
_WRITABLE = [format_ for format_ in FORMATS if not (format_.codes and format_.codes.grid)]
#: Each thread's weights between two reports of progress, or two chances to interrupt.
_THREAD_WEIGHTS = 1 << 22


def _read_importance(importance: Array | None, shape: tuple[int, ...]) -> np.ndarray:
    """[experts, in], where a matrix counts as one expert."""
    experts, _, columns = (1, *shape)[-3:]
    if importance is None:
        return np.broadcast_to(1.0, (experts, columns))
    found = to_host("importance", importance, FLOATS)
    shapes = [(columns,), (experts, columns)][: len(shape) - 1]
    if found.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise ValueError(f"importance has shape {found.shape}; expected {expected} to match values")
    found = found.astype(np.float64)
    if (wrong := found[~(np.isfinite(found) & (found >= 0))]).size:
        raise ValueError(f"importance has {wrong[0]}; expected finite numbers from 0 up")
    return np.broadcast_to(found, (experts, columns))


def _matrix_in(values: Buffer, expert: int) -> Buffer:
    if values.ndim == 2:
        return values
    address, strides = values.rows(expert, 1).address, values.strides and values.strides[1:]
    return Buffer(address, values.shape[1:], values.dtype, values.array, strides)


def quantize(values: Array, qtype: Any, *, importance: Array | None = None) -> Any:
    """Make a `QuantizedMatrix` of floats ``[out, in]``, on their device.

    Floats ``[experts, out, in]`` make a `QuantizedExperts`. `qtype` is any type but IQ1, IQ2 and
    IQ3's. Weights that are not finite, or that the type cannot hold, raise `ValueError`.

    `importance` is ``[in]``, or for a stack also ``[experts, in]``. The search then aims at the
    least sum of ``importance * error**2``, and `load_importance` reads llama.cpp's.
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
        if array.ndim not in (2, 3):
            raise ValueError(f"values has shape {array.shape}; expected a 2-D or 3-D array")
        experts, rows, columns = (1, *array.shape)[-3:]
        if columns % format_.block_weights:
            raise ValueError(
                f"values has rows of {columns}; expected a multiple of "
                f"{format_.block_weights}, the weights in a {format_.name} block"
            )
        importances = _read_importance(importance, array.shape)
        data = np.empty((experts, rows, format_.row_bytes(columns)), UINT8)
        thread_tasks = nl.ceil_div(_THREAD_WEIGHTS, nl.LANES * max(columns, 1))
        chunk_rows = thread_tasks * nl.LANES * get_num_threads()
        chunks = itertools.product(range(experts), range(0, rows, chunk_rows)) if data.size else ()
        for expert, first in with_progress(list(chunks), "Quantizing"):
            host, target = CpuContext(), data[expert, first : first + chunk_rows]
            on_host = context.download(_matrix_in(array, expert).rows(first, len(target)))
            chunk = host.download(host.dense(host.upload(on_host), computed))
            failed = quantize_rows(chunk, importances[expert], format_, target)
            if failed.any():
                of_expert = f" of expert {expert}" if array.ndim == 3 else ""
                raise ValueError(
                    f"values has a NaN, an infinity or a weight too large for {format_.name} "
                    f"in row {first + failed.argmax()}{of_expert}; expected finite weights"
                )
        kind, data = (QuantizedMatrix, data[0]) if array.ndim == 2 else (QuantizedExperts, data)
        return kind(context.result(context.upload(data)), format_.name)
