"""The rows that sampling is timed on."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np

VOCABULARY, DISTINCT_ROWS = 128_512, 32
RANDOM_KINDS = ("normal 1", "normal 5", "gumbel 0.1", "gumbel 1")


def random_logits(kind: str, vocabulary: int) -> np.ndarray:
    shape, number = (DISTINCT_ROWS, vocabulary), float(kind.split()[1])
    rng = np.random.default_rng(RANDOM_KINDS.index(kind))
    if kind.startswith("normal"):
        return rng.standard_normal(shape) * number
    return np.log(rng.standard_exponential(shape)) / number


@functools.cache
def logits_of(kind: str | Path, vocabulary: int) -> np.ndarray:
    """`kind` is a random one, "sorted" and a random one, "constant", or a file of logits."""
    if isinstance(kind, Path):
        rows = np.load(kind)
        if rows.ndim != 2 or not rows.size:
            raise ValueError(f"{kind} has shape {rows.shape}; expected (rows, vocabulary)")
        return np.float64(rows[np.arange(DISTINCT_ROWS) % len(rows)])
    if kind == "constant":
        return np.ones((DISTINCT_ROWS, vocabulary))
    if kind.startswith("sorted "):
        rows = np.sort(random_logits(kind.removeprefix("sorted "), vocabulary))
        rows[1::2] = rows[1::2, ::-1]
        return rows
    return random_logits(kind, vocabulary)


@functools.cache
def rows_of(kind: str | Path, vocabulary: int, form: str, dtype: Any) -> np.ndarray:
    """`form` is "logits", "probabilities" or "sums"."""
    rows = logits_of(kind, vocabulary)
    if form != "logits":
        rows = np.exp(rows - rows.max(axis=1, keepdims=True))
        rows /= rows.sum(axis=1, keepdims=True)
    return (rows.cumsum(axis=1) if form == "sums" else rows).astype(dtype)
