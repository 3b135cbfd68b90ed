"""A layer of 16,384 inputs and 5,120 outputs, over more copies of it than any cache holds."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import numbakern as nk
from bench import limit, timers
from bench.ggml import Ggml, find_ggml
from bench.harness import Calls, Case, Trial, require
from bench.setting import Setting
from tests.linear import reference

ROWS, COLUMNS, DISTINCT_ROWS = 5120, 16384, 256
GPU_LAYERS, CPU_BYTES = 10, 700e6


def _trial(
    setting: Setting, qtype: str, distinct: np.ndarray, tokens: int, ggml: Ggml | None
) -> Trial:
    xp, copies = setting.xp, ROWS // DISTINCT_ROWS
    x = np.random.default_rng(1).standard_normal((tokens, COLUMNS), np.float32)
    data = xp.tile(xp.asarray(distinct), (copies, 1))
    layers = [
        data.copy()
        for _ in range(GPU_LAYERS if setting.is_gpu else int(CPU_BYTES // data.nbytes) + 1)
    ]
    inputs, out = xp.asarray(x), xp.empty((tokens, ROWS), np.float32)
    ours = [
        functools.partial(nk.quantized_linear, inputs, nk.QuantizedMatrix(w, qtype), out=out)
        for w in layers
    ]
    peers: dict[str, Calls] = {}
    for layout in ggml.layouts if ggml else ():
        products = [ggml.product(w, reference.ggml_type(qtype), x, layout) for w in layers]
        if all(products):
            peers[f"ggml {ggml.version} {layout}"] = products

    def check() -> None:
        expected = np.tile(reference.product(x, distinct, qtype), copies)
        for name, calls in {"numbakern": ours, **peers}.items():
            for call in calls:
                out.fill(np.nan)
                error = reference.relative_error(setting.to_numpy(call()), expected)
                require(error < 0.02, f"{name} is off by {error:.3g} on {qtype}")

    return Trial(ours, [limit.reader(w) for w in layers], check, peers)


def cases(setting: Setting) -> Iterator[Case]:
    ggml: Any = None if setting.is_gpu else find_ggml(setting.options.ggml, nk.get_num_threads())
    timer = setting.timer(timers.graph(80, 11, by_wall_clock=True))
    for qtype in reference.QTYPES:
        for tokens in (1, 4, 16) if qtype in reference.QUANTIZED else (1,):
            if setting.wants(qtype, tokens):
                distinct = reference.random_weights(
                    qtype, DISTINCT_ROWS, COLUMNS, np.random.default_rng(0)
                )
                trials = [_trial(setting, qtype, distinct, tokens, ggml)]
                yield Case(
                    "linear", qtype, tokens, ROWS * distinct.shape[1], timer, trials, [qtype]
                )
                trials.clear()  # gigabytes, which must not outlast the case
