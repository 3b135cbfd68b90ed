"""Keeping torch's autograd truthful about results that have no gradient."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn


def follows_any(values: Iterable[Any]) -> bool:
    """Whether any of them is a tensor whose gradient may be asked for."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_grad_enabled():
        return False
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


def refuse(*unused: Any) -> NoReturn:
    raise RuntimeError(
        "backward reached the result of a numbakern function that computes no gradients; "
        "expected detached inputs, or a call under torch.no_grad()"
    )


@functools.cache
def _without_gradient() -> Any:
    def forward(state: Any, out: Any, results: Sequence[Any], *inputs: Any) -> Any:
        if out is not None:
            state.mark_dirty(out)
        return results[0]

    methods = {"forward": staticmethod(forward), "backward": staticmethod(refuse)}
    return type("Numbakern", (sys.modules["torch"].autograd.Function,), methods)


def attach(result: Any, inputs: Sequence[Any]) -> Any:
    """A new tensor, made to depend on `inputs`."""
    return _without_gradient().apply(None, [result], *inputs)


def attach_in_place(out: Any, inputs: Sequence[Any]) -> None:
    """Make a tensor that was overwritten depend on `inputs`, in place of its history."""
    whole = out if out._base is None else out._base
    if whole.is_leaf and whole.requires_grad:  # torch lets no operation take a leaf's place
        if any(tensor is not out for tensor in inputs):
            whole.register_hook(refuse)
        return
    try:
        _without_gradient().apply(out, [out], *inputs)
    except RuntimeError:  # nor that of some views, such as those from `unbind`
        if whole.requires_grad:
            whole.register_hook(refuse)
