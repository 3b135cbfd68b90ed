"""The layers' operators for compiled inference, which take the weights as tensors.

Before each run of a graph, torch checks every Python object that tracing looked at. Reaching each
layer's matrix, as the public functions' operators do, makes that take longer than a GPU takes over
a token. A parameter that is only passed on costs what a float one does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from numbakern import linear
from numbakern.torch.weight import merged_matrix
from numbakern.torch_ops.library import define

#: A CUDA graph is replayed while its parameters keep their addresses. So the few bytes beneath a
#: weight that one has recorded are never freed, or other weights could get them.
_recorded: dict[int, Any] = {}


def _product(x: Tensor, weights: list[Any], bias: Tensor | None) -> Tensor:
    whole = weights[0].quantized if len(weights) == 1 else merged_matrix(weights)
    if whole is not None:
        return linear.quantized_linear(x, whole, bias)
    biases = [None] * len(weights) if bias is None else bias.split([*map(len, weights)])
    pairs = zip(weights, biases, strict=True)
    return torch.cat([linear.quantized_linear(x, w.quantized, own) for w, own in pairs], -1)


def _mixture(
    x: Tensor, stacks: list[Any], ids: Tensor, weights: Tensor, biases: list[Any], activation: str
) -> Tensor:
    gate, up, down = [stack.quantized for stack in stacks]
    named: Any = dict(zip(("gate_bias", "up_bias", "down_bias"), biases, strict=False))
    return linear.moe(x, gate, up, down, ids, weights, activation=activation, **named)


def _layer_function(schema: str, function: Any, fake: Any) -> Callable[..., Tensor]:
    """`function`, or its operator while inference is being compiled. The weights come second."""

    def kernel(x: Tensor, weights: list[Any], *others: Any) -> Tensor:
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            _recorded.update((weight.data_ptr(), weight.untyped_storage()) for weight in weights)
        return function(x, weights, *others)

    operator = define(schema, kernel, fake)

    def call(*arguments: Any) -> Tensor:
        if not torch.compiler.is_dynamo_compiling() or torch.is_grad_enabled():
            return function(*arguments)
        with torch._C.DisableTorchFunctionSubclass():
            return operator(*arguments)

    return call


#: The results of all the weights, side by side.
layer_linear = _layer_function(
    "layer_linear(Tensor x, Tensor[] weights, Tensor? bias) -> Tensor",
    _product,
    lambda x, weights, bias: x.new_empty((*x.shape[:-1], sum(w.shape[0] for w in weights))),
)
#: `stacks` are the gate's, up's and down's, and so are `biases` if there are any.
layer_moe = _layer_function(
    "layer_moe(Tensor x, Tensor[] stacks, Tensor ids, Tensor weights, Tensor[] biases,"
    " str activation) -> Tensor",
    _mixture,
    lambda x, *unused: x.new_empty(x.shape),
)
