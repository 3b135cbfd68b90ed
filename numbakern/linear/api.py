"""The public functions: check, then launch on the arrays' device."""

from __future__ import annotations

import math
from typing import Any

from numbakern.linear.formats import MOST_UNIT_WEIGHTS
from numbakern.linear.matrix import (
    QuantizedExperts,
    QuantizedMatrix,
    context_for,
    format_in,
    tiles_of,
)
from numbakern.linear.storage import BACKENDS
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOAT32, FLOATS, INTEGERS, computed_as
from numbakern.runtime.host.buffer import Array
from numbakern.runtime.host.checks import (
    check_dtype,
    check_flag,
    check_shape,
    is_list,
    parse_dtype,
)
from numbakern.runtime.host.dispatch import context_of
from numbakern.runtime.host.output import Output
from numbakern.runtime.host.plans import planned_for

#: Longer batches go through in chunks of at most this many inputs, to bound scratch memory.
_MOST_INPUTS = 36 << 20
#: With at most this many results in a chunk, a launch has fewer than 2**31 blocks.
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
    several tokens, a GPU instead rounds activations and weights to 11 bits, which is more accurate.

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
        biases = None if bias is None else read_floats(context, "bias", bias, (rows,))
        output = Output(context, out, (*leading, rows), dtype, computed, (inputs, biases))
        tiles, tokens = tiles_of(w, context), math.prod(leading)
        if not (tokens and rows):
            return output.deliver()

        backend, target, biases = BACKENDS[context], output.target, nl.floats(biases)
        if tokens == 1 and not (precise and format_.codes):
            backend.gemv(context, format_, tiles, nl.floats(inputs), biases, nl.floats(target))
            return output.deliver()
        quantize_x = format_.codes is not None and not precise
        inputs, target = inputs.reshape(tokens, columns), target.reshape(tokens, rows)
        # A token's activations are padded by up to a unit.
        most = max(min(_MOST_INPUTS // (columns + MOST_UNIT_WEIGHTS), _MOST_RESULTS // rows), 1)
        chunks = 1
        if tokens > most:
            context.forgo_plan()
            chunks = nl.ceil_div(tokens, most)
        count = nl.ceil_div(tokens, chunks)
        for chunk in range(chunks):  # of one size, even if they overlap, so that all sum alike
            first = min(chunk * count, tokens - count) if chunk else 0
            x_chunk, y_chunk = (nl.floats(whole.rows(first, count)) for whole in (inputs, target))
            backend.gemm(context, format_, quantize_x, tiles, x_chunk, count, biases, y_chunk)
            context.flush()
        return output.deliver()


def read_floats(context: Any, name: str, value: Array, shape: tuple[int, ...]) -> Any:
    """Read a bias or the like: a list, or an array of floats that keeps a 16-bit dtype."""
    values = context.small(name, value, (FLOAT32,)) if is_list(value) else context.view(name, value)
    dtype = check_dtype(name, values.dtype, FLOATS)
    check_shape(name, values, shape)
    return context.dense(values, computed_as(dtype))


@planned_for("w")
def dequantize(
    w: QuantizedMatrix | QuantizedExperts,
    rows: Array | None = None,
    *,
    dtype: Any = "float32",
    out: Array | None = None,
) -> Array:
    """The weights as floats, ``[out, in]``; or only those of `rows`, as ``(*rows.shape, in)``.

    A row number out of range gives a row of NaN. A stack gives ``[experts, out, in]``.
    """
    is_stack = isinstance(w, QuantizedExperts)
    format_ = format_in(w, QuantizedExperts if is_stack else QuantizedMatrix)
    dtype = parse_dtype("dtype", dtype, FLOATS)
    if is_stack and rows is not None:
        raise TypeError("rows is given for a stack; expected one of its matrices, such as w[0]")
    with context_for(w, rows, out) as context:
        numbers = None if rows is None else context.small("rows", rows, INTEGERS)
        shape = w.shape if numbers is None else (*numbers.shape, w.shape[-1])
        output = Output(context, out, shape, dtype, computed_as(dtype), (numbers,))
        if output.target.size:
            chosen = nl.IN_ORDER if numbers is None else nl.integers(numbers)
            matrices = w if isinstance(w, QuantizedExperts) else [w]
            outputs = math.prod(shape[:-1]) // len(matrices)
            targets = output.target.reshape(len(matrices), outputs, shape[-1])
            for number, matrix in enumerate(matrices):
                tiles, target = tiles_of(matrix, context), nl.floats(targets.rows(number, 1))
                BACKENDS[context].dequantize(context, format_, tiles, chosen, outputs, target)
        return output.deliver()
