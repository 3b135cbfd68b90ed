"""Quantized weights in a `state_dict`. This is a stored format: docs/torch.md describes it.

| Key | Tensor |
|---|---|
| NAME | uint8 ``[out, row bytes]`` or ``[experts, out, row bytes]``: ggml's blocks |
| NAME_format | int64 ``[2]``: `VERSION`, and ggml's id of the type |
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from numbakern.linear import QuantizedExperts, QuantizedMatrix
from numbakern.linear.formats.ggml import format_of
from numbakern.torch.weight import QuantizedWeight, ggml_bytes

VERSION = 1
FORMAT_SUFFIX = "_format"


def quantized_parameters(module: nn.Module) -> dict[str, QuantizedWeight]:
    """Its own, and not its children's."""
    own = module.named_parameters(recurse=False, remove_duplicate=False)
    return {name: weight for name, weight in own if isinstance(weight, QuantizedWeight)}


def format_tensor(qtype: str) -> torch.Tensor:
    return torch.tensor([VERSION, format_of(qtype).ggml_id], device="cpu")


def read_weights(key: str, data: Any, format_: Any, shape: torch.Size, device: Any) -> Any:
    """The matrix or stack that the entries for `key` hold, on `device`."""
    if not isinstance(data, torch.Tensor) or data.dtype != torch.uint8:
        found = getattr(data, "dtype", type(data).__name__)
        raise ValueError(f"{key} holds {found}; expected the uint8 blocks of quantized weights")
    if not isinstance(format_, torch.Tensor) or format_.dtype != torch.int64 or format_.ndim != 1:
        raise ValueError(f"{key}{FORMAT_SUFFIX} is {format_!r}; expected a 1-D int64 tensor")
    numbers = format_.tolist()
    if len(numbers) != 2 or numbers[0] != VERSION:
        raise ValueError(
            f"{key}{FORMAT_SUFFIX} is {numbers}; expected version {VERSION} and a type. "
            "A later version needs a later numbakern"
        )
    type_ = format_of(numbers[1])
    expected = (*shape[:-1], type_.row_bytes(shape[-1]))
    if data.shape != expected or shape[-1] % type_.block_weights:
        raise ValueError(
            f"{key} has shape {tuple(data.shape)} in {type_.name}; expected the bytes of "
            f"{tuple(shape)} weights"
        )
    kind = QuantizedMatrix if len(shape) == 2 else QuantizedExperts
    return kind(data.detach().to(device), type_.name)


def _save(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name, weight in quantized_parameters(module).items():
        state[prefix + name] = ggml_bytes(weight.quantized)
        state[prefix + name + FORMAT_SUFFIX] = format_tensor(weight.quantized.qtype)


def _load(module: nn.Module, state: dict[str, Any], prefix: str, *reports: Any) -> None:
    """Replace what each weight holds, so that tied ones stay tied. It may change their type."""
    errors = reports[-1]
    for name, weight in quantized_parameters(module).items():
        key = prefix + name
        if key not in state:
            continue
        data, format_ = state[key], state.pop(key + FORMAT_SUFFIX, None)
        state[key] = weight  # which leaves torch nothing to copy
        try:
            weight.hold(read_weights(key, data, format_, weight.shape, weight.device))
        except ValueError as error:
            errors.append(str(error))


def set_weight(module: nn.Module, name: str, weight: QuantizedWeight) -> None:
    """Make `weight` a parameter of any module, which then saves and loads it in our format."""
    if not quantized_parameters(module):
        module.register_state_dict_post_hook(_save)
        module.register_load_state_dict_pre_hook(_load)
    setattr(module, name, weight)
