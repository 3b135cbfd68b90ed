"""The public operations on a matrix: check, then dispatch."""

from __future__ import annotations

import math
from typing import Any

from numbakern.linear.matrix import BACKENDS, QuantizedMatrix, format_in, home_of, tiles_of
from numbakern.runtime.checks import check_dtype, check_flag, check_shape, is_list, parse_dtype
from numbakern.runtime.dispatch import place_of
from numbakern.runtime.dtypes import FLOAT32, FLOATS, INTEGERS, computed_as
from numbakern.runtime.operands import IN_ORDER, floats, integers
from numbakern.runtime.place import Array, Output

#: Longer batches go through in pieces of at most this many inputs, which bounds their records.
_MOST_INPUTS = 1 << 24
#: With at most this many results in a piece, a launch has fewer than 2**31 blocks.
_MOST_RESULTS = 1 << 30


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
    with place_of("x", x) as place:
        inputs = place.view("x", x)
        dtype = check_dtype("x", inputs.dtype, FLOATS)
        if inputs.shape[-1:] != (columns,):
            raise ValueError(f"x has shape {inputs.shape}; expected (..., {columns}) to match w")
        computed, leading = computed_as(dtype), inputs.shape[:-1]
        inputs = place.dense(inputs, computed)
        shifts = None if bias is None else _read_bias(place, bias, rows)
        output = Output(place, out, (*leading, rows), dtype, computed, (inputs, shifts))
        tiles, tokens = tiles_of(w, place), math.prod(leading)
        if not output.target.size:
            return output.deliver()

        backend, target, shifts = BACKENDS[place], output.target, floats(shifts)
        if tokens == 1 and not (precise and format_.codes):
            backend.multiply_vector(place, format_, tiles, floats(inputs), shifts, floats(target))
            return output.deliver()
        rounds = format_.codes is not None and not precise
        inputs, target = inputs.reshape(tokens, columns), target.reshape(tokens, rows)
        most = max(min(_MOST_INPUTS // (columns + 256), _MOST_RESULTS // rows), 1)
        pieces = -(-tokens // most)
        for piece in range(pieces):  # all alike, since a short one is rounded another way
            first = tokens * piece // pieces
            x_piece, y_piece = floats(inputs[first:]), floats(target[first:])
            count = tokens * (piece + 1) // pieces - first
            backend.multiply_batch(place, format_, rounds, tiles, x_piece, count, shifts, y_piece)
        return output.deliver()


def _read_bias(place: Any, bias: Array, rows: int) -> Any:
    if is_list(bias):
        shifts = place.small("bias", bias, (FLOAT32,))
    else:
        shifts = place.view("bias", bias)
        shifts = place.dense(shifts, computed_as(check_dtype("bias", shifts.dtype, FLOATS)))
    check_shape("bias", shifts, (rows,))
    return shifts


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
    with home_of(w, None if is_list(rows) else rows) as place:
        numbers = None if rows is None else place.small("rows", rows, INTEGERS)
        leading = w.shape[:1] if numbers is None else numbers.shape
        output = Output(place, out, (*leading, w.shape[1]), dtype, computed_as(dtype), (numbers,))
        if output.target.size:
            chosen = IN_ORDER if numbers is None else integers(numbers)
            BACKENDS[place].dequantize(
                place,
                format_,
                tiles_of(w, place),
                chosen,
                math.prod(leading),
                floats(output.target),
            )
        return output.deliver()
