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
def _softmax(scores: np.ndarray) -> None:
    largest, total = scores[0], float32(0)
    for i in range(len(scores)):
        largest = max(largest, scores[i])
    for i in range(len(scores)):
        scores[i] = exp(scores[i] - largest)
        total += scores[i]
    for i in range(len(scores)):
        scores[i] /= total


@functools.cache
def attention_for(group: int, head_size: int, neighbours: bool) -> Callable[..., None]:
    """`group` query heads share a key and value head. Constant sizes let the loops unroll."""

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
        queries, shares = np.empty((group, head_size), float32), np.empty((group, length), float32)
        for shared in range(kv_heads):
            _rotate(projected[heads + shared], turns, neighbours, keys[shared, length - 1])
            for i in range(head_size):
                values[shared, length - 1, i] = projected[heads + kv_heads + shared, i]
            for head in range(group):
                _rotate(projected[shared * group + head], turns, neighbours, queries[head])
            # A group takes each key and value together, so that arithmetic overlaps their fetch.
            for position in range(length):
                for head in range(group):
                    score = float32(0)
                    for i in range(head_size):
                        score += queries[head, i] * keys[shared, position, i]
                    shares[head, position] = score * float32(head_size**-0.5)
            for head in range(group):
                _softmax(shares[head])
            totals = np.zeros((group, head_size), float32)
            for position in range(length):
                for head in range(group):
                    share = shares[head, position]
                    for i in range(head_size):
                        totals[head, i] += share * values[shared, position, i]
            for head in range(group):
                for i in range(head_size):
                    mixed[shared * group + head, i] = totals[head, i]

    return attend
