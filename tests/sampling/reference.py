"""Sampling by sorting, in float64."""

import numpy as np
from scipy import stats

#: A correct sampler fails one goodness-of-fit test in a million.
SIGNIFICANCE = 1e-6


def weights_of(row, temperature=1.0, from_probs=False):
    row = np.asarray(row, np.float64)
    row = np.where(np.isnan(row), -np.inf, row)
    if np.isposinf(row).any():
        return np.isposinf(row).astype(float)
    if from_probs:
        return np.maximum(row, 0)
    if np.isneginf(row).all():
        return np.zeros(len(row))
    return np.exp((row - row.max()) / temperature)


def order_of(row):
    """Higher value first, then lower index. NaN ranks as -inf."""
    values = np.asarray(row, np.float64)
    return np.argsort(-np.where(np.isnan(values), -np.inf, values), kind="stable")


def distribution(
    row,
    temperature=1.0,
    top_k=0,
    top_p=1.0,
    min_p=0.0,
    filter_order="top_k_first",
    from_probs=False,
):
    """Each token's chance: all zero if there is nothing to draw."""
    is_greedy = temperature < 1e-5
    weights = weights_of(row, 1.0 if is_greedy else temperature, from_probs)
    order = order_of(row)
    ranked = weights[order]
    kept = 1 if is_greedy else top_k if 0 < top_k < len(row) else len(row)
    if top_p < 1:
        whole = ranked.sum() if filter_order == "joint" else ranked[:kept].sum()
        kept = min(kept, np.searchsorted(ranked.cumsum(), top_p * whole) + 1)
    kept = min(kept, np.count_nonzero(ranked >= min_p * ranked[0]))
    chances = np.zeros(len(row))
    chances[order[:kept]] = ranked[:kept]
    return chances / (chances.sum() or 1)


def masked(row, k):
    result, kept = np.full(len(row), -np.inf), order_of(row)[: k if k > 0 else None]
    result[kept] = np.asarray(row, np.float64)[kept]
    return np.where(np.isnan(result), -np.inf, result)


def log_distribution(row, temperature=1.0):
    """The logarithm of `distribution` with no filter, taken where that would underflow too."""
    values, chances = masked(row, 0), distribution(row, temperature)
    if temperature < 1e-5 or not np.isfinite(values.max()):
        with np.errstate(divide="ignore"):
            return np.log(chances)
    return (values - values.max()) / temperature + np.log(chances.max())


def penalized(row, output_ids, prompt_ids, bias_ids, bias_values, repetition, frequency, presence):
    row = np.array(row, np.float64)
    for token, bias in zip(bias_ids, bias_values, strict=True):
        if 0 <= token < len(row):
            row[token] += bias
    for token in {*output_ids, *prompt_ids} & {*range(len(row))}:
        row[token] = row[token] / repetition if row[token] > 0 else row[token] * repetition
        if count := np.count_nonzero(output_ids == token):
            row[token] -= frequency * count + presence
    return row


def softcapped(row, cap):
    row = np.asarray(row, np.float64)
    return np.where(np.isneginf(row), row, cap * np.tanh(row / cap)) if cap else row


def p_value(tokens, chances, cells=64):
    """Pearson's test of `tokens` against `chances`; 0 if an impossible token was drawn.

    Tokens are pooled into cells of similar weight twice, by index and by chance, so that a bias
    toward either a place in the row or the likelier tokens shows.
    """
    if tokens.min() < 0 or not chances[tokens].all():
        return 0.0
    # Cells that are all too small would be pooled into one, and then any tokens would pass.
    cells = min(cells, max(len(tokens) // 40, 2))
    counts, results = np.bincount(tokens, minlength=len(chances)), [1.0]
    for order in (np.arange(len(chances)), np.argsort(-chances, kind="stable")):
        cell = np.minimum((chances[order].cumsum() - chances[order] / 2) * cells, cells - 1).astype(
            int
        )
        seen = np.bincount(cell, counts[order])
        expected = np.bincount(cell, chances[order]) * len(tokens)
        is_small = expected < 20  # too few for the chi-squared approximation
        seen, expected = (
            np.append(seen[~is_small], seen[is_small].sum()),
            np.append(expected[~is_small], expected[is_small].sum()),
        )
        if expected[-1] < 20:
            results.append(stats.poisson.sf(seen[-1] - 1, expected[-1]))
            seen, expected = seen[:-1], expected[:-1]
        if len(seen) > 1:
            results.append(stats.chi2.sf(((seen - expected) ** 2 / expected).sum(), len(seen) - 1))
    return min(results)
