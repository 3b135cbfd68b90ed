"""Layers over a `QuantizedMatrix`. They subclass torch's own, which is what PEFT looks for."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor, nn

from numbakern.linear import QuantizedMatrix, dequantize, quantize
from numbakern.torch.operators import layer_linear
from numbakern.torch.state import set_weight
from numbakern.torch.weight import QuantizedWeight, autocast, on_device


def _as_parameter(weight: Any, dtype: torch.dtype | None) -> QuantizedWeight:
    """Another module's `weight` is shared with it."""
    if isinstance(weight, QuantizedWeight) and weight.ndim == 2:
        return weight if dtype is None else weight.to(dtype)
    if not isinstance(weight, QuantizedMatrix):
        raise TypeError(f"weight is of type {type(weight).__name__}; expected a QuantizedMatrix")
    dtype = torch.get_default_dtype() if dtype is None else dtype
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype is {dtype!r}; expected one of torch's float dtypes")
    return QuantizedWeight(on_device(weight, weight.device), dtype)


def _quantized(name: str, module: Any, kind: type[nn.Module], qtype: Any) -> QuantizedWeight:
    if not isinstance(module, kind):
        raise TypeError(f"{name} is of type {type(module).__name__}; expected a {kind.__name__}")
    floats = module.weight
    floats = floats.dequantize() if isinstance(floats, QuantizedWeight) else floats.detach()
    return QuantizedWeight(quantize(floats, qtype), floats.dtype)


class _Handoff(threading.local):
    """Where a parent module leaves an input, and its layers' results for it, computed ahead."""

    input: Tensor | None = None
    #: Each layer and its result. The last layer clears them.
    results: tuple[tuple[nn.Module, Tensor], ...] = ()

    def clear(self) -> None:
        self.input, self.results = None, ()


handoff = _Handoff()


class QuantizedLinear(nn.Linear):
    """``x @ W.T + bias``, in the dtype of `x`. Gradients reach `x` and `bias`.

    `weight` is a `QuantizedMatrix`, or another quantized module's `weight`, which ties the two.
    `dtype` is what the weight reports as its own: by default the bias's, or torch's default.
    """

    weight: QuantizedWeight

    def __init__(self, weight: Any, bias: Any = None, *, dtype: torch.dtype | None = None) -> None:
        nn.Module.__init__(self)
        if dtype is None and isinstance(bias, Tensor) and isinstance(weight, QuantizedMatrix):
            dtype = bias.dtype if bias.is_floating_point() else None
        self._adopt(_as_parameter(weight, dtype))
        self.register_parameter("bias", None if bias is None else self._as_bias(bias))

    def _adopt(self, weight: QuantizedWeight) -> None:
        self.out_features, self.in_features = weight.shape
        self.takes_handoff = False
        set_weight(self, "weight", weight)

    def _as_bias(self, bias: Any) -> nn.Parameter:
        weight = self.weight
        if not isinstance(bias, Tensor):
            bias = torch.tensor(bias, dtype=weight.dtype, device=weight.device)
        if not bias.is_floating_point():
            raise TypeError(f"bias has dtype {bias.dtype}; expected floats")
        if bias.shape != (self.out_features,):
            raise ValueError(f"bias has shape {tuple(bias.shape)}; expected ({self.out_features},)")
        if bias.device != weight.device:
            raise ValueError(f"bias is on {bias.device}; expected {weight.device}, as weight is")
        return bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias.detach())

    @classmethod
    def from_float(cls, linear: nn.Linear, qtype: Any) -> QuantizedLinear:
        """A quantized copy of `linear`, on its device."""
        weight, bias = _quantized("linear", linear, nn.Linear, qtype), linear.bias
        if bias is not None:
            bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return cls(weight, bias).train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        if self.takes_handoff and handoff.input is input:
            for layer, result in handoff.results:
                if layer is self:
                    if self is handoff.results[-1][0]:
                        handoff.clear()
                    return result
        own: Any = self._parameters  # a module's attributes take a microsecond each
        if not isinstance(own["weight"], QuantizedWeight):  # as after resize_token_embeddings
            return super().forward(input)
        return layer_linear(autocast(input), [own["weight"]], own["bias"])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}{_describe(self.weight)}"


class QuantizedEmbedding(nn.Embedding):
    """The rows of `weight` as floats of `dtype`. An id out of range gives a row of NaN.

    `weight` is as for `QuantizedLinear`.
    """

    weight: QuantizedWeight

    def __init__(self, weight: Any, *, dtype: torch.dtype | None = None) -> None:
        weight = _as_parameter(weight, dtype)
        super().__init__(*weight.shape, _weight=torch.empty(weight.shape, device="meta"))
        set_weight(self, "weight", weight)

    @classmethod
    def from_float(cls, embedding: nn.Embedding, qtype: Any) -> QuantizedEmbedding:
        """A quantized copy of `embedding`, on its device."""
        if getattr(embedding, "max_norm", None) is not None:
            raise ValueError(f"embedding has max_norm {embedding.max_norm}; expected None")
        copy = cls(_quantized("embedding", embedding, nn.Embedding, qtype))
        copy.padding_idx = embedding.padding_idx
        return copy.train(embedding.training)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if not isinstance(weight, QuantizedWeight):
            return super().forward(input)
        return dequantize(weight.quantized, input, dtype=weight.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}{_describe(self.weight)}"


def _describe(weight: Tensor) -> str:
    return f", qtype={weight.quantized.qtype}" if isinstance(weight, QuantizedWeight) else ""


def convert(module: nn.Module, weight: QuantizedWeight, is_linear: bool) -> None:
    """Give a float layer its quantized weight, in place, so that its hooks and aliases stay.

    A subclass keeps its own `forward`, and reaches our kernels through the weight.
    """
    if is_linear:
        module.__class__ = QuantizedLinear
        module._adopt(weight)
        return
    if type(module) is nn.Embedding:
        module.__class__ = QuantizedEmbedding
    set_weight(module, "weight", weight)
