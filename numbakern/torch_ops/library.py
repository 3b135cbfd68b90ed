"""Defining operators, and passing them what is not a tensor."""

from __future__ import annotations

import itertools
import secrets
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.sym_node import DynamicInt

from numbakern.linear.matrix import repack_now

_LIBRARY = torch.library.Library("numbakern", "FRAGMENT")
#: No key is used twice, even by another process, so a stale graph cannot find the wrong weights.
_keys = itertools.count(2**61 + secrets.randbits(60))
_weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def define(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], waits: bool = False
) -> Any:
    """`fake` makes empty results. A kernel that `waits` for the GPU stays out of CUDA graphs.

    `torch.library.custom_op` would take twice as long for each call.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.cudagraph_unsafe,) if waits else ())
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.numbakern, name).default
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    return operator


@torch.compiler.assume_constant_result
def give_key(w: Any) -> bool:
    """Make a matrix or stack ready for graphs.

    Its key is an input of a graph and not a constant, so that layers of one shape share their
    compiled code. It is repacked now, or its tiles would be allocated in a CUDA graph's pool.
    """
    if not hasattr(w, "_graph_key"):
        repack_now(w)
        if w.device != "cpu":  # it keeps the original bytes until it sees that the repack has ended
            torch.cuda.synchronize(w.device)
            repack_now(w)
        key = next(_keys)
        _weights[key] = w
        w._graph_key = DynamicInt(key)
    return True


def key_of(w: Any) -> int:
    if not hasattr(w, "_graph_key"):
        give_key(w)
    return w._graph_key


def weights_at(key: int) -> Any:
    try:
        return _weights[key]
    except KeyError:
        raise RuntimeError(
            "a compiled graph's quantized weights are gone; expected them to be kept, and not "
            "moved, for as long as the graph or its backward pass may run"
        ) from None


def keep_weights(state: Any, *keys: int | None) -> None:
    """Keep them alive until an eager backward pass. While compiling, keys are symbols."""
    state.kept = [weights_at(key) for key in keys if isinstance(key, int)]


def is_tensor_or_none(value: Any) -> bool:
    return value is None or isinstance(value, torch.Tensor)


def as_tensor(value: Any, beside: torch.Tensor, list_dtype: torch.dtype | None = None) -> Any:
    """A list, or another library's array, as a tensor. The kernel refuses one on a wrong device."""
    if is_tensor_or_none(value):
        return value
    if isinstance(value, (list, tuple, range)):
        return torch.tensor(value, dtype=list_dtype, device=beside.device)
    return torch.from_dlpack(value)


def deliver(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    """Operators change no argument, so `out` gets a copy."""
    if out is None:
        return result
    if out.dtype != result.dtype:
        raise TypeError(f"out has dtype {out.dtype}; expected {result.dtype}")
    if out.shape != result.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; expected {tuple(result.shape)}")
    if out.device != result.device:
        raise ValueError(f"out is on {out.device}; expected {result.device}, where this call runs")
    return out.copy_(result)
