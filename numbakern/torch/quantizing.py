"""`quantize_model`: choose the layers and their types, quantize them all, and then swap them in."""

from __future__ import annotations

import fnmatch
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import Tensor, nn

from numbakern.linear import quantize
from numbakern.linear.formats.ggml import format_of
from numbakern.runtime.host.progress import with_progress
from numbakern.torch import layers
from numbakern.torch.merging import merge_projections
from numbakern.torch.pretrained import METHOD, mark_quantized
from numbakern.torch.weight import QuantizedWeight

Model = TypeVar("Model", bound=nn.Module)
#: For rows that are no whole number of blocks: a type of 32 weights that loses no more.
_FALLBACKS = {"q6_k": "q8_0", "q5_k": "q5_1", "q4_k": "q5_0", "f8_e4m3": "q8_0"}
_LOW_BIT_FALLBACK = "iq4_nl"
#: Beside experts, these choose among them. They are tiny, and an error changes the choice.
_ROUTERS = ("gate", "router", "shared_expert_gate")


def _qtype_for(columns: int, qtype: str) -> str | None:
    for name in (qtype, _FALLBACKS.get(qtype, _LOW_BIT_FALLBACK)):
        if columns and not columns % format_of(name).block_weights:
            return name
    return None


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"*.{pattern}")


def _skipped(model: nn.Module, skip: str | Iterable[str]) -> set[nn.Module]:
    named = list(model.named_modules(remove_duplicate=False))
    found = [
        child
        for _, parent in named
        for name, child in parent.named_children()
        if name in _ROUTERS and hasattr(parent, "experts")
    ]
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not isinstance(pattern, str):
            raise TypeError(f"skip holds {pattern!r}; expected patterns of module names")
        matched = [module for name, module in named if _matches(name, pattern)]
        if not matched:
            raise ValueError(f"skip holds {pattern!r}; expected a pattern that names some module")
        found += matched
    return {inner for module in found for inner in module.modules()}


def _chosen(model: nn.Module, qtype: str, skipped: set[nn.Module]) -> dict[str, nn.Module]:
    """A weight that is tied to one which stays floats does so too."""
    owners = defaultdict(set)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)].add(module)
    chosen = {}
    for name, module in model.named_modules():
        weights = [w for key, w in layers.float_parts(module).items() if not layers.is_bias(key)]
        if (
            weights
            and module not in skipped
            and all(_qtype_for(w.shape[-1], qtype) for w in weights)
        ):
            chosen[name] = module
    able = set(chosen.values())
    return {
        name: module
        for name, module in chosen.items()
        if all(owners[id(p)] <= able for p in module.parameters(recurse=False) if p.ndim > 1)
    }


def _quantize(name: str, floats: Tensor, qtype: str) -> QuantizedWeight:
    try:
        return QuantizedWeight(quantize(floats, _qtype_for(floats.shape[-1], qtype)), floats.dtype)
    except ValueError as error:
        raise ValueError(f"{name} cannot be quantized: {error}") from None


def quantize_model(model: Model, qtype: Any = "q4_k", *, skip: str | Iterable[str] = ()) -> Model:
    """Quantize a model's linear layers, embeddings and experts in place, and return it.

    Rows that are no whole number of `qtype`'s blocks get a type with blocks of 32, or else stay
    floats, as routers do. Tied weights stay tied. If it raises, the model is unchanged.

    Args:
        skip: Shell-style patterns for modules that stay floats, with all that they hold. One
            matches a whole name, or its end after a dot: "lm_head", "layers.0", "*_proj".
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; expected a torch module")
    if (method := getattr(model, "quantization_method", METHOD)) != METHOD:
        raise ValueError(f"model is quantized with {method}; expected one of floats")
    qtype = format_of(qtype).name
    chosen = _chosen(model, qtype, _skipped(model, skip))
    tied: dict[Any, QuantizedWeight] = {}
    converted = {}
    for name in with_progress(chosen, "Quantizing"):
        parts = converted[name] = layers.float_parts(chosen[name])
        for key, floats in parts.items():
            if not layers.is_bias(key):
                view = floats.device, floats.data_ptr(), floats.shape, floats.stride()
                if view not in tied:
                    tied[view] = _quantize(f"{name}.{key}".lstrip("."), floats, qtype)
                parts[key] = tied[view]
    for name, parts in converted.items():
        layers.convert(chosen[name], parts)
    merge_projections(model)
    mark_quantized(model)
    return model
