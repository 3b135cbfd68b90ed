"""Real models' layers with random weights, the requests to them, and their results in float64."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from bench.linear import reference

#: A prime, so that no two neighbouring experts or tiles have the same rows.
_DISTINCT_ROWS = 251
ROUTINGS = {"uniform": 0.0, "Zipf": 1.0}


class Model(NamedTuple):
    experts: int
    k: int
    hidden: int
    intermediate: int
    #: Of gate, up and down.
    qtypes: tuple[str, str, str]
    activation: str = "silu"
    has_biases: bool = False

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [(self.intermediate, self.hidden)] * 2 + [(self.hidden, self.intermediate)]

    @property
    def expert_bytes(self) -> int:
        pairs = zip(self.qtypes, self.shapes, strict=True)
        return sum(rows * reference.row_bytes(qtype, columns) for qtype, (rows, columns) in pairs)


MODELS = {
    "qwen3-30b": Model(128, 8, 2048, 768, ("q4_k",) * 3),
    "gpt-oss-20b": Model(32, 4, 2880, 2880, ("mxfp4",) * 3, "swiglu_oai", has_biases=True),
    "ktransformers": Model(160, 6, 5120, 1536, ("q4_k", "q4_k", "q6_k")),
}


class Stack:
    """Its rows are drawn from a few distinct ones, which keeps the reference quick."""

    def __init__(self, qtype: str, shape: tuple[int, int, int], has_bias: bool, rng: Any) -> None:
        self.qtype, self.shape = qtype, shape
        self.distinct = reference.random_weights(qtype, _DISTINCT_ROWS, shape[2], rng)
        self.rows = rng.integers(0, _DISTINCT_ROWS, shape[:2])
        self.bias = rng.standard_normal(shape[:2], np.float32) if has_bias else None

    @functools.cached_property
    def decoded(self) -> np.ndarray:
        return reference.decode(self.distinct, self.qtype)

    def data(self, xp: Any = np) -> Any:
        """A new copy of the bytes."""
        return xp.asarray(self.distinct)[xp.asarray(self.rows)]

    def product(self, x: np.ndarray, expert: int) -> np.ndarray:
        y = (self.decoded @ x.astype(np.float64))[self.rows[expert]]
        return y if self.bias is None else y + self.bias[expert]


class Request(NamedTuple):
    x: np.ndarray
    ids: np.ndarray
    weights: np.ndarray


class Layer:
    def __init__(self, model: Model, rng: np.random.Generator) -> None:
        self.model = model
        self.stacks = [
            Stack(qtype, (model.experts, *shape), model.has_biases, rng)
            for qtype, shape in zip(model.qtypes, model.shapes, strict=True)
        ]

    def draw(self, tokens: int, routing: str, dtype: Any, rng: np.random.Generator) -> Request:
        """A token's k experts differ. With Zipf, the n-th most popular has the weight 1 / n."""
        model = self.model
        popularity = rng.permutation(np.arange(1.0, model.experts + 1) ** -ROUTINGS[routing])
        scores = np.log(popularity) + rng.gumbel(size=(tokens, model.experts))
        ids = np.argsort(-scores)[:, : model.k].astype(np.int32, order="C")
        # This gives the gate's results a deviation of about 1.
        scale = _DISTINCT_ROWS**0.5 / np.linalg.norm(self.stacks[0].decoded)
        x = (scale * rng.standard_normal((tokens, model.hidden))).astype(dtype)
        return Request(x, ids, rng.dirichlet(np.ones(model.k), tokens).astype(np.float32))

    def expected(self, request: Request, token: int) -> np.ndarray:
        (gate, up, down), total = self.stacks, np.zeros(self.model.hidden)
        for expert, weight in zip(request.ids[token], request.weights[token], strict=True):
            g, u = (stack.product(request.x[token], expert) for stack in (gate, up))
            total += weight * down.product(activate(np, self.model.activation, g, u), expert)
        return total


def activate(xp: Any, activation: str, gate: Any, up: Any) -> Any:
    """With NumPy or torch as `xp`."""
    if activation == "silu":
        return gate / (1 + xp.exp(-gate)) * up
    gate = xp.clip(gate, None, 7)
    return gate / (1 + xp.exp(-1.702 * gate)) * (xp.clip(up, -7, 7) + 1)
