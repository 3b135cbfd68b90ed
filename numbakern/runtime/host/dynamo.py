"""Telling whether `torch.compile` is tracing a call, without being the first to import torch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


# What `torch.compiler.assume_constant_result` does. Were it traced, torch would look at every
# loaded module, and fail if a lazy one then imported another.
is_loaded._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_tracing() -> bool:
    """Only if it `is_loaded`."""
    import torch

    return torch.compiler.is_dynamo_compiling()


def between_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    import torch

    return torch.compiler.disable(function)
