"""A layer of each type, over more copies of it than a cache holds."""

from __future__ import annotations

import argparse
import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import numbakern as nk
from bench.harness import limit, timers
from bench.harness.case import Calls, Case, Trial, require
from bench.harness.setting import Setting
from bench.linear import reference
from bench.peers import humming
from bench.peers.ggml import Backend, Ggml, find_cuda_ggml, find_ggml


class Shape(NamedTuple):
    inputs: int
    outputs: int

    def __str__(self) -> str:
        return f"{self.inputs}x{self.outputs}"


#: The shape of the recorded GPU times.
MAIN_SHAPE = Shape(16384, 5120)
SHAPE_SETS = {
    "main": [MAIN_SHAPE],
    "batches": [MAIN_SHAPE, Shape(4096, 14336), Shape(4096, 4096)],
    "8b": [Shape(4096, outputs) for outputs in (4096, 14336, 128256)],
    "example": [*(Shape(576, outputs) for outputs in (192, 576, 1536, 49152)), Shape(1536, 576)],
}
_OTHER_SHAPES_TYPES = ("f16", "q8_0", "q5_0", "q4_k")
_CPU_TOKENS, _GPU_TOKENS = (1, 16, 256), (1, 4, 8, 16, 64, 512)
_DTYPES = {"f16": "float16", "bf16": "bfloat16"}
_DISTINCT_ROWS, _GRAPH_LENGTH, _CHECKED_TOKENS = 256, 80, 512
_CPU_BYTES, _GPU_BYTES = 700e6, 200e6


def parse_shapes(text: str) -> list[Shape]:
    if text in SHAPE_SETS:
        return SHAPE_SETS[text]
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)):
        expected = f"one like 4096x14336, or one of {', '.join(SHAPE_SETS)}"
        raise argparse.ArgumentTypeError(f"{text!r} is no shape; expected {expected}")
    return [Shape(int(match[1]), int(match[2]))]


def _layer_count(setting: Setting, nbytes: int, tokens: int) -> int:
    if setting.is_gpu:
        return min(max(math.ceil(_GPU_BYTES / nbytes), 10), _GRAPH_LENGTH)
    # A batch is bound by arithmetic, so fewer layers do, and it takes far longer.
    return min(max(math.ceil(_CPU_BYTES / math.sqrt(tokens) / nbytes), 2), 500)


def _cpu_peers(ggml: Ggml, layers: list[np.ndarray], qtype: str, x: np.ndarray) -> dict[str, Calls]:
    peers = {}
    for layout in ggml.layouts:
        products = [ggml.product(w, reference.ggml_type(qtype), x, layout) for w in layers]
        if all(products):
            peers[f"ggml {ggml.version} {layout}"] = products
    return peers


def _gpu_peer(
    ggml: Backend, data: np.ndarray, layers: int, qtype: str, x: np.ndarray
) -> dict[str, Calls]:
    """Its calls serve the check. What is timed is the whole graph."""
    graph = ggml.products(data, reference.ggml_type(qtype), x, layers, _GRAPH_LENGTH)
    reads = [functools.partial(graph.read, number) for number in (0, _GRAPH_LENGTH - 1)]
    return {f"ggml {ggml.version} CUDA": timers.OwnGraph(reads, lambda _: graph.run)}


def _torch_peers(
    setting: Setting, qtype: str, distinct: np.ndarray, layers: list[Any], x: Any
) -> dict[str, Calls]:
    """cuBLAS for weights of x's dtype, and Humming for Q4_0."""
    is_same_type = _DTYPES.get(qtype) == x.dtype.name
    if not ((is_same_type or qtype == "q4_0") and x.itemsize == 2 and (torch := setting.torch)):
        return {}
    inputs = setting.to_torch(x)
    if is_same_type:
        name = f"cuBLAS in torch {torch.__version__.partition('+')[0]}"
        dense = [setting.to_torch(data).view(inputs.dtype) for data in layers]
        calls = [functools.partial(torch.nn.functional.linear, inputs, w) for w in dense]
    elif name := humming.find_humming():
        weights = torch.from_numpy(reference.decode(distinct, qtype)).to(inputs)
        weights = weights[torch.arange(len(layers[0])) % len(distinct)]
        calls = [functools.partial(humming.humming_layer(weights), inputs) for _ in layers]
    else:
        return {}
    return {name: timers.in_torch_graph(torch, calls)}


