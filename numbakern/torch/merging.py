"""One product for the projections that share an input, such as queries, keys and values.

While decoding, a product is so short that its launch counts. Their weights become views of one
matrix. A hook on their parent multiplies by that, and hands each projection its part, so that the
modules, their names and their `state_dict` stay as they were.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from numbakern.linear import QuantizedMatrix, quantized_linear
from numbakern.linear.matrix import row_range
from numbakern.torch.modules import QuantizedLinear
from numbakern.torch.weight import QuantizedWeight, autocast, ggml_bytes
from numbakern.torch_ops.library import give_key

_GROUPS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
#: In these, a group's layers all get their parent's first argument, unchanged.
_MODEL_TYPES = {"llama", "mistral", "mixtral", "gpt_oss", "gemma", "gemma2", "gemma3_text"}
_MODEL_TYPES |= {"qwen2", "qwen2_moe", "qwen3", "qwen3_moe"}
#: A view starts at a multiple of this.
_VIEW_ROWS = 16


def _merge(weights: list[Any]) -> QuantizedMatrix | None:
    parts = [weight.quantized for weight in weights]
    first = parts[0]
    for part in parts:
        is_alike = (part.qtype, part.shape[1], part.device) == (
            first.qtype,
            first.shape[1],
            first.device,
        )
        if not is_alike or part.shape[0] % _VIEW_ROWS:
            return None
    data = torch.cat([ggml_bytes(part) for part in parts]).to(first.device)
    whole, start = QuantizedMatrix(data, first.qtype), 0
    give_key(whole)
    for place, (weight, part) in enumerate(zip(weights, parts, strict=True)):
        weight.hold(row_range(whole, start, part.shape[0]), (whole, place))
        start += part.shape[0]
    return whole


def _merged(weights: list[Any]) -> QuantizedMatrix | None:
    """The matrix whose parts these are. After a move or a load, they are merged again."""
    whole = None if weights[0].merged is None else weights[0].merged[0]
    for place, weight in enumerate(weights):
        if weight.merged is None or weight.merged[0] is not whole or weight.merged[1] != place:
            is_recording = torch.compiler.is_compiling() or (
                weight.is_cuda and torch.cuda.is_current_stream_capturing()
            )
            return None if is_recording else _merge(weights)
    return whole


class _Group:
    """The hooks around a parent's `forward`. Its layers may have been replaced, as by LoRA's."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names

    def layers(self, parent: nn.Module) -> list[Any]:
        layers: list[Any] = [parent._modules.get(name) for name in self._names]
        for layer in layers:
            if type(layer) is not QuantizedLinear:
                return []
            if not isinstance(layer._parameters["weight"], QuantizedWeight):
                return []
        return layers

    def multiply(self, parent: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.is_grad_enabled() or not (layers := self.layers(parent)):
            return
        # Also for a prompt, which `generate` runs eagerly before it compiles.
        whole = _merged([layer._parameters["weight"] for layer in layers])
        x = args[0] if args else kwargs.get("hidden_states")
        # With longer inputs a launch counts for little, and strided parts would slow what follows.
        if whole is None or not isinstance(x, Tensor) or x.ndim < 2 or x.shape[-2] != 1:
            return
        biases = [layer._parameters["bias"] for layer in layers]
        present = [bias for bias in biases if bias is not None]
        if present and len(present) < len(biases):
            return
        y = quantized_linear(autocast(x), whole, torch.cat(present) if present else None)
        parts = y.split_with_sizes([layer.out_features for layer in layers], -1)
        for layer, part in zip(layers, parts, strict=True):
            layer._handoff.pair = x, part

    def clear(self, parent: nn.Module, args: Any, output: Any) -> None:
        for name in self._names:
            layer = parent._modules.get(name)
            if type(layer) is QuantizedLinear:
                layer._handoff.pair = None


def merge_projections(model: nn.Module) -> None:
    """Merge every group of quantized layers, in the architectures where that is known to hold."""
    for parent in model.modules():
        if getattr(getattr(parent, "config", None), "model_type", None) not in _MODEL_TYPES:
            continue
        for group in map(_Group, _GROUPS):
            layers = group.layers(parent)
            if not layers or _merged([layer.weight for layer in layers]) is None:
                continue
            if not hasattr(parent, "_merged_projections"):
                parent._merged_projections = group
                parent.register_forward_pre_hook(group.multiply, with_kwargs=True)
                parent.register_forward_hook(group.clear, always_call=True)
