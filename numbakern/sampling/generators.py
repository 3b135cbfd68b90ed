"""Seeds from NumPy's and torch's generators, for the functions that take a `generator`."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.host.arrays import is_torch
from numbakern.runtime.host.buffer import Array
from numbakern.runtime.host.checks import check_integer
from numbakern.runtime.host.locks import fork_safe_lock
from numbakern.sampling.arguments import Arguments, refuse_frozen_seed
from numbakern.sampling.settings import Draws

#: A CUDA generator's offset counts the words of Philox, which makes four at each step.
_WORDS_PER_STEP = 4
#: A generator's offsets are moved here, where neither torch nor a caller's own offsets reach.
_OWN_OFFSETS = -(2**63)
_offset_lock = fork_safe_lock()


def _advance(generator: Any, increment: int) -> tuple[int, int]:
    if isinstance(generator, (np.random.Generator, np.random.RandomState)):
        return int.from_bytes(generator.bytes(8), "little", signed=True), 0
    torch = sys.modules["torch"]
    if generator.device.type != "cuda":
        seed = torch.empty((), dtype=torch.int64, device=generator.device)
        return seed.random_(generator=generator).item(), 0
    steps = -(-increment // _WORDS_PER_STEP)
    with _offset_lock:  # a draw on the GPU would have to be waited for
        offset = generator.get_offset()
        generator.set_offset(offset + steps * _WORDS_PER_STEP)
    return (generator.initial_seed() + 2**63) % 2**64 - 2**63, offset


def _check(generator: Any) -> None:
    torch = sys.modules.get("torch")
    kinds = (np.random.Generator, np.random.RandomState, *([torch.Generator] if torch else []))
    if generator is not None and not isinstance(generator, kinds):
        raise TypeError(
            f"generator is of type {type(generator).__name__}; expected a NumPy or torch generator"
        )


def _default_generator(device: Any) -> Any:
    torch = sys.modules["torch"]
    if str(device) == "cpu":
        return torch.default_generator
    current, number = torch.cuda.current_device(), torch.device(device).index  # starts CUDA
    return torch.cuda.default_generators[current if number is None else number]


def get_seed_and_offset(
    increment: int, generator: Any = None, device: Any = None
) -> tuple[int, int]:
    """Advance a generator, and give a `seed` and an `offset` that it will not give again.

    torch's CUDA generator gives its own two, and its offset grows by `increment`, rounded up to a
    multiple of 4. Any other generator draws a seed, with an offset of 0.

    Args:
        generator: NumPy's or torch's. The default is torch's own for `device`, or fresh entropy in
            a program that has not imported torch.
        device: "cpu", "cuda" or "cuda:N". The default is torch's current GPU, if it has one.
    """
    increment = check_integer("increment", increment, 0, 2**62)
    _check(generator)
    if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
        raise ValueError(f"device is {device!r}; expected 'cpu', 'cuda' or 'cuda:N'")
    if generator is None and (torch := sys.modules.get("torch")):
        usual = "cuda" if torch.cuda.is_available() else "cpu"
        generator = _default_generator(usual if device is None else device)
    return _advance(np.random.default_rng() if generator is None else generator, increment)


def _drawn_from(given: Arguments, generator: Any) -> Draws:
    pair = given.context.allocate(_advance, generator, 1)
    return given.draws_of(pair[0], nl.Integers(nl.ABSENT, 0, 0, pair[1] + _OWN_OFFSETS))


def draws_for(
    given: Arguments, rows: Array, generator: Any, seed: Any, offset: Any
) -> Callable[[], Draws]:
    """Check these arguments. The result advances the generator, so call it after every check."""
    _check(generator)
    if seed is None and generator is None and is_torch(rows):
        generator = _default_generator(given.context.device)
    if seed is None and generator is not None:
        refuse_frozen_seed(given.context)
        return lambda: _drawn_from(given, generator)
    draws = given.draws(seed, 0 if offset is None else offset)
    return lambda: draws
