"""One product for the projections that share an input, such as queries, keys and values.

While decoding, a product is so short that its launch counts. Their weights become views of one
matrix. A hook on their parent multiplies by that, and hands each projection its part, so that the
modules, their names and their `state_dict` stay as they were.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from numbakern.linear import QuantizedMatrix
from numbakern.linear.matrix import row_range
from numbakern.torch.modules import QuantizedLinear, handoff
from numbakern.torch.operators import layer_linear
from numbakern.torch.weight import QuantizedWeight, autocast, ggml_bytes, merged_matrix
from numbakern.torch_ops.library import give_key

_ATTENTION, _FEED_FORWARD = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
#: In these, a group's layers all get their parent's first argument, unchanged.
_MODEL_TYPES = {"llama", "mistral", "mixtral", "gpt_oss", "gemma", "gemma2", "gemma3_text"}
_MODEL_TYPES |= {"qwen2", "qwen2_moe", "qwen3", "qwen3_moe"}
#: A view starts at a multiple of this.
_VIEW_ROWS = 16


def _merge(weights: list[Any]) -> bool:
    """Tell whether they allow it."""
    parts = [weight.quantized for weight in weights]
    first = parts[0]
    for part in parts:
        is_alike = (part.qtype, part.shape[1], part.device) == (
            first.qtype,
            first.shape[1],
            first.device,
        )
        if not is_alike or part.shape[0] % _VIEW_ROWS:
            return False
    data = torch.cat([ggml_bytes(part) for part in parts]).to(first.device)
    whole, start = QuantizedMatrix(data, first.qtype), 0
    give_key(whole)
    for place, (weight, part) in enumerate(zip(weights, parts, strict=True)):
        weight.hold(row_range(whole, start, part.shape[0]), (whole, place))
        start += part.shape[0]
    return True


def _layers_in(parent: nn.Module) -> list[Any]:
    """Its group, or none if a layer has been replaced, as by LoRA's."""
    names = _ATTENTION if _ATTENTION[0] in parent._modules else _FEED_FORWARD
    layers: list[Any] = [parent._modules.get(name) for name in names]
    for layer in layers:
        if type(layer) is not QuantizedLinear:
            return []
        if not isinstance(layer._parameters["weight"], QuantizedWeight):
            return []
    return layers


def _multiply_ahead(parent: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    handoff.clear()
    if torch.is_grad_enabled() or not (layers := _layers_in(parent)):
        return
    weights = [layer._parameters["weight"] for layer in layers]
    # After a move or a load. Also for a prompt, which `generate` runs eagerly before it compiles.
    if not torch.compiler.is_compiling() and merged_matrix(weights) is None:
        is_capturing = weights[0].is_cuda and torch.cuda.is_current_stream_capturing()
        if is_capturing or not _merge(weights):
            return
    x = args[0] if args else kwargs.get("hidden_states")
    # With longer inputs a launch counts for little, and strided parts would slow what follows.
    if not isinstance(x, Tensor) or x.ndim < 2 or x.shape[-2] != 1:
        return
    biases = [layer._parameters["bias"] for layer in layers]
    present = [bias for bias in biases if bias is not None]
    if present and len(present) < len(biases):
        return
    y = layer_linear(autocast(x), weights, torch.cat(present) if present else None)
    parts = y.split_with_sizes([layer.out_features for layer in layers], -1)
    handoff.input, handoff.results = x, tuple(zip(layers, parts, strict=True))


def merge_projections(model: nn.Module) -> None:
    """Merge every group of quantized layers, in the architectures where that is known to hold."""
    for parent in model.modules():
        if getattr(getattr(parent, "config", None), "model_type", None) not in _MODEL_TYPES:
            continue
        layers = _layers_in(parent)
        weights = [layer.weight for layer in layers]
        if not layers or (merged_matrix(weights) is None and not _merge(weights)):
            continue
        for layer in layers:
            layer.takes_handoff = True
        if _multiply_ahead not in parent._forward_pre_hooks.values():
            parent.register_forward_pre_hook(_multiply_ahead, with_kwargs=True)
