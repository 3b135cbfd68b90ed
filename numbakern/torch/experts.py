"""transformers' modules of experts, on quantized stacks.

Such a module keeps its class, and gets our function from transformers' registry of them. However
its float weights were laid out, the stacks are those of a GGUF file: `gate_proj`, `up_proj` and
`down_proj`, each ``[experts, out, in]``, with any bias under its name and "_bias".
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from numbakern.linear import expert_linear
from numbakern.torch.operators import layer_moe
from numbakern.torch.state import set_weight
from numbakern.torch.weight import QuantizedWeight, autocast
from numbakern.torch_ops.experts import ACTIVATIONS

_IMPLEMENTATION = "numbakern"
_STACKS = ("gate_proj", "up_proj", "down_proj")
_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")


def is_experts(module: nn.Module) -> bool:
    """Whether it takes its function from the registry, and holds what such a function expects."""
    if not all(hasattr(module, flag) for flag in _FLAGS):
        return False
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    own = dict(module.named_parameters(recurse=False))
    return all(name in own and own[name].ndim == 3 for name in names)


def float_parts(module: Any) -> dict[str, Tensor]:
    """Views of a float module's weights and biases, under our names and in our layout."""
    parts = {}
    for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"):
        weight = getattr(module, name).detach()
        found = {"": weight.transpose(1, 2) if module.is_transposed else weight}
        if module.has_bias:
            found["_bias"] = getattr(module, f"{name}_bias").detach()
        for suffix, values in found.items():
            if name != "gate_up_proj":
                parts[name + suffix] = values
                continue
            halves = (
                values.chunk(2, 1) if module.is_concatenated else (values[:, ::2], values[:, 1::2])
            )
            parts[f"gate_proj{suffix}"], parts[f"up_proj{suffix}"] = halves
    return parts


def _join(module: Any, gate: Tensor, up: Tensor) -> Tensor:
    if module.is_concatenated:
        return torch.cat([gate, up], -1)
    return torch.stack([gate, up], -1).flatten(-2)


def _known_activation(module: Any) -> str | None:
    """The name that `moe` has for the module's gating, found by trying it."""
    has_more = any(isinstance(p, Tensor) for child in module.children() for p in child.parameters())
    if has_more or not module.has_gate or getattr(module, "has_post_expert_norm", False):
        return None
    values = [-1e4, -20, -3, -1, -0.3, 0.2, 1, 2.5, 6, 20, 1e4]
    pairs = torch.cartesian_prod(*[torch.tensor(values, dtype=torch.float32, device="cpu")] * 2)
    gate, up = (side[:, None].expand(-1, module.down_proj.shape[2]) for side in pairs.unbind(1))
    found = module._apply_gate(_join(module, gate, up))
    for name, activation in ACTIVATIONS.items():
        if torch.allclose(found, activation(gate, up), rtol=1e-5, atol=1e-6):
            return name
    return None


def remove_floats(module: Any) -> None:
    for name in ("gate_up_proj", "gate_up_proj_bias"):
        if hasattr(module, name):
            delattr(module, name)


def convert(module: Any, parts: dict[str, Tensor]) -> None:
    """`parts` are as from `float_parts`, but with quantized weights."""
    remove_floats(module)
    for name, part in parts.items():
        if isinstance(part, QuantizedWeight):
            set_weight(module, name, part)
        else:
            setattr(
                module,
                name,
                nn.Parameter(part.detach().clone(memory_format=torch.contiguous_format)),
            )
    module.fused_activation = _known_activation(module)
    # Its own copy, since the model's other experts may have stayed floats.
    module.config = copy.copy(module.config)
    module.config._experts_implementation_internal = _IMPLEMENTATION


def _in_steps(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    def project(name: str, inputs: Tensor) -> Tensor:
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        return expert_linear(inputs, getattr(module, name).quantized, ids, bias)

    up = project("up_proj", x).flatten(0, 1)
    if module.has_gate:
        hidden = module._apply_gate(_join(module, project("gate_proj", x).flatten(0, 1), up))
    else:
        hidden = module.act_fn(up)
    outputs = project("down_proj", hidden.unflatten(0, ids.shape))
    if getattr(module, "has_post_expert_norm", False):
        normed = module._apply_post_expert_norm(outputs.flatten(0, 1), ids.flatten())
        outputs = normed.unflatten(0, ids.shape)
    return (outputs * weights[..., None]).sum(1).to(x.dtype)


def _fused(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    own = module._parameters
    biases = [own[f"{name}_bias"] for name in _STACKS] if module.has_bias else []
    stacks = [own[name] for name in _STACKS]
    return layer_moe(x, stacks, ids, weights, biases, module.fused_activation)


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The tokens go to the experts' device, and the result comes back."""
    compute = _fused if module.fused_activation else _in_steps
    with torch._C.DisableTorchFunctionSubclass():
        x, device = autocast(hidden_states), module._parameters["down_proj"].device
    if device == x.device:
        return compute(module, x, top_k_index, top_k_weights)
    return compute(module, x.to(device), top_k_index.to(device), top_k_weights.to(device)).to(
        x.device
    )


ExpertsInterface.register(_IMPLEMENTATION, _forward)
