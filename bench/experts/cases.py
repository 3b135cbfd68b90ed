"""`moe` at real models' shapes, over more weights than a cache holds."""

from __future__ import annotations

import argparse
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

import numbakern as nk
from bench.experts.workload import MODELS, ROUTINGS, Layer, Model, Request
from bench.harness import limit, timers
from bench.harness.case import Calls, Case, Trial, require
from bench.harness.setting import Setting
from bench.linear.reference import relative_error
from bench.peers import humming
from bench.peers.ggml import Ggml, find_ggml
from bench.peers.ggml_experts import GgmlLayer
from bench.peers.torch_experts import HummingLayer, TorchLayer

_CPU_TOKENS, _GPU_TOKENS = (1, 16, 256), (1, 16, 64, 256, 2048)
_ROTATED_BYTES, _MOST_LAYERS, _GRAPH_LENGTH = 600e6, 2, 16
#: Short calls take turns with this many tokens' requests, so that they meet many experts.
_ROTATED_TOKENS, _MOST_REQUESTS = 64, 16
_TORCH = "torch, bfloat16 products"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--layer-gb",
        type=float,
        default=math.inf,
        metavar="GB",
        help="halve the experts and the tokens of a larger layer until it fits; "
        "the run holds a layer up to four times (default: no limit)",
    )


class _Contestants:
    """Each one's copies of a layer."""

    def __init__(self, setting: Setting, model: Model, ggml: Ggml | None) -> None:
        self._setting, self._layer = setting, Layer(model, np.random.default_rng(0))
        layer_bytes = model.experts * model.expert_bytes
        copies = range(min(math.ceil(_ROTATED_BYTES / layer_bytes), _MOST_LAYERS))
        self._ours = [self._make_ours() for _ in copies]
        self._peers: dict[str, list[Any]] = {
            f"ggml {ggml.version} {layout}": [GgmlLayer(ggml, self._layer, layout) for _ in copies]
            for layout in (ggml.layouts if ggml else ())
        }
        kinds: dict[str, Any] = {}
        if setting.is_gpu and setting.torch:
            kinds[_TORCH] = TorchLayer
            if name := humming.find_humming():
                kinds[f"{name}, 4-bit products"] = HummingLayer
        self._grouped = {
            name: [kind(setting.torch, self._layer, setting.device) for _ in copies]
            for name, kind in kinds.items()
        }
        self._to_read = setting.xp.ones(layer_bytes, np.uint8)

    def _make_ours(self) -> Callable[..., Any]:
        xp, stacks = self._setting.xp, self._layer.stacks
        weights = [nk.QuantizedExperts(stack.data(xp), stack.qtype) for stack in stacks]
        named = zip(("gate_bias", "up_bias", "down_bias"), stacks, strict=True)
        biases = {name: xp.asarray(stack.bias) for name, stack in named if stack.bias is not None}
        for stack in weights:
            nk.dequantize(stack[0], [0])  # repacks it, which frees the bytes

        def bind(request: Request) -> Callable[[], Any]:
            x, ids, factors = map(xp.asarray, request)
            options = {"activation": self._layer.model.activation, "out": xp.empty_like(x)}
            return functools.partial(nk.moe, x, *weights, ids, factors, **biases, **options)

        return bind

    def draw(self, tokens: int, routing: str) -> list[Request]:
        rng, dtype = np.random.default_rng(1), ml_dtypes.bfloat16 if self._setting.is_gpu else "f4"
        count = max(min(_ROTATED_TOKENS // tokens, _MOST_REQUESTS), len(self._ours))
        return [self._layer.draw(tokens, routing, dtype, rng) for _ in range(count)]

    def _readers(self, sizes: list[int]) -> Calls:
        """Each reads as many bytes as a request's experts have, and not the same as the last."""
        readers, start = [], 0
        for size in sizes:
            start = start if start + size <= len(self._to_read) else 0
            readers.append(limit.reader(self._to_read[start : start + size]))
            start += size
        return readers

    def trial(self, requests: list[Request], sizes: list[int]) -> Trial:
        def calls_of(copies: list[Any]) -> list[Any]:
            return [bind(request) for bind, request in zip(itertools.cycle(copies), requests)]

        ours = calls_of(self._ours)
        peers = {name: calls_of([c.call for c in copies]) for name, copies in self._peers.items()}
        checked = {"numbakern": ours, **peers}
        for name, copies in self._grouped.items():
            products, checked[name] = zip(*calls_of([c.call for c in copies]), strict=True)
            peers[name] = timers.in_torch_graph(self._setting.torch, products)

        def check() -> None:
            for number in {0, len(self._ours) - 1}:
                tokens = sorted({0, len(requests[number].x) - 1})
                expected = np.array([self._layer.expected(requests[number], t) for t in tokens])
                for name, calls in checked.items():
                    error = relative_error(
                        self._setting.to_numpy(calls[number]())[tokens], expected
                    )
                    # Each of Humming's three stacks adds its own rounding.
                    bound = 2 * humming.TOLERANCE if name.startswith("Humming") else 0.04
                    require(error < bound, f"{name} is off by {error:.3g} on a layer of experts")

        return Trial(ours, self._readers(sizes), check, peers)


def _shrunk(model: Model, most_gb: float) -> tuple[Model, int]:
    """With that many times fewer experts and tokens, each expert has the same work."""
    times = 1
    while model.experts * model.expert_bytes > 1e9 * most_gb and model.experts >= 2 * model.k:
        model, times = model._replace(experts=model.experts // 2), 2 * times
    return model, times


def cases(setting: Setting) -> Iterator[Case]:
    options, timer = setting.options, setting.timer(timers.graph(_GRAPH_LENGTH, 7))
    batches = options.batches or (_GPU_TOKENS if setting.is_gpu else _CPU_TOKENS)
    names = [name for name in MODELS if setting.wants(name, batches[0])]
    ggml = find_ggml(options.ggml, nk.get_num_threads()) if names and not setting.is_gpu else None
    for name in names:
        model, times = _shrunk(MODELS[name], options.layer_gb)
        contestants = _Contestants(setting, model, ggml)
        for routing, batch in itertools.product(ROUTINGS, batches):
            requests = contestants.draw(math.ceil(batch / times), routing)
            sizes = [len(np.unique(request.ids)) * model.expert_bytes for request in requests]
            title = name + f" / {times}" * (times > 1) + f", {routing}"
            trials = [contestants.trial(requests, sizes)]
            yield Case("experts", title, batch, sum(sizes) // len(sizes), timer, trials)
            trials.clear()
        del contestants  # gigabytes, which must go before the next model's come
