"""The calls, on inputs so small that their kernels take next to no time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import numpy as np

import numbakern as nk

_INPUTS, _OUTPUTS = 256, 16
_ROWS, _VOCABULARY, _TOP_K = 2, 64, 8
_TABLE_ROWS, _DIM = 256, 16
#: How far a changing scalar moves from one call to the next.
_DRIFT = 1e-8


class Call(NamedTuple):
    #: Takes the number of the call, which never repeats.
    run: Callable[[int], Any]
    is_right: Callable[[np.ndarray], bool]


class Library(NamedTuple):
    """One kind of array on one device."""

    device: str
    array: Callable[[np.ndarray], Any]


class CallCase(NamedTuple):
    prepare: Callable[[Library], Call]
    #: By device, the most that the call should take, in T.
    targets: dict[str, float]


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _close_to(expected: np.ndarray, tolerance: float = 1e-5) -> Callable[[np.ndarray], bool]:
    return lambda found: (
        found.shape == expected.shape
        and np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)
    )


def _matrix(device: str) -> tuple[nk.QuantizedMatrix, np.ndarray]:
    """Q4_K weights, and their values as the gguf package decodes them."""
    matrix = nk.quantize(_normal(_OUTPUTS, _INPUTS), "q4_k")
    return matrix.to(device), gguf.dequantize(matrix.to_ggml(), gguf.GGMLQuantizationType.Q4_K)


def _probabilities(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(np.float64(logits))
    return weights / weights.sum(axis=1, keepdims=True)


def _is_in_top_k(logits: np.ndarray) -> np.ndarray:
    return logits >= np.sort(logits)[:, -_TOP_K, None]


def _draws_from_top_k(logits: np.ndarray) -> Callable[[np.ndarray], bool]:
    allowed = _is_in_top_k(logits)
    return lambda tokens: tokens.min() >= 0 and allowed[np.arange(_ROWS), tokens].all()


def torch_linear(library: Library, linear: Callable[[Any, Any], Any]) -> Call:
    """The unit, T. It is smaller still, so that no arithmetic lengthens it."""
    values, weights = _normal(1, 8), _normal(8, 8)
    x, w = library.array(values), library.array(weights)
    return Call(lambda _: linear(x, w), _close_to(values @ weights.T, 1e-2))


def _quantized_linear(library: Library, tokens: int) -> Call:
    values, (w, weights) = _normal(tokens, _INPUTS), _matrix(library.device)
    x = library.array(values)
    return Call(lambda _: nk.quantized_linear(x, w), _close_to(values @ weights.T, 0.02))


def _sample_with_scalars(library: Library) -> Call:
    values = _normal(_ROWS, _VOCABULARY)
    logits = library.array(values)

    def run(number: int) -> Any:
        drift = number * _DRIFT
        return nk.sample(
            logits,
            temperature=0.8 + drift,
            top_k=_TOP_K - number % 4,
            top_p=0.9 - drift,
            seed=number,
            offset=number,
        )

    return Call(run, _draws_from_top_k(values))


def _sample_with_arrays(library: Library) -> Call:
    values = _normal(_ROWS, _VOCABULARY)
    logits = library.array(values)
    temperature, top_p = (library.array(np.full(_ROWS, v, np.float32)) for v in (0.8, 0.9))
    top_k = library.array(np.full(_ROWS, _TOP_K, np.int32))
    seed, offset = (library.array(np.arange(_ROWS)) for _ in range(2))

    def run(_: int) -> Any:
        return nk.sample(
            logits, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed, offset=offset
        )

    return Call(run, _draws_from_top_k(values))


def _softmax(library: Library) -> Call:
    values = _normal(_ROWS, _VOCABULARY)
    logits = library.array(values)
    return Call(lambda _: nk.sampling.softmax(logits), _close_to(_probabilities(values)))


def _log_probs(library: Library) -> Call:
    values, chosen = _normal(_ROWS, _VOCABULARY), np.arange(_ROWS)[:, None]
    logits, ids = library.array(values), library.array(chosen)
    expected = np.log(np.take_along_axis(_probabilities(values), chosen, axis=1))
    return Call(lambda _: nk.sampling.log_probs(logits, ids), _close_to(expected))


def _top_k_mask_logits(library: Library) -> Call:
    values = _normal(_ROWS, _VOCABULARY)
    logits, expected = library.array(values), np.where(_is_in_top_k(values), values, -np.inf)
    is_right = functools.partial(np.array_equal, expected)
    return Call(lambda _: nk.sampling.top_k_mask_logits(logits, _TOP_K), is_right)


def _dequantize(library: Library) -> Call:
    chosen, (w, weights) = np.array([5, 2]), _matrix(library.device)
    rows = library.array(chosen)
    return Call(lambda _: nk.dequantize(w, rows), _close_to(weights[chosen]))


def _linearize(library: Library) -> Call:
    arrays = [0, 100, 200], [3, 14, 15, 92], [0, 2, 4]
    cumsum, indices, offsets = (library.array(np.array(values)) for values in arrays)
    is_right = functools.partial(np.array_equal, [3, 14, 115, 192])
    return Call(lambda _: nk.cache.linearize_cache_indices(cumsum, indices, offsets), is_right)


def _lookup(library: Library) -> Call:
    table = nk.EmbeddingTable.from_float(_normal(_TABLE_ROWS, _DIM), "int8")
    cache = nk.EmbeddingCache([table], device=library.device, on_bad_input="skip")
    chosen = np.array([3, 14, 15, 92])
    indices, offsets = library.array(chosen), library.array(np.array([0, 2, 4]))
    expected = table.to_float()[chosen].reshape(2, 2, _DIM).sum(axis=1)
    return Call(lambda _: cache.lookup(indices, offsets), _close_to(expected))


_ONE_KERNEL = {"cuda": 1.5, "cpu": 3}
CASES = {
    "quantized_linear, one token": CallCase(
        functools.partial(_quantized_linear, tokens=1), {"cuda": 1.2, "cpu": 2}
    ),
    "quantized_linear, 8 tokens": CallCase(
        functools.partial(_quantized_linear, tokens=8), {"cuda": 1.4, "cpu": 3}
    ),
    "sample, scalars that change": CallCase(_sample_with_scalars, {"cuda": 1.3, "cpu": 3}),
    "sample, five per-row arrays": CallCase(_sample_with_arrays, {"cuda": 1.3, "cpu": 4}),
    "softmax": CallCase(_softmax, _ONE_KERNEL),
    "log_probs": CallCase(_log_probs, _ONE_KERNEL),
    "top_k_mask_logits": CallCase(_top_k_mask_logits, _ONE_KERNEL),
    "dequantize, two rows": CallCase(_dequantize, _ONE_KERNEL),
    "linearize_cache_indices": CallCase(_linearize, _ONE_KERNEL),
    'lookup with "skip"': CallCase(_lookup, {"cuda": 1.8, "cpu": 5}),
}
