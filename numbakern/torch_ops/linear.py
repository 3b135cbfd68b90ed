"""`quantized_linear` with its gradients, and `dequantize`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from numbakern import linear
from numbakern.runtime.host.checks import check_flag
from numbakern.torch_ops.library import (
    as_tensor,
    define,
    deliver,
    is_tensor_or_none,
    keep_weights,
    key_of,
    weights_at,
)

#: The backward pass holds this many weights as floats at a time.
_CHUNK_WEIGHTS = {"cpu": 1 << 20, "cuda": 1 << 24}


def multiply_transposed(gradient: Tensor, w: linear.QuantizedMatrix) -> Tensor:
    """``gradient[M, N] @ W[N, K]`` in float32, from a few dequantized rows of W at a time."""
    (rows, columns), device = w.shape, gradient.device
    # Most CPUs multiply 16-bit floats far more slowly than they widen them.
    dtype = gradient.dtype if gradient.is_cuda else torch.float32
    total = gradient.new_zeros((len(gradient), columns), dtype=torch.float32)
    step = max(_CHUNK_WEIGHTS[device.type] // max(columns, 1), 1)
    with torch.autocast(device.type, enabled=False):
        for first in range(0, rows, step):
            numbers = torch.arange(first, min(first + step, rows), device=device)
            chunk = linear.dequantize(w, numbers, dtype=dtype)
            total += gradient[:, first : first + step].to(dtype) @ chunk
    return total


def _transposed_kernel(gradient: Tensor, key: int, columns: int) -> Tensor:
    flat = gradient.reshape(gradient.shape[:-1].numel(), gradient.shape[-1])
    total = multiply_transposed(flat, weights_at(key))
    return total.to(gradient.dtype).reshape(*gradient.shape[:-1], columns)


def _empty_product(x: Tensor, key: int, width: int, *unused: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], width))


_linear = define(
    "quantized_linear(Tensor x, SymInt key, int rows, Tensor? bias, bool precise) -> Tensor",
    lambda x, key, rows, bias, precise: linear.quantized_linear(
        x, weights_at(key), bias, precise=precise
    ),
    _empty_product,
)
_transposed = define(
    "transposed_linear(Tensor gradient, SymInt key, int columns) -> Tensor",
    _transposed_kernel,
    _empty_product,
)
_dequantize = define(
    "dequantize(Tensor rows, SymInt key, int columns, ScalarType dtype) -> Tensor",
    lambda rows, key, columns, dtype: linear.dequantize(weights_at(key), rows, dtype=dtype),
    lambda rows, key, columns, dtype: rows.new_empty((*rows.shape, columns), dtype=dtype),
)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.key, ctx.width = inputs[1], inputs[0].shape[-1]
    keep_weights(ctx, ctx.key)


def _linear_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The rounding of activations counts as no change."""
    of_x = _transposed(gradient, ctx.key, ctx.width) if ctx.needs_input_grad[0] else None
    of_bias = gradient.sum_to_size(gradient.shape[-1]) if ctx.needs_input_grad[3] else None
    return of_x, None, None, of_bias, None


def _transposed_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _linear(gradient, ctx.key, ctx.width, None, True), None, None


torch.library.register_autograd(_linear, _linear_backward, setup_context=_remember)
torch.library.register_autograd(_transposed, _transposed_backward, setup_context=_remember)


def _call_linear(x: Tensor, w: Any, bias: Any, precise: Any, out: Tensor | None) -> Tensor:
    bias, precise = as_tensor(bias, x, torch.float32), check_flag("precise", precise)
    return deliver(_linear(x, key_of(w), w.shape[0], bias, precise), out)


def _call_dequantize(w: Any, rows: Tensor, dtype: Any, out: Tensor | None) -> Tensor:
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    return deliver(_dequantize(rows, key_of(w), w.shape[1], dtype), out)


def operator_for(name: str, given: dict[str, Any]) -> Callable[..., Any] | None:
    if not (isinstance(given.get("w"), linear.QuantizedMatrix) and is_tensor_or_none(given["out"])):
        return None
    if name == "quantized_linear" and isinstance(given["x"], Tensor):
        return _call_linear
    if name == "dequantize" and isinstance(given["rows"], Tensor):
        return _call_dequantize if isinstance(given["dtype"], (str, torch.dtype)) else None
    return None
