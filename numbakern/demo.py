"""The built-in run's workloads, each with a plain NumPy check."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import numpy as np

import numbakern as nk
from numbakern.runtime.host.dispatch import context_on


class Demo(NamedTuple):
    title: str
    is_right: bool
    call: Callable[[], Any]
    #: What one call must read.
    nbytes: int


class Stage:
    """The device that demos run on."""

    def __init__(self, device: str) -> None:
        self.device, self.rng = device, np.random.default_rng(0)
        self._context: Any = context_on(device)

    def put(self, array: np.ndarray) -> Any:
        with self._context as context:
            return context.result(context.upload(array))

    def get(self, array: Any) -> np.ndarray:
        with self._context as context:
            return context.download(context.view("array", array))

    def microseconds(self, call: Callable[[], Any], repeats: int = 20) -> float:
        rounds = []
        for _ in range(7):
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            if self._context.is_gpu:
                with self._context as context:
                    context.wait()
            rounds.append((time.perf_counter() - start) / repeats * 1e6)
        return statistics.median(rounds)


def _sampling(stage: Stage) -> Demo:
    logits, draws = 3 * stage.rng.standard_normal((16, 128_512), np.float32), 2000
    call = functools.partial(
        nk.sample, stage.put(logits), temperature=0.8, top_k=50, top_p=0.9, seed=1
    )
    counts = np.bincount(stage.get(call(indices=[0] * draws)) + 1, minlength=1 + logits.shape[1])[
        1:
    ]
    best = np.argsort(-logits[0])[:50]
    weights = np.exp((logits[0, best] - logits[0].max()) / 0.8)
    kept = np.searchsorted(weights.cumsum(), 0.9 * weights.sum()) + 1
    expected, seen = draws * weights[:kept] / weights[:kept].sum(), counts[best[:kept]]
    is_right = seen.sum() == draws and (np.abs(seen - expected) < 5 * np.sqrt(expected)).all()
    return Demo(
        "sample: 16 x 128,512 logits, top-k 50, top-p 0.9", bool(is_right), call, logits.nbytes
    )


def _linear(qtype: str, scales: int, stage: Stage) -> Demo:
    """`scales` halves open a block. Random bytes could make them infinite."""
    rows, columns, ggml_type = 14336, 4096, gguf.GGMLQuantizationType[qtype]
    weights, size = gguf.GGML_QUANT_SIZES[ggml_type]
    blocks = stage.rng.integers(0, 256, (rows, columns // weights, size), np.uint8)
    blocks[..., : 2 * scales] = np.full(scales, 1e-3, np.float16).view(np.uint8)
    data, x = blocks.reshape(rows, -1), stage.rng.standard_normal(columns, np.float32)
    call = functools.partial(
        nk.quantized_linear, stage.put(x), nk.QuantizedMatrix(data, qtype).to(stage.device)
    )
    decoded = gguf.dequantize(data[::37].copy(), ggml_type)
    error = np.abs(stage.get(call())[::37] - (decoded * x).sum(axis=1))
    is_right = (error < 0.03 * np.linalg.norm(decoded, axis=1)).all()
    return Demo(
        f"quantized_linear: {qtype}, {columns} to {rows}, one token",
        bool(is_right),
        call,
        data.nbytes,
    )


def _cache(stage: Stage) -> Demo:
    bags, bag, rows = 1000, 50, 200_000
    table = nk.EmbeddingTable.from_float(stage.rng.standard_normal((rows, 128), np.float32), "int8")
    cache = nk.EmbeddingCache([table], device=stage.device, load_factor=0.2, on_bad_input="skip")
    indices = stage.rng.zipf(1.05, (bags, bag)) % rows
    call = functools.partial(
        cache.lookup, stage.put(indices.ravel()), stage.put(np.arange(bags + 1) * bag)
    )
    expected = table.to_float()[indices].sum(axis=1)
    is_right = all(np.allclose(stage.get(call()), expected, atol=1e-3) for _ in ("cold", "warm"))
    title = f"EmbeddingCache.lookup: {indices.size:,} INT8 rows of 128, repeated"
    return Demo(title, is_right, call, indices.size * table.data.shape[1])


DEMOS = (
    _sampling,
    functools.partial(_linear, "Q4_K", 2),
    functools.partial(_linear, "Q8_0", 1),
    _cache,
)
