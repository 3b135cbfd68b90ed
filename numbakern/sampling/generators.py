"""Seeds from NumPy's and torch's generators, for the functions that take a `generator`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.host.arrays import is_torch
from numbakern.runtime.host.buffer import Array
from numbakern.runtime.host.checks import is_list
from numbakern.runtime.host.locks import fork_safe_lock
from numbakern.sampling.arguments import Arguments, refuse_frozen_seed
from numbakern.sampling.settings import Draws

#: A CUDA generator's offset counts the words of Philox, which makes four at each step.
_WORDS_PER_STEP = 4
_offset_lock = fork_safe_lock()


def _advance(generator: Any) -> tuple[int, int]:
    if isinstance(generator, (np.random.Generator, np.random.RandomState)):
        return int.from_bytes(generator.bytes(8), "little", signed=True), 0
    torch = sys.modules["torch"]
    if generator.device.type != "cuda":
        seed = torch.empty((), dtype=torch.int64, device=generator.device)
        return seed.random_(generator=generator).item(), 0
    with _offset_lock:  # a draw on the GPU would have to be waited for
        offset = generator.get_offset()
        generator.set_offset(offset + _WORDS_PER_STEP)
    return (generator.initial_seed() + 2**63) % 2**64 - 2**63, offset // _WORDS_PER_STEP


def _check(generator: Any) -> None:
    torch = sys.modules.get("torch")
    kinds = (np.random.Generator, np.random.RandomState, *([torch.Generator] if torch else []))
    if generator is not None and not isinstance(generator, kinds):
        raise TypeError(
            f"generator is of type {type(generator).__name__}; expected a NumPy or torch generator"
        )


def _shared_if_single(given: Arguments, value: Any) -> Any:
    """FlashInfer takes an array of one entry for the whole call."""
    if is_list(value) and value and not value[1:2] and not is_list(value[0]):
        given.context.forgo_plan()
        return value[0]
    return value.reshape(()) if getattr(value, "shape", None) == (1,) else value


def _drawn_from(given: Arguments, generator: Any) -> Draws:
    pair = given.context.allocate(_advance, generator)
    return given.draws_of(pair[0], nl.Integers(nl.ABSENT, 0, 0, pair[1]))


def draws_for(
    given: Arguments, rows: Array, generator: Any, seed: Any, offset: Any
) -> Callable[[], Draws]:
    """Check these arguments. The result advances the generator, so call it after every check."""
    _check(generator)
    if seed is None and generator is None and is_torch(rows):
        torch = sys.modules["torch"]
        context: Any = given.context
        on_gpus = torch.cuda.default_generators
        generator = on_gpus[context.gpu.number] if context.is_gpu else torch.default_generator
    if seed is None and generator is not None:
        refuse_frozen_seed(given.context)
        return lambda: _drawn_from(given, generator)
    draws = given.draws(
        _shared_if_single(given, seed), 0 if offset is None else _shared_if_single(given, offset)
    )
    return lambda: draws
