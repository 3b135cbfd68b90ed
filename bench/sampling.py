"""Sampling at a vocabulary of 128,512, over four kinds of logits."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

import numbakern as nk
from bench import limit, timers
from bench.harness import Case, Trial, require
from bench.setting import Setting
from tests.sampling import reference

VOCABULARY, INPUTS, DISTINCT_ROWS = 128_512, 8, 32
KINDS = ("normal 1", "normal 5", "gumbel 0.1", "gumbel 1")
_PROBABILITIES = {"from_probs": True}
#: Each case, by its name in peer-times.csv, with its dtype and settings.
CASES: dict[str, tuple[Any, dict[str, Any]]] = {
    "from_probs": (np.float32, _PROBABILITIES),
    "from_logits": (np.float32, {}),
    "min_p=0.05": (np.float32, {**_PROBABILITIES, "min_p": 0.05}),
    **{f"top_k={k}": (np.float32, {**_PROBABILITIES, "top_k": k}) for k in (10, 100, 1000, 5000)},
    **{f"top_p={p}": (np.float32, {**_PROBABILITIES, "top_p": p}) for p in (0.1, 0.5, 0.9)},
    "top_k=50 top_p=0.9": (np.float32, {**_PROBABILITIES, "top_k": 50, "top_p": 0.9}),
    "bf16 logits temperature=0.8 top_p=0.9": (
        ml_dtypes.bfloat16,
        {"temperature": 0.8, "top_p": 0.9},
    ),
    "bf16 logits temperature=0.8 top_k=50 top_p=0.9": (
        ml_dtypes.bfloat16,
        {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
    ),
}


@functools.cache
def _rows(kind: str, dtype: Any, as_probabilities: bool) -> np.ndarray:
    shape, number = (DISTINCT_ROWS, VOCABULARY), float(kind.split()[1])
    rng = np.random.default_rng(KINDS.index(kind))
    if kind.startswith("normal"):
        rows = rng.standard_normal(shape) * number
    else:
        rows = np.log(rng.standard_exponential(shape)) / number
    if as_probabilities:
        rows = np.exp(rows - rows.max(axis=1, keepdims=True))
        rows /= rows.sum(axis=1, keepdims=True)
    return rows.astype(dtype)


@functools.cache
def _chances(name: str, kind: str) -> np.ndarray:
    """The distribution of the first row."""
    dtype, settings = CASES[name]
    return reference.distribution(_rows(kind, dtype, "from_probs" in settings)[0], **settings)


def _with_torch(torch: Any, rows: Any, settings: dict[str, Any]) -> Any:
    """No sort unless top-p needs one, and a search of the running sum instead of `multinomial`."""
    values, ids = rows.float(), None
    if "top_k" in settings:
        values, ids = values.topk(settings["top_k"], sorted="top_p" in settings)
    elif "top_p" in settings:
        values, ids = values.sort(descending=True)
    if "from_probs" not in settings:
        values = (
            values / settings["temperature"] if "temperature" in settings else values
        ).softmax(-1)
    if "min_p" in settings:
        values = values * (values >= settings["min_p"] * values.amax(-1, keepdim=True))
    running = values.cumsum(-1)
    whole = running[:, -1:]
    if "top_p" in settings:
        whole = running.gather(1, torch.searchsorted(running, whole * settings["top_p"]))
    chosen = torch.searchsorted(running, torch.rand(len(rows), 1) * whole)
    return chosen if ids is None else ids.gather(1, chosen)


def _trial(setting: Setting, name: str, kind: str, batch: int, allocates: bool) -> Trial:
    (dtype, settings), xp = CASES[name], setting.xp
    rows = xp.asarray(_rows(kind, dtype, "from_probs" in settings))
    inputs = [rows[(xp.arange(batch) + 4 * number) % DISTINCT_ROWS] for number in range(INPUTS)]
    out = None if allocates else xp.empty(batch, np.int32)
    ours = [
        functools.partial(nk.sample, values, seed=1, offset=number, out=out, **settings)
        for number, values in enumerate(inputs)
    ]

    def check() -> None:
        """Draws of the first row, in launches of the size that is timed, fit its distribution."""
        first, calls = xp.zeros(batch, np.int32), range(-(-256 // batch))
        tokens = [
            nk.sample(inputs[0], indices=first, seed=2, offset=call, **settings) for call in calls
        ]
        fit = reference.p_value(
            setting.to_numpy(xp.concatenate(tokens)), _chances(name, kind), cells=8
        )
        require(fit > reference.SIGNIFICANCE, f"{name} on {kind} does not fit its distribution")

    peers = {}
    if torch := setting.torch:
        bits = {2: (np.int16, torch.bfloat16), 4: (np.int32, torch.float32)}[rows.itemsize]
        tensors = [torch.from_numpy(values.view(bits[0])).view(bits[1]) for values in inputs]
        peers[f"torch {torch.__version__}"] = [
            functools.partial(_with_torch, torch, t, settings) for t in tensors
        ]
    return Trial(ours, [limit.reader(values) for values in inputs], check, peers)


def cases(setting: Setting) -> Iterator[Case]:
    for name, (dtype, _) in CASES.items():
        for batch in (1, 16, 64, 512) if setting.is_gpu else (1, 16):
            if setting.wants(name, batch):
                trials = (_trial(setting, name, kind, batch, False) for kind in KINDS)
                nbytes = batch * VOCABULARY * np.dtype(dtype).itemsize
                yield Case(
                    "sampling",
                    name,
                    batch,
                    nbytes,
                    setting.timer(timers.graph(16, 5)),
                    trials,
                    [name],
                )
    if setting.is_gpu and setting.wants(name := "ordinary call", 1):
        trial = _trial(setting, "from_logits", KINDS[0], 1, True)
        yield Case("sampling", name, 1, 4 * VOCABULARY, timers.back_to_back(1000), [trial])
