"""Quantized weights as a torch parameter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map

from numbakern.linear import QuantizedMatrix, dequantize, quantized_linear
from numbakern.torch_ops.library import give_key

#: The names of torch's functions, by what they do with a weight.
_NEED_NO_VALUES = {
    *("__get__", "__set__", "__len__", "__hash__", "__format__", "__dir__"),
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "get_device", "stride"),
    *("storage_offset", "untyped_storage", "data_ptr", "has_names", "requires_grad_", "detach_"),
    *("share_memory_", "register_hook", "_has_compatible_shallow_copy_type"),
    *("layer_linear.default", "layer_moe.default"),
}
_COPIES = {"to", "cpu", "cuda", "float", "half", "bfloat16", "double", "detach", "clone"}
_COPIES |= {"clone.default"}  # as a graph calls it
_ASSIGNMENTS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}


def on_device(w: Any, device: torch.device | str) -> Any:
    """A matrix or stack on `device`. On a GPU its memory is torch's, like the model's."""
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"device is {device}; expected the CPU or a CUDA GPU for quantized weights"
        )
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if device.type == "cpu":
        return w.to("cpu")
    if w.device == str(device):
        return w
    return type(w)(ggml_bytes(w).to(device), w.qtype)


def ggml_bytes(w: Any) -> torch.Tensor:
    """A copy in host memory, so that saving a model needs no room for it twice on a GPU."""
    data = w.to_ggml()
    return (data if isinstance(data, torch.Tensor) else torch.from_dlpack(data)).cpu()


class QuantizedWeight(torch.nn.Parameter):
    """A read-only parameter with the shape, dtype and device of the floats that it stands for.

    Model code may thus ask a weight about itself, tie it, move it or compute with it. `linear` and
    `embedding` run on our kernels, and any other operation on a temporary float copy. The tensor
    beneath is one NaN, expanded.
    """

    #: A `QuantizedMatrix` or `QuantizedExperts`.
    quantized: Any
    #: If `quantized` is a view of some rows of a merged matrix: that matrix, and which part it is.
    merged: tuple[QuantizedMatrix, int] | None

    def __new__(cls, quantized: Any, dtype: torch.dtype) -> QuantizedWeight:
        with torch.inference_mode(False):  # so that a model made under it can be moved and trained
            nan = torch.full((), torch.nan, dtype=dtype, device=quantized.device)
            self = torch.Tensor._make_subclass(cls, nan.expand(quantized.shape), False)
        give_key(quantized)
        self.quantized, self.merged = quantized, None
        return self

    def hold(self, quantized: Any, merged: tuple[QuantizedMatrix, int] | None = None) -> None:
        """Stand for other weights of the same shape. The new address tells CUDA graphs so."""
        other = QuantizedWeight(quantized, self.dtype)
        other.merged = merged
        self.data = other

    def dequantize(self) -> torch.Tensor:
        """The weights as a plain tensor."""
        if self.ndim == 2:  # with row numbers, the call can be compiled
            rows = torch.arange(self.shape[0], device=self.device)
            return dequantize(self.quantized, rows, dtype=self.dtype)
        floats = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        return dequantize(self.quantized, dtype=self.dtype, out=floats)

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"QuantizedWeight({self.quantized!r}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """An empty tensor tells the device, so that `torch.load` can map it as any other."""
        w = self.quantized
        return _rebuild, (type(w), ggml_bytes(w), w.qtype, self._empty())

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedWeight:
        return self._like(self)

    def _empty(self) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device=self.device)

    def _like(self, other: torch.Tensor) -> Any:
        """With the dtype and device of `other`. Nothing writes to weights, so copies share them."""
        if other.is_meta:
            return other.new_empty(self.shape)
        if not other.is_floating_point():
            return self.dequantize().to(other)
        copy = QuantizedWeight(on_device(self.quantized, other.device), other.dtype)
        copy.merged = self.merged if copy.quantized is self.quantized else None
        return copy

    @property
    def data(self) -> Any:
        """A compiled graph's first run looks here, with subclasses off, for a plain tensor."""
        return self._like(self) if torch.overrides.has_torch_function_unary(self) else super().data

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        """`Module.to` assigns this, which keeps tied weights tied."""
        if not isinstance(other, QuantizedWeight):
            raise _read_only("assigning to data")
        torch.Tensor.data.__set__(self, other)
        self.quantized, self.merged = other.quantized, other.merged

    T = property(lambda self: self.dequantize().T)
    mT = H = mH = property(lambda self: self.dequantize().mT)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is functional.linear:
            return _linear(*args, **kwargs)
        if function is functional.embedding:
            return _embedding(*args, **kwargs)
        name = function.__name__
        if name in _NEED_NO_VALUES or name.startswith(("is_", "_is_", "new_")):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        first = args[0] if args else next(iter(kwargs.values()))
        if name in _COPIES and isinstance(first, cls):
            empty = first._empty()
            target = function(empty, *args[1:], **kwargs)
            return first if target is empty else first._like(target)
        if name == "copy_" and args[1] is first:  # as `load_state_dict` does
            return first
        is_in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
        for written in tree_leaves([first if is_in_place else None, kwargs.get("out")]):
            if isinstance(written, cls):
                raise _read_only(name)
        return function(*tree_map(_plain, args), **tree_map(_plain, kwargs))


def merged_matrix(weights: list[Any]) -> QuantizedMatrix | None:
    """The matrix whose parts these are, in order."""
    whole = None if weights[0].merged is None else weights[0].merged[0]
    for place, weight in enumerate(weights):
        if weight.merged is None or weight.merged[0] is not whole or weight.merged[1] != place:
            return None
    return whole


def _read_only(action: str) -> RuntimeError:
    return RuntimeError(
        f"{action} would change quantized weights, which are read-only; expected a float copy "
        "from their dequantize()"
    )


def _rebuild(kind: Any, data: torch.Tensor, qtype: str, place: torch.Tensor) -> QuantizedWeight:
    return QuantizedWeight(kind(data.to(place.device), qtype), place.dtype)


def autocast(x: torch.Tensor) -> torch.Tensor:
    """An input as `torch.autocast` would hand it to a linear layer."""
    device_type = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device_type))
    return x


def _plain(value: Any) -> Any:
    return value.dequantize() if isinstance(value, QuantizedWeight) else value


def _linear(input: Any, weight: Any, bias: Any = None) -> torch.Tensor:
    if not isinstance(weight, QuantizedWeight):
        return functional.linear(_plain(input), weight, _plain(bias))
    return quantized_linear(autocast(_plain(input)), weight.quantized, bias)


def _embedding(
    input: torch.Tensor,
    weight: Any,
    padding_idx: Any = None,
    max_norm: Any = None,
    *_: Any,
    **__: Any,
) -> torch.Tensor:
    """Its other settings concern only the weights' gradient."""
    if max_norm is not None:
        raise _read_only("max_norm")
    return dequantize(weight.quantized, input, dtype=weight.dtype)
