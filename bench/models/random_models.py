"""Models with random weights, made in seconds.

Every matrix repeats a few hundred random rows of Q4_K, in memory of its own. The bfloat16 model
holds the same values, so the two can be checked against each other.
"""

from __future__ import annotations

import functools
import zlib
from typing import Any

import torch
import transformers

import numbakern as nk
from numbakern.torch import layers
from numbakern.torch.gguf_model import empty_model
from numbakern.torch.merging import merge_projections
from numbakern.torch.pretrained import mark_quantized
from numbakern.torch.weight import QuantizedWeight

QTYPE, DTYPE = "q4_k", torch.bfloat16
_DISTINCT_ROWS, _DEVIATION = 509, 0.02


def _normal(name: str, shape: Any) -> torch.Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(shape, generator=generator) * _DEVIATION


@functools.cache
def _distinct_rows(columns: int, is_quantized: bool, device: str) -> torch.Tensor:
    w = nk.quantize(_normal("rows", (_DISTINCT_ROWS, columns)), QTYPE)
    return (w.to_ggml() if is_quantized else nk.dequantize(w, dtype=DTYPE)).to(device)


def _rows(name: str, shape: torch.Size, is_quantized: bool, device: str) -> torch.Tensor:
    numbers = torch.arange(shape[:-1].numel(), device=device) + zlib.crc32(name.encode())
    distinct = _distinct_rows(shape[-1], is_quantized, device)
    return distinct[(numbers % _DISTINCT_ROWS).reshape(shape[:-1])]


def _quantize(module: Any, path: str, device: str) -> None:
    parts = {}
    for name, like in layers.float_parts(module).items():
        kind = nk.QuantizedMatrix if like.ndim == 2 else nk.QuantizedExperts
        data = _rows(f"{path}.{name}", like.shape, True, device)
        parts[name] = QuantizedWeight(kind(data, QTYPE), DTYPE)
    layers.convert(module, parts)


def _fill(module: Any, path: str, device: str) -> None:
    """Its own parameters get memory, which the parts are views of."""
    module.to_empty(device=device, recurse=False)
    for name, part in layers.float_parts(module).items():
        part.copy_(_rows(f"{path}.{name}", part.shape, False, device))


def build(
    shapes: dict[str, Any], is_quantized: bool, device: str, experts_device: str | None = None
) -> Any:
    model = empty_model(transformers.AutoConfig.for_model(**shapes), DTYPE, torch.device(device))
    for path, module in model.named_modules():
        if not layers.float_parts(module):
            for name, like in list(module.named_parameters(recurse=False)):
                values = _normal(path, like.shape) + (like.ndim == 1)  # a router, or a norm
                setattr(module, name, torch.nn.Parameter(values.to(device, DTYPE)))
        elif is_quantized:
            _quantize(module, path, (path.endswith("experts") and experts_device) or device)
        else:
            _fill(module, path, device)
    merge_projections(model)
    mark_quantized(model)
    return model.eval()
