"""The public operations on a matrix: check, then dispatch."""

from __future__ import annotations

import math
from typing import Any

from numbakern.linear.matrix import BACKENDS, QuantizedMatrix, context_for, format_in, tiles_of
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOAT32, FLOATS, INTEGERS, computed_as
from numbakern.runtime.host.buffer import Array
from numbakern.runtime.host.checks import check_dtype, check_flag, check_shape, is_list, parse_dtype
from numbakern.runtime.host.dispatch import context_of
from numbakern.runtime.host.output import Output
from numbakern.runtime.host.plans import planned_for

#: Longer batches go through in pieces of at most this many inputs, which bounds their records.
_MOST_INPUTS = 1 << 24
#: With at most this many results in a piece, a launch has fewer than 2**31 blocks.
_MOST_RESULTS = 1 << 30


@planned_for("w")
def quantized_linear(
    x: Array,
    w: QuantizedMatrix,
    bias: Array | None = None,
    *,
    precise: bool = False,
    out: Array | None = None,
) -> Array:
    """Compute ``x @ W.T + bias`` for `x` of shape ``(..., in)``. The result has `x`'s dtype.

    With a quantized `w`, each 32 activations are rounded to 8 bits unless `precise` is set. For
    over 32 tokens, a GPU instead rounds activations and weights to 11 bits, which is more accurate.

    Example:
        >>> w = quantize(np.eye(32), "q8_0")
        >>> quantized_linear(np.ones((5, 32), np.float32), w).shape
        (5, 32)
    """
    format_, precise = format_in(w), check_flag("precise", precise)
    rows, columns = w.shape
    with context_of("x", x) as context:
        inputs = context.view("x", x)
        dtype = check_dtype("x", inputs.dtype, FLOATS)
        if inputs.shape[-1:] != (columns,):
            raise ValueError(f"x has shape {inputs.shape}; expected (..., {columns}) to match w")
        computed, leading = computed_as(dtype), inputs.shape[:-1]
        inputs = context.dense(inputs, computed)
        shifts = None if bias is None else _read_bias(context, bias, rows)
        output = Output(context, out, (*leading, rows), dtype, computed, (inputs, shifts))
        tiles, tokens = tiles_of(w, context), math.prod(leading)
        if not (tokens and rows):
            return output.deliver()

        backend, target, shifts = BACKENDS[context], output.target, nl.floats(shifts)
        if tokens == 1 and not (precise and format_.codes):
            backend.multiply_vector(
                context, format_, tiles, nl.floats(inputs), shifts, nl.floats(target)
            )
            return output.deliver()
        rounds = format_.codes is not None and not precise
        inputs, target = inputs.reshape(tokens, columns), target.reshape(tokens, rows)
        most = max(min(_MOST_INPUTS // (columns + 256), _MOST_RESULTS // rows), 1)
        pieces = 1
        if tokens > most:
            context.forgo_plan()
            pieces = nl.ceil_div(tokens, most)
        for piece in range(pieces):  # all alike, since a short one is rounded another way
            first = tokens * piece // pieces if piece else 0
            count = tokens * (piece + 1) // pieces - first
            x_piece, y_piece = (nl.floats(whole.rows(first, count)) for whole in (inputs, target))
            backend.multiply_batch(context, format_, rounds, tiles, x_piece, count, shifts, y_piece)
            context.flush()
        return output.deliver()


def _read_bias(context: Any, bias: Array, rows: int) -> Any:
    if is_list(bias):
        shifts = context.small("bias", bias, (FLOAT32,))
    else:
        shifts = context.view("bias", bias)
        shifts = context.dense(shifts, computed_as(check_dtype("bias", shifts.dtype, FLOATS)))
    check_shape("bias", shifts, (rows,))
    return shifts


@planned_for("w")
def dequantize(
    w: QuantizedMatrix,
    rows: Array | None = None,
    *,
    dtype: Any = "float32",
    out: Array | None = None,
) -> Array:
    """The weights as floats, ``[out, in]``; or only those of `rows`, as ``(*rows.shape, in)``.

    A row number out of range gives a row of NaN.
    """
    format_, dtype = format_in(w), parse_dtype("dtype", dtype, FLOATS)
    with context_for(w, rows, out) as context:
        numbers = None if rows is None else context.small("rows", rows, INTEGERS)
        leading = w.shape[:1] if numbers is None else numbers.shape
        output = Output(context, out, (*leading, w.shape[1]), dtype, computed_as(dtype), (numbers,))
        if output.target.size:
            chosen = nl.IN_ORDER if numbers is None else nl.integers(numbers)
            BACKENDS[context].dequantize(
                context,
                format_,
                tiles_of(w, context),
                chosen,
                math.prod(leading),
                nl.floats(output.target),
            )
        return output.deliver()
