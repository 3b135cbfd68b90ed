"""What the sampling benchmark times, and how each result is checked."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from bench.sampling import reference
from numbakern import sampling

_TOKENS_CHECKED = 256
#: Gives the result of the numbered call on a batch of copies of one row.
Run = Callable[[int], np.ndarray]


@dataclass(frozen=True, eq=False)
class Job:
    """A job whose result is whole rows. Subclasses give tokens."""

    function: Callable[..., Any]
    form: str  # of the input: see `rows.rows_of`
    settings: dict[str, Any] = field(default_factory=dict)
    dtype: Any = np.float32
    #: The rows of peer-times.csv for the same work, if not the one with the job's name.
    recorded_as: Sequence[str] = ()
    #: How many times the input's size is read or written, at the least.
    traffic = 2

    @property
    def peer_method(self) -> str | None:
        return self.function.__name__

    @property
    def peer_settings(self) -> dict[str, Any]:
        return self.settings

    @functools.cache  # noqa: B019  (jobs last as long as the program)
    def _chances(self, row: bytes) -> np.ndarray:
        values, from_probs = np.frombuffer(row, self.dtype), self.form != "logits"
        values = np.diff(np.float64(values), prepend=0) if self.form == "sums" else values
        return reference.distribution(values, from_probs=from_probs, **self.settings)

    def calls(self, xp: Any, inputs: Sequence[Any]) -> list[Callable[[], Any]]:
        """On a GPU, results go to one array, since a graph must not allocate from CuPy's pool."""
        out = None if xp is np else xp.empty_like(inputs[0])
        return [functools.partial(self.function, x, **self.settings, out=out) for x in inputs]

    def is_right(self, run: Run, row: np.ndarray, batch: int, is_peer: bool = False) -> bool:
        """A peer may break ties its own way, and lose more to rounding."""
        found, chances = run(0)[-1], self._chances(row.tobytes())
        if self.function is sampling.top_k_mask_logits:
            return np.array_equal(found, reference.masked(row, self.settings["top_k"]))
        return np.abs(found - chances).sum() < (1e-2 if is_peer else 2e-4)

    def on_copies(self, xp: Any, rows: Any, number: int) -> Any:
        return self.function(rows, **self.settings)


class Sampler(Job):
    traffic = 1

    @property
    def peer_method(self) -> str | None:
        return "sample"

    @property
    def peer_settings(self) -> dict[str, Any]:
        return self.settings if self.form == "logits" else {**self.settings, "temperature": None}

    def calls(self, xp: Any, inputs: Sequence[Any]) -> list[Callable[[], Any]]:
        out = None if xp is np else xp.empty(len(inputs[0]), np.int32)
        call = functools.partial(self.function, **self.settings, seed=1, out=out)
        return [functools.partial(call, x, offset=number) for number, x in enumerate(inputs)]

    def is_right(self, run: Run, row: np.ndarray, batch: int, is_peer: bool = False) -> bool:
        tokens = np.concatenate([run(number) for number in range(-(-_TOKENS_CHECKED // batch))])
        tokens, chances = tokens.ravel(), self._chances(row.tobytes())
        if is_peer:
            _, values = np.unique(np.float32(row), return_inverse=True)
            tokens, chances = values[tokens], np.bincount(values, chances)
        return reference.fits(tokens, chances)

    def on_copies(self, xp: Any, rows: Any, number: int) -> Any:
        return self.function(rows, **self.settings, seed=2, offset=number)


class SoftmaxThenSampler(Sampler):
    traffic = 3

    @property
    def peer_method(self) -> str | None:
        return "softmax_then_sample"

    def calls(self, xp: Any, inputs: Sequence[Any]) -> list[Callable[[], Any]]:
        probs = None if xp is np else xp.empty_like(inputs[0])
        out = None if xp is np else xp.empty(len(inputs[0]), np.int32)

        def call(logits: Any, offset: int) -> Any:
            return self.function(
                sampling.softmax(logits, out=probs), seed=1, offset=offset, out=out
            )

        return [functools.partial(call, x, number) for number, x in enumerate(inputs)]

    def on_copies(self, xp: Any, rows: Any, number: int) -> Any:
        return super().on_copies(xp, sampling.softmax(rows), number)


class Inverter(Sampler):
    @property
    def peer_method(self) -> str | None:
        return None

    def _uniforms(self, xp: Any, count: int, number: int) -> Any:
        return xp.asarray(np.random.default_rng(number).random((count, 1), np.float32))

    def calls(self, xp: Any, inputs: Sequence[Any]) -> list[Callable[[], Any]]:
        count = len(inputs[0])
        out = None if xp is np else xp.empty((count, 1), np.int64)
        return [
            functools.partial(self.function, x, self._uniforms(xp, count, number), out=out)
            for number, x in enumerate(inputs)
        ]

    def on_copies(self, xp: Any, rows: Any, number: int) -> Any:
        return self.function(rows, self._uniforms(xp, len(rows), number))


class Searcher(Inverter):
    traffic = 0


_PROBS, _BF16 = "probabilities", ml_dtypes.bfloat16
#: Each job, by its name in peer-times.csv where it has one.
JOBS: dict[str, Job] = {
    "from_probs": Sampler(sampling.sampling_from_probs, _PROBS),
    "from_logits": Sampler(sampling.sample, "logits"),
    "multinomial_from_uniform": Inverter(sampling.multinomial_from_uniform, _PROBS),
    "get_sample_index": Searcher(sampling.get_sample_index, "sums"),
    **{
        f"top_k={k}": Sampler(sampling.top_k_sampling_from_probs, _PROBS, {"top_k": k})
        for k in (10, 100, 1000, 5000)
    },
    **{
        f"top_p={p}": Sampler(sampling.top_p_sampling_from_probs, _PROBS, {"top_p": p})
        for p in (0.1, 0.5, 0.9)
    },
    "top_k=50 top_p=0.9": Sampler(
        sampling.top_k_top_p_sampling_from_probs, _PROBS, {"top_k": 50, "top_p": 0.9}
    ),
    "min_p=0.05": Sampler(sampling.min_p_sampling_from_probs, _PROBS, {"min_p": 0.05}),
    "bf16 logits temperature=0.8 top_p=0.9": Sampler(
        sampling.sample, "logits", {"temperature": 0.8, "top_p": 0.9}, _BF16
    ),
    "bf16 logits temperature=0.8 top_k=50 top_p=0.9": Sampler(
        sampling.sample, "logits", {"temperature": 0.8, "top_k": 50, "top_p": 0.9}, _BF16
    ),
    "softmax": Job(sampling.softmax, "logits"),
    "softmax then from_probs": SoftmaxThenSampler(
        sampling.sampling_from_probs, "logits", recorded_as=("softmax", "from_probs")
    ),
    "top_k_mask_logits=50": Job(sampling.top_k_mask_logits, "logits", {"top_k": 50}),
    "top_k_renorm_probs=50": Job(sampling.top_k_renorm_probs, _PROBS, {"top_k": 50}),
    "top_p_renorm_probs=0.9": Job(sampling.top_p_renorm_probs, _PROBS, {"top_p": 0.9}),
}
