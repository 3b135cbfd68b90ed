"""What happens between one token's projections, compiled for the CPU.

Every function is serial: a second pool of threads would compete with numbakern's for the cores.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy import float32

#: Sums may be reordered, which lets them vectorize. NaN and infinity keep their meaning.
_OPTIONS = {"fastmath": {"reassoc", "contract", "arcp", "nsz"}, "error_model": "numpy"}
#: Within this distance of 0, a power of e is a normal float32.
_EXP_LIMIT = float32(87)
_EXPONENT_BIAS, _MANTISSA_BITS = 127, 23
#: Taylor's series for 2**x, from the highest power.
_EXP2_SERIES = tuple(float32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))


def _compiled(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(function, cache=True, **_OPTIONS)
    except RuntimeError:  # there is no folder that Numba can write to
        return numba.njit(function, **_OPTIONS)


@_compiled
def exp(x: float32) -> float32:
    """e**x, with x clamped to ±87. Unlike a call to `math.exp`, it vectorizes."""
    x = -_EXP_LIMIT if x < -_EXP_LIMIT else _EXP_LIMIT if x > _EXP_LIMIT else x
    power = x * float32(math.log2(math.e))
    whole, series = np.rint(power), float32(0)
    for coefficient in _EXP2_SERIES:
        series = series * (power - whole) + coefficient
    bits = np.int32((np.int32(whole) + _EXPONENT_BIAS) << _MANTISSA_BITS)
    return series * bits.view(float32)


@_compiled
def add_and_normalize(
    x: np.ndarray, change: np.ndarray, weight: np.ndarray, epsilon: float, out: np.ndarray
) -> None:
    """Add `change` to the residual stream `x`, and write the sum's RMS norm to `out`."""
    squares = float32(0)
    for i in range(len(x)):
        x[i] += change[i]
        squares += x[i] * x[i]
    scale = float32(1 / math.sqrt(squares / len(x) + epsilon))
    for i in range(len(x)):
        out[i] = x[i] * scale * weight[i]


@_compiled
def swiglu(gate_and_up: np.ndarray, out: np.ndarray) -> None:
    gate, up = gate_and_up[: len(out)], gate_and_up[len(out) :]
    for i in range(len(out)):
        out[i] = gate[i] * up[i] / (float32(1) + exp(-gate[i]))


@_compiled
def _rotate(head: np.ndarray, turns: np.ndarray, neighbours: bool, out: np.ndarray) -> None:
    """Rotary positions. Pairs come out as neighbours, in queries and keys alike."""
    step, gap = (2, 1) if neighbours else (1, len(turns))
    for pair in range(len(turns)):
        first, second, turn = head[step * pair], head[step * pair + gap], turns[pair]
        out[2 * pair] = first * turn.real - second * turn.imag
        out[2 * pair + 1] = first * turn.imag + second * turn.real


@_compiled
def _softmax(scores: np.ndarray, largest: float32) -> None:
    total = float32(0)
    for i in range(len(scores)):
        scores[i] = exp(scores[i] - largest)
        total += scores[i]
    for i in range(len(scores)):
        scores[i] /= total


@functools.cache
def attention_for(head_size: int, neighbours: bool) -> Callable[..., None]:
    """With a constant `head_size`, a head's values stay in registers."""

    @_compiled
    def attend(
        qkv: np.ndarray,
        turns: np.ndarray,
        keys: np.ndarray,
        values: np.ndarray,
        length: int,
        out: np.ndarray,
    ) -> None:
        """Store a token as the last of `length` in `keys` and `values`, and attend to them all.

        qkv: [heads + 2 * kv heads, head size], and out: [heads, head size], both flattened.
        keys, values: [kv heads, capacity, head size].
        """
        projected, mixed = qkv.reshape(-1, head_size), out.reshape(-1, head_size)
        heads, kv_heads = len(mixed), len(keys)
        for shared in range(kv_heads):
            _rotate(projected[heads + shared], turns, neighbours, keys[shared, length - 1])
            for i in range(head_size):
                values[shared, length - 1, i] = projected[heads + kv_heads + shared, i]
        query, total = np.empty(head_size, float32), np.empty(head_size, float32)
        shares = np.empty(length, float32)
        for head in range(heads):
            shared, largest = head * kv_heads // heads, float32(-np.inf)
            head_keys, head_values = keys[shared], values[shared]
            _rotate(projected[head], turns, neighbours, query)
            for position in range(length):
                score = float32(0)
                for i in range(head_size):
                    score += query[i] * head_keys[position, i]
                shares[position] = score * float32(head_size**-0.5)
                largest = max(largest, shares[position])
            _softmax(shares, largest)
            total[:] = 0
            for position in range(length):
                share = shares[position]
                for i in range(head_size):
                    total[i] += share * head_values[position, i]
            for i in range(head_size):
                mixed[head, i] = total[i]

    return attend
