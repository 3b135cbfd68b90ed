"""The sampling functions, as one operator.

A call's tensors, and its integers that vary between calls, are the operator's inputs. All else is
a constant: JSON that names the function, and gives each argument or its place among the inputs.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from numbakern import sampling
from numbakern.runtime.host import autograd
from numbakern.torch_ops.library import define
from numbakern.torch_ops.sampling_results import RESULTS, WRITTEN

#: The floats that may be arrays too.
_SETTINGS = {"temperature", "top_p", "min_p", "softcap", "repetition", "frequency", "presence"}


def _is_group(value: Any) -> bool:
    """Whether it is one of the package's dataclasses of arguments, such as `Penalties`."""
    return type(value).__name__ in sampling.__all__ and dataclasses.is_dataclass(value)


def _fields(group: Any) -> dict[str, Any]:
    return {field.name: getattr(group, field.name) for field in dataclasses.fields(group)}


def _is_describable(value: Any) -> bool:
    """Generators and other libraries' arrays are not."""
    if _is_group(value):
        return _is_describable(list(_fields(value).values()))
    if isinstance(value, (list, tuple, range)):
        return all(_is_describable(item) for item in value)
    return value is None or isinstance(value, (Tensor, int, float, str, torch.dtype, type))


class _Inputs:
    """Collects the operator's inputs while arguments are described."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: list[Tensor] = []
        self.integers: list[int] = []

    def describe(self, name: str, value: Any) -> Any:
        if isinstance(value, float) and name in _SETTINGS and not has_static_value(value):
            # torch passes operators no varying floats: it would compile anew for each value.
            value = torch.ones((), dtype=torch.float32, device=self.device) * value
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return {"tensor": len(self.tensors) - 1}
        if _is_group(value):
            return {"group": type(value).__name__, "fields": self.describe_all(_fields(value))}
        if isinstance(value, (list, tuple, range)):
            return [self.describe("", item) for item in value]
        if isinstance(value, (torch.dtype, type)):
            return value.__name__ if isinstance(value, type) else str(value).removeprefix("torch.")
        if isinstance(value, (bool, float)):
            return guard_scalar(value)
        if isinstance(value, int) and not has_static_value(value):
            self.integers.append(value)
            return {"integer": len(self.integers) - 1}
        return guard_scalar(value) if isinstance(value, int) else value

    def describe_all(self, given: dict[str, Any]) -> dict[str, Any]:
        return {name: self.describe(name, value) for name, value in given.items()}


@torch.compiler.assume_constant_result
def _as_json(name: str, described: dict[str, Any]) -> str:
    return json.dumps([name, described])


_parsed = functools.lru_cache(maxsize=256)(json.loads)


def _restore(described: Any, tensors: list[Tensor], integers: list[int]) -> Any:
    match described:
        case {"tensor": place}:
            return tensors[place]
        case {"integer": place}:
            return integers[place]
        case {"group": name, "fields": fields}:
            return getattr(sampling, name)(**_restore(fields, tensors, integers))
        case dict():
            return {name: _restore(value, tensors, integers) for name, value in described.items()}
        case list():
            return [_restore(item, tensors, integers) for item in described]
    return described


def _stand_in(value: Any, is_read: bool) -> Any:
    if isinstance(value, list):
        return tuple(_stand_in(item, is_read) for item in value)
    if not isinstance(value, Tensor):
        return value
    new = torch.clone if is_read else torch.empty_like
    return new(value, memory_format=torch.contiguous_format)


def _written(given: dict[str, Any]) -> list[tuple[int, Tensor]]:
    """The tensors that a call writes, each with its place among the results."""
    found = []
    for key, place in WRITTEN.items():
        value = given.get(key)
        for step, tensor in enumerate(value if isinstance(value, (list, tuple)) else [value]):
            if isinstance(tensor, Tensor):
                found.append((place + step, tensor))
    return found


def _prepare(call: str, tensors: list[Tensor], integers: list[int]) -> tuple[str, dict[str, Any]]:
    """The function's name and its arguments, with new tensors for those that it writes."""
    name, described = _parsed(call)
    given = _restore(described, tensors, integers)
    for key in WRITTEN.keys() & given.keys():
        given[key] = _stand_in(given[key], is_read=not key.endswith("out"))
    return name, given


def _kernel(call: str, tensors: list[Tensor], integers: list[int]) -> list[Tensor]:
    name, given = _prepare(call, tensors, integers)
    results = getattr(sampling, name)(**given)
    return [*results] if isinstance(results, tuple) else [results]


def _fake(call: str, tensors: list[Tensor], integers: list[int]) -> list[Tensor]:
    name, given = _prepare(call, tensors, integers)
    results = RESULTS[name](next(iter(given.values())), given)
    for place, tensor in _written(given):
        results[place] = tensor
    return results


def _refuse_kernel(gradient: Tensor) -> Tensor:
    """A compiled backward pass gets zeros for the results that the loss does not use."""
    if gradient.any():
        autograd.refuse()
    return gradient.new_zeros(())


_sampling = define(
    "sampling(str call, Tensor[] tensors, SymInt[] integers) -> Tensor[]", _kernel, _fake
)
_refuse = define(
    "refuse_gradient(Tensor gradient) -> Tensor",
    _refuse_kernel,
    lambda gradient: gradient.new_empty(()),
    waits=True,
)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.shapes = [tensor.shape for tensor in inputs[1]]


def _backward(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    floats = [each for each in gradients if each is not None and each.is_floating_point()]
    zero = torch.stack([_refuse(gradient).float() for gradient in floats]).sum()
    _, needed, integers = ctx.needs_input_grad
    zeros = [
        zero.expand(shape) if on else None for shape, on in zip(ctx.shapes, needed, strict=True)
    ]
    return None, zeros, None if isinstance(integers, bool) else integers


torch.library.register_autograd(_sampling, _backward, setup_context=_remember)


def _lacks_seed(seed: Any) -> bool:
    return seed is None or (isinstance(seed, (list, tuple)) and any(map(_lacks_seed, seed)))


def _as_seeds(seed: Any, device: torch.device) -> Tensor:
    """torch's own random numbers are the ones that change at each replay of a CUDA graph."""
    if seed is None:
        return torch.randint(2**62, (), device=device)
    if isinstance(seed, (list, tuple)):
        return torch.stack([_as_seeds(each, device) for each in seed])
    return torch.full((), seed if seed < 2**63 else seed - 2**64, dtype=torch.int64, device=device)


def _call(name: str, /, **given: Any) -> Any:
    inputs = _Inputs(next(iter(given.values())).device)
    if "seed" in given and _lacks_seed(given["seed"]):
        given["seed"] = _as_seeds(given["seed"], inputs.device)
    for key in ("k", "n"):  # they decide the results' shapes
        if isinstance(given.get(key), int):
            given[key] = guard_scalar(given[key])
    call = _as_json(name, inputs.describe_all(given))
    results = list(_sampling(call, inputs.tensors, inputs.integers))
    for place, tensor in _written(given):
        results[place] = tensor.copy_(results[place])
    if name == "sample_with_log_probs":
        return sampling.Drawn(*results)
    return results[0] if len(results) == 1 else tuple(results)


def operator_for(name: str, given: dict[str, Any]) -> Callable[..., Any] | None:
    if name not in RESULTS or not isinstance(next(iter(given.values())), Tensor):
        return None
    return functools.partial(_call, name) if _is_describable(list(given.values())) else None