def _trial(
    setting: Setting, qtype: str, shape: Shape, tokens: int, dtype: Any, ggml: Backend | None
) -> Trial:
    xp, rng, rows = setting.xp, np.random.default_rng(0), np.arange(shape.outputs) % _DISTINCT_ROWS
    distinct = reference.random_weights(qtype, _DISTINCT_ROWS, shape.inputs, rng)
    x = rng.standard_normal((tokens, shape.inputs), np.float32).astype(dtype)
    data = xp.asarray(distinct)[xp.asarray(rows)]
    layers = [data.copy() for _ in range(_layer_count(setting, data.nbytes, tokens))]
    inputs, out = xp.asarray(x), xp.empty((tokens, shape.outputs), dtype)
    ours = [
        functools.partial(nk.quantized_linear, inputs, nk.QuantizedMatrix(w, qtype), out=out)
        for w in layers
    ]
    wide, peers = x.astype(np.float32), {}  # ggml's quantized products take nothing else
    if isinstance(ggml, Ggml):
        peers = _cpu_peers(ggml, layers, qtype, wide)
    elif ggml:
        peers = _gpu_peer(ggml, distinct[rows], len(layers), qtype, wide)
    if setting.is_gpu:
        peers |= _torch_peers(setting, qtype, distinct, layers, inputs)

    def check() -> None:
        some = np.unique(np.linspace(0, tokens - 1, _CHECKED_TOKENS, dtype=int))
        expected = reference.product(x[some], distinct, qtype)[:, rows]
        for name, calls in {"numbakern": ours, **peers}.items():
            for call in calls:
                out.fill(0)
                error = reference.relative_error(setting.to_numpy(call()[some]), expected)
                bound = humming.TOLERANCE if name.startswith("Humming") else 0.02
                require(error < bound, f"{name} is off by {error:.3g} on {qtype}")

    return Trial(ours, [limit.reader(w) for w in layers], check, peers)


def _jobs(setting: Setting) -> Iterator[tuple[str, Shape, int, Any]]:
    options = setting.options
    for shape in itertools.chain(*options.shapes):
        is_main = shape == MAIN_SHAPE
        for qtype in reference.QTYPES if is_main or options.cases else _OTHER_SHAPES_TYPES:
            if shape.inputs % reference.block_weights(qtype):
                continue
            usual = (_GPU_TOKENS if setting.is_gpu else _CPU_TOKENS) if is_main else (1, 16)
            for tokens in options.batches or usual:
                if setting.wants(qtype, tokens):
                    for dtype in options.activations if is_main else options.activations[:1]:
                        yield qtype, shape, tokens, np.dtype(getattr(ml_dtypes, dtype, dtype))


def cases(setting: Setting) -> Iterator[Case]:
    folder = setting.options.ggml
    ggml = find_cuda_ggml(folder) if setting.is_gpu else find_ggml(folder, nk.get_num_threads())
    timer = setting.timer(timers.graph(_GRAPH_LENGTH, 11, by_wall_clock=True))
    for qtype, shape, tokens, dtype in _jobs(setting):
        is_main = shape == MAIN_SHAPE
        name = qtype + f", {shape}" * (not is_main) + f", {dtype}" * (dtype != np.float32)
        nbytes = shape.outputs * reference.row_bytes(qtype, shape.inputs)
        trials = [_trial(setting, qtype, shape, tokens, dtype, ggml)]
        has_marlin = qtype == "q4_0" and dtype.itemsize == 2
        recorded_as = [f"q4_0 {shape} 16-bit"] if has_marlin else [qtype] * is_main
        yield Case("linear", name, tokens, nbytes, timer, trials, recorded_as)
        trials.clear()  # gigabytes, which must not outlast the case
