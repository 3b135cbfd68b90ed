"""`expert_linear` and `moe`, with their gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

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
from numbakern.torch_ops.linear import multiply_transposed


def _swiglu_oai(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


#: Those of `moe`, in torch's operations.
ACTIVATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "swiglu_oai": _swiglu_oai,
}


def _transposed_kernel(gradient: Tensor, key: int, columns: int, ids: Tensor) -> Tensor:
    """``gradient[t, j] @ W[ids[t, j]]``, with one product for each expert that was chosen."""
    stack, pairs = weights_at(key), gradient.reshape(ids.numel(), gradient.shape[-1])
    total = pairs.new_zeros((len(pairs), columns))
    sorted_ids, order = ids.flatten().sort()
    experts, counts = sorted_ids.unique_consecutive(return_counts=True)
    for expert, chosen in zip(experts.tolist(), order.split(counts.tolist()), strict=False):
        if 0 <= expert < len(stack):
            total[chosen] = multiply_transposed(pairs[chosen], stack[expert]).to(total.dtype)
    return total.reshape(*ids.shape, columns)


def _empty_products(x: Tensor, key: int, width: int, ids: Tensor, *unused: Any) -> Tensor:
    return x.new_empty((*ids.shape, width))


_expert_linear = define(
    "expert_linear(Tensor x, SymInt key, int rows, Tensor ids, Tensor? bias, bool precise)"
    " -> Tensor",
    lambda x, key, rows, ids, bias, precise: linear.expert_linear(
        x, weights_at(key), ids, bias, precise=precise
    ),
    _empty_products,
)
_transposed = define(
    "transposed_expert_linear(Tensor gradient, SymInt key, int columns, Tensor ids) -> Tensor",
    _transposed_kernel,
    _empty_products,
    waits=True,
)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.key, _, ids, bias, _ = inputs
    ctx.columns, ctx.is_shared = x.shape[-1], x.ndim == ids.ndim
    ctx.experts = 0 if bias is None else bias.shape[0]
    ctx.save_for_backward(ids)
    keep_weights(ctx, ctx.key)


def _sum_by_expert(gradient: Tensor, ids: Tensor, experts: int) -> Tensor:
    """Ids outside the stack go to a spare row."""
    places = torch.where((ids >= 0) & (ids < experts), ids, experts).flatten()
    sums = gradient.new_zeros((experts + 1, gradient.shape[-1]), dtype=torch.float32)
    return sums.index_add(0, places, gradient.flatten(0, -2).float())[:experts]


@once_differentiable
def _expert_linear_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (ids,), of_x, of_bias = ctx.saved_tensors, None, None
    if ctx.needs_input_grad[0]:
        of_x = _transposed(gradient, ctx.key, ctx.columns, ids)
        of_x = of_x.sum(-2) if ctx.is_shared else of_x
    if ctx.experts and ctx.needs_input_grad[4]:
        of_bias = _sum_by_expert(gradient, ids, ctx.experts)
    return of_x, None, None, None, of_bias, None


def _moe_kernel(x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    *given, gate, up, down, _, activation, precise = rest
    biases = dict(zip(("gate_bias", "up_bias", "down_bias"), given, strict=True))
    gate, up, down = weights_at(gate), None if up is None else weights_at(up), weights_at(down)
    return linear.moe(
        x, gate, up, down, ids, weights, activation=activation, precise=precise, **biases
    )


_moe = define(
    "moe(Tensor x, Tensor ids, Tensor weights, Tensor? gate_bias, Tensor? up_bias,"
    " Tensor? down_bias, SymInt gate, SymInt? up, SymInt down, int inner, str activation,"
    " bool precise) -> Tensor",
    _moe_kernel,
    lambda x, *unused: x.new_empty(x.shape),
)
_MOE_TENSORS = 6


def _moe_in_steps(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate: int,
    up: int | None,
    down: int,
    inner: int,
    activation: str,
    precise: bool,
) -> Tensor:
    if up is None:
        if up_bias is not None:
            of_gate = torch.zeros_like(up_bias) if gate_bias is None else gate_bias
            gate_bias = torch.cat([of_gate, up_bias], 1)
        gates, ups = _expert_linear(x, gate, 2 * inner, ids, gate_bias, precise).chunk(2, -1)
    else:
        gates = _expert_linear(x, gate, inner, ids, gate_bias, precise)
        ups = _expert_linear(x, up, inner, ids, up_bias, precise)
    hidden = ACTIVATIONS[activation](gates, ups)
    outputs = _expert_linear(hidden, down, x.shape[-1], ids, down_bias, precise)
    return (outputs * weights[..., None]).sum(-2).to(x.dtype)


def _remember_moe(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:_MOE_TENSORS])
    ctx.settings = inputs[_MOE_TENSORS:]
    keep_weights(ctx, *ctx.settings[:3])


@once_differentiable
def _moe_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The forward pass keeps nothing between its steps, so they are computed again."""
    tensors = [
        tensor.detach().requires_grad_() if needed else tensor
        for tensor, needed in zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
    ]
    wanted = [tensor for tensor, on in zip(tensors, ctx.needs_input_grad, strict=False) if on]
    with torch.enable_grad():
        found = iter(torch.autograd.grad(_moe_in_steps(*tensors, *ctx.settings), wanted, gradient))
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


torch.library.register_autograd(_expert_linear, _expert_linear_backward, setup_context=_remember)
torch.library.register_autograd(_moe, _moe_backward, setup_context=_remember_moe)


def _call_expert_linear(
    x: Tensor, stack: Any, ids: Any, bias: Any, precise: Any, out: Tensor | None
) -> Tensor:
    ids, bias = as_tensor(ids, x, torch.int64), as_tensor(bias, x, torch.float32)
    precise = check_flag("precise", precise)
    return deliver(_expert_linear(x, key_of(stack), stack.shape[1], ids, bias, precise), out)


def _call_moe(x: Tensor, gate: Any, up: Any, down: Any, ids: Any, **given: Any) -> Tensor:
    names = ("weights", "gate_bias", "up_bias", "down_bias")
    floats = [as_tensor(given[name], x, torch.float32) for name in names]
    keys = key_of(gate), None if up is None else key_of(up), key_of(down)
    settings = down.shape[2], given["activation"], check_flag("precise", given["precise"])
    return deliver(_moe(x, as_tensor(ids, x, torch.int64), *floats, *keys, *settings), given["out"])


def operator_for(name: str, given: dict[str, Any]) -> Callable[..., Any] | None:
    if name == "expert_linear":
        operator, stacks = _call_expert_linear, [given["stack"]]
    elif name == "moe" and isinstance(given["activation"], str):
        operator, stacks = _call_moe, [given["gate"], given["down"]]  # type: ignore[assignment]
        stacks += [] if given["up"] is None else [given["up"]]
    else:
        return None
    are_stacks = all(isinstance(stack, linear.QuantizedExperts) for stack in stacks)
    are_tensors = isinstance(given["x"], Tensor) and is_tensor_or_none(given["out"])
    return operator if are_stacks and are_tensors else None
