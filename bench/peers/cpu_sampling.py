"""The sampling jobs in torch and NumPy, written for speed. The benchmark takes the fastest.

`multinomial` is far slower than searching a running sum, and so is not used. Beside the usual code
(sort or partition, then a running sum), there is code that borrows our own methods: drawing a block
and then a token in it, and top-p by rejection.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

_LONG = 8192


class WithNumpy:
    name, xp = f"NumPy {np.__version__}", np
    rows_at_once = 1  # which stays in the cache

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def array(self, rows: np.ndarray) -> Any:
        return rows

    def widen(self, rows: Any) -> Any:
        return rows.astype(np.float32, copy=False)

    def uniforms(self, count: int) -> Any:
        return self.rng.random((count, 1), np.float32)

    def peaks(self, rows: Any) -> Any:
        return rows.max(-1, keepdims=True)

    def weights(self, logits: Any, temperature: float) -> Any:
        scaled = logits - self.peaks(logits)
        if temperature != 1:
            scaled *= np.float32(1 / temperature)
        return np.exp(scaled, out=scaled)

    def softmax(self, logits: Any) -> Any:
        weights = self.weights(logits, 1)
        weights *= 1 / weights.sum(-1, keepdims=True)
        return weights

    def take(self, rows: Any, ids: Any) -> Any:
        return rows[np.arange(len(rows))[:, None], ids]

    def put(self, like: Any, fill: float, ids: Any, values: Any) -> Any:
        rows = np.full_like(like, fill)
        rows[np.arange(len(rows))[:, None], ids] = values
        return rows

    def top_k(self, rows: Any, k: int) -> tuple[Any, Any]:
        """Partitioning values is faster than partitioning indices."""
        chosen = []
        for row, bar in zip(rows, np.partition(rows, -k)[:, -k], strict=True):
            ids = np.flatnonzero(row >= bar)
            chosen.append(ids if len(ids) == k else ids[np.argpartition(row[ids], -k)[-k:]])
        return self.take(rows, np.stack(chosen)), np.stack(chosen)

    def above(self, rows: Any, bars: Any) -> Any:
        return rows * (rows > bars)

    def descending(self, rows: Any) -> Any:
        return np.sort(rows)[:, ::-1]

    def search(self, sums: Any, targets: Any) -> Any:
        found = [row.searchsorted(target) for row, target in zip(sums, targets, strict=True)]
        return np.minimum(found, sums.shape[1] - 1)


class WithTorch:
    rows_at_once = 2**31  # which threads share

    def __init__(self, torch: Any) -> None:
        self.name, self.xp = f"torch {torch.__version__}", torch

    def array(self, rows: np.ndarray) -> Any:
        if rows.itemsize == 2:
            return self.xp.from_numpy(rows.view(np.int16)).view(self.xp.bfloat16)
        return self.xp.from_numpy(rows)

    def widen(self, rows: Any) -> Any:
        return rows.float()

    def uniforms(self, count: int) -> Any:
        return self.xp.rand(count, 1)

    def peaks(self, rows: Any) -> Any:
        return rows.amax(-1, keepdim=True)

    def weights(self, logits: Any, temperature: float) -> Any:
        return (logits if temperature == 1 else logits * (1 / temperature)).softmax(-1)

    def softmax(self, logits: Any) -> Any:
        return logits.softmax(-1)

    def take(self, rows: Any, ids: Any) -> Any:
        return rows.gather(1, ids)

    def put(self, like: Any, fill: float, ids: Any, values: Any) -> Any:
        return self.xp.full_like(like, fill).scatter_(1, ids, values)

    def top_k(self, rows: Any, k: int) -> tuple[Any, Any]:
        return rows.topk(k, sorted=False)

    def above(self, rows: Any, bars: Any) -> Any:
        return rows * self.xp.gt(rows, bars, out=self.xp.empty_like(rows))

    def descending(self, rows: Any) -> Any:
        return rows.sort(descending=True).values

    def search(self, sums: Any, targets: Any) -> Any:
        return self.xp.searchsorted(sums, targets).clamp_(max=sums.shape[1] - 1)


class Usual:
    """Each job is a method with the name of ours, on the library `lib`."""

    label = "usual"

    def __init__(self, lib: WithNumpy | WithTorch) -> None:
        self.lib, self.name = lib, f"{lib.name}, {self.label}"

    def find(self, weights: Any, uniforms: Any) -> Any:
        sums = weights.cumsum(-1)
        return self.lib.search(sums, uniforms * sums[:, -1:])

    def draw(self, weights: Any) -> Any:
        return self.find(weights, self.lib.uniforms(len(weights)))

    def within_top_p(self, weights: Any, top_p: float) -> Any:
        ranked = self.lib.descending(weights)
        return weights * (weights >= self.lib.take(ranked, Usual.find(self, ranked, top_p)))

    def draw_top_p(self, weights: Any, top_p: float) -> Any:
        """A long row keeps every tie at the cut, which spares sorting its indices."""
        if weights.shape[1] >= _LONG:
            return self.draw(self.within_top_p(weights, top_p))
        order = (-weights).argsort(-1)
        sums = self.lib.take(weights, order).cumsum(-1)
        kept = self.lib.take(sums, self.lib.search(sums, top_p * sums[:, -1:]))
        return self.lib.take(order, self.lib.search(sums, kept * self.lib.uniforms(len(sums))))

    def sample(
        self,
        rows: Any,
        temperature: float | None = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
    ) -> Any:
        """Probabilities have no temperature."""
        weights, ids = self.lib.widen(rows), None
        if top_k:
            weights, ids = self.lib.top_k(weights, top_k)
        if temperature is not None:
            weights = self.lib.weights(weights, temperature)
        if min_p:
            weights = weights * (weights >= min_p * self.lib.peaks(weights))
        chosen = self.draw_top_p(weights, top_p) if top_p < 1 else self.draw(weights)
        return chosen if ids is None else self.lib.take(ids, chosen)

    def softmax(self, logits: Any) -> Any:
        return self.lib.softmax(logits)

    def softmax_then_sample(self, logits: Any) -> Any:
        return self.draw(self.softmax(logits))

    def top_k_mask_logits(self, logits: Any, top_k: int) -> Any:
        values, ids = self.lib.top_k(logits, top_k)
        return self.lib.put(logits, -math.inf, ids, values)

    def top_k_renorm_probs(self, probs: Any, top_k: int) -> Any:
        values, ids = self.lib.top_k(probs, top_k)
        return self.lib.put(probs, 0, ids, values / values.sum(-1)[:, None])

    def top_p_renorm_probs(self, probs: Any, top_p: float) -> Any:
        kept = self.within_top_p(probs, top_p)
        kept *= 1 / kept.sum(-1)[:, None]
        return kept


class Tuned(Usual):
    label = "tuned"

    def draw(self, weights: Any) -> Any:
        count, length = weights.shape
        size = math.gcd(length, 512)
        if length < _LONG:
            return super().draw(weights)
        blocks = weights.reshape(count, -1, size)
        block = super().draw(blocks.sum(-1))
        return block * size + super().draw(blocks[self.lib.xp.arange(count), block[:, 0]])

    def draw_top_p(self, weights: Any, top_p: float) -> Any:
        if weights.shape[1] < _LONG:
            return super().draw_top_p(weights, top_p)
        tokens = self.lib.xp.zeros((len(weights), 1), dtype=self.lib.xp.int64)
        for first in range(0, len(weights), self.lib.rows_at_once):
            rows = weights[first : first + self.lib.rows_at_once]
            pending, budgets = self.lib.xp.arange(len(rows)) + first, top_p * rows.sum(-1)
            while True:
                tokens[pending] = drawn = self.draw(rows)
                rows = self.lib.above(rows, self.lib.take(rows, drawn))
                failed = rows.sum(-1) >= budgets
                if not failed.any():
                    break
                if not failed.all():
                    rows, pending, budgets = rows[failed], pending[failed], budgets[failed]
        return tokens


def peers(torch: Any, method: str, may_tune: bool) -> dict[str, tuple[Any, Callable[..., Any]]]:
    """Each peer's name, with its library and its code for the job."""
    libraries = [WithNumpy(), *([WithTorch(torch)] if torch else [])]
    styles = [style(lib) for lib in libraries for style in (Usual, Tuned)[: 1 + may_tune]]
    return {style.name: (style.lib, getattr(style, method)) for style in styles}
