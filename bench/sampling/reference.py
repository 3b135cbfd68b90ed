"""Sampling from finite rows by sorting, in float64, and a test of drawn tokens."""

from __future__ import annotations

import numpy as np

_CELLS, _LEAST_EXPECTED = 6, 20
#: With up to `_CELLS` cells, Pearson's statistic exceeds this in under one test of a million.
_MOST_CHI_SQUARED = 36


def ranking(row: np.ndarray) -> np.ndarray:
    """Higher value first, then lower index."""
    return np.argsort(-np.float64(row), kind="stable")


def distribution(
    row: np.ndarray,
    from_probs: bool,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> np.ndarray:
    """Each token's chance."""
    values, order = np.float64(row), ranking(row)
    weights = values.clip(0) if from_probs else np.exp((values - values.max()) / temperature)
    ranked = weights[order][: top_k or None]
    if top_p < 1:
        ranked = ranked[: np.searchsorted(ranked.cumsum(), top_p * ranked.sum()) + 1]
    ranked = ranked[ranked >= min_p * ranked[0]]
    chances = np.zeros(len(row))
    chances[order[: len(ranked)]] = ranked / ranked.sum()
    return chances


def masked(row: np.ndarray, k: int) -> np.ndarray:
    result, kept = np.full(len(row), -np.inf), ranking(row)[:k]
    result[kept] = row[kept]
    return result


def penalized(
    row: np.ndarray, ids: np.ndarray, repetition: float, frequency: float = 0, presence: float = 0
) -> np.ndarray:
    row, counts = np.float64(row), np.bincount(ids, minlength=len(row))
    repeated = np.where(row > 0, row / repetition, row * repetition)
    return np.where(counts, repeated - frequency * counts - presence, row)


def fits(tokens: np.ndarray, chances: np.ndarray) -> bool:
    """Whether `tokens` are possible, and pass Pearson's test against `chances`.

    Tokens are pooled into cells of similar mass twice, by index and by chance, so that a bias
    toward either a place in the row or the likelier tokens shows.
    """
    if tokens.min() < 0 or not chances[tokens].all():
        return False
    counts = np.bincount(tokens, minlength=len(chances))
    for order in (np.arange(len(chances)), ranking(chances)):
        middles = chances[order].cumsum() - chances[order] / 2
        cells = np.minimum(middles * _CELLS, _CELLS - 1).astype(int)
        seen = np.bincount(cells, counts[order])
        expected = np.bincount(cells, chances[order]) * len(tokens)
        # The floor keeps one chance draw in a nearly empty cell from failing the test.
        if ((seen - expected) ** 2 / expected.clip(_LEAST_EXPECTED)).sum() > _MOST_CHI_SQUARED:
            return False
    return True
