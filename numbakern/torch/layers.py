"""The layers of a model that can be quantized, behind one interface."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from numbakern.torch import experts, modules
from numbakern.torch.state import quantized_parameters
from numbakern.torch.weight import QuantizedWeight


def float_parts(module: Any) -> dict[str, Tensor]:
    """The tensors that `convert` replaces, as they lie once quantized: with a row for each output.

    It is empty for a module that has no float weights to quantize.
    """
    if quantized_parameters(module):
        return {}
    if experts.is_experts(module):
        return experts.float_parts(module)
    weight = module._parameters.get("weight")
    if weight is None or not weight.is_floating_point() or weight.ndim != 2:
        return {}
    if type(module) is Conv1D:  # GPT-2's linear layer
        return {"weight": weight.detach().T}
    is_embedding = isinstance(module, nn.Embedding) and module.max_norm is None
    return {"weight": weight.detach()} if is_embedding or isinstance(module, nn.Linear) else {}


def is_bias(name: str) -> bool:
    return name.endswith("_bias")


def convert(module: nn.Module, parts: dict[str, Any]) -> None:
    """Put `parts` in place: those of `float_parts`, with a `QuantizedWeight` for each weight."""
    weight = parts.get("weight")
    if isinstance(weight, QuantizedWeight):
        modules.convert(module, weight, is_linear=type(module) in (nn.Linear, Conv1D))
    else:
        experts.convert(module, parts)
