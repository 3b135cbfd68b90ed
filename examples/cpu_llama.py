"""`Llama` with a quicker way through one token on the CPU, where each call's cost adds up.

A layer is four products and four compiled steps, in buffers that every layer shares. Prompts take
`Llama`'s array code, whose costs many tokens share.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from cpu_steps import add_and_normalize, attention_for, swiglu
from llama import Config, Llama

import numbakern as nk


class Product(NamedTuple):
    matrix: nk.QuantizedMatrix
    bias: np.ndarray | None
    #: Where one token's result goes.
    out: np.ndarray


class Layer(NamedTuple):
    attention_norm: np.ndarray
    qkv: list[Product]
    attention_output: list[Product]
    feed_forward_norm: np.ndarray
    gate_and_up: list[Product]
    down: list[Product]


def _multiply(x: np.ndarray, products: list[Product]) -> None:
    for matrix, bias, out in products:
        nk.quantized_linear(x, matrix, bias, out=out)


def _stacked(matrices: Sequence[nk.QuantizedMatrix]) -> nk.QuantizedMatrix:
    if len(matrices) == 1:
        return matrices[0]
    return nk.QuantizedMatrix(np.concatenate([w.to_ggml() for w in matrices]), matrices[0].qtype)


class CpuLlama(Llama):
    """Matrices that get merged are taken out of `weights`, so that each is stored once."""

    def __init__(self, config: Config, weights: dict[str, Any]) -> None:
        super().__init__(config, weights, "cpu")
        self._width = weights["token_embd.weight"].shape[1]
        hidden = weights["blk.0.ffn_down.weight"].shape[1]
        self._normalized, self._change = np.empty((2, self._width), np.float32)
        self._qkv = np.empty((config.heads + 2 * config.kv_heads) * self.head_size, np.float32)
        self._mixed = np.empty(config.heads * self.head_size, np.float32)
        self._gate_and_up = np.empty(2 * hidden, np.float32)
        self._activated = np.empty(hidden, np.float32)
        group, spare = divmod(config.heads, config.kv_heads)
        if spare:
            raise ValueError(
                f"the model has {config.heads} heads; expected a multiple of {config.kv_heads}"
            )
        self._attend_once = attention_for(group, self.head_size, config.rotates_neighbours)
        #: By the names of projections that share an input: their products, and each one's columns.
        self._merged: dict[tuple[str, ...], tuple[list[Product], list[slice]]] = {}
        self._plan = [self._plan_layer(f"blk.{layer}") for layer in range(config.layers)]

    def _plan_layer(self, name: str) -> Layer:
        return Layer(
            self._norm_weight(f"{name}.attn_norm"),
            self._merge(self._qkv, f"{name}.attn_q", f"{name}.attn_k", f"{name}.attn_v"),
            self._merge(self._change, f"{name}.attn_output"),
            self._norm_weight(f"{name}.ffn_norm"),
            self._merge(self._gate_and_up, f"{name}.ffn_gate", f"{name}.ffn_up"),
            self._merge(self._change, f"{name}.ffn_down"),
        )

    def _norm_weight(self, name: str) -> np.ndarray:
        weight = np.array(self.weights[f"{name}.weight"], np.float32)
        # Compiled loops do not check their bounds.
        if weight.shape != (self._width,):
            raise ValueError(f"{name} has shape {weight.shape}; expected ({self._width},)")
        return weight

    def _merge(self, out: np.ndarray, *names: str) -> list[Product]:
        """Products that fill `out` with the projections in turn. Neighbours of a type are one."""
        take = self.weights.pop if len(names) > 1 else self.weights.get
        parts = [(take(f"{name}.weight"), self.weights.get(f"{name}.bias")) for name in names]
        edges = [0, *itertools.accumulate(matrix.shape[0] for matrix, _ in parts)]
        if edges[-1] != len(out):
            raise ValueError(f"{', '.join(names)}: {edges[-1]} rows in all; expected {len(out)}")
        products, start = [], 0
        for _, alike in itertools.groupby(parts, lambda part: (part[0].qtype, part[1] is None)):
            matrices, biases = zip(*alike, strict=True)
            matrix, bias = _stacked(matrices), None if biases[0] is None else np.concatenate(biases)
            products.append(Product(matrix, bias, out[start : start + matrix.shape[0]]))
            start += matrix.shape[0]
        self._merged[names] = products, [slice(*pair) for pair in itertools.pairwise(edges)]
        return products

    def _project_each(self, x: Any, *names: str) -> list[Any]:
        products, columns = self._merged[names]
        results = [nk.quantized_linear(x, matrix, bias) for matrix, bias, _ in products]
        joined = results[0] if len(results) == 1 else np.concatenate(results, axis=1)
        return [joined[:, each] for each in columns]

    def _layers(self, tokens: Sequence[int]) -> Any:
        if len(tokens) != 1:
            return super()._layers(tokens)
        turns = self._turns(self.length).astype(np.complex64)
        self._make_room(self.length + 1)
        x = nk.dequantize(self.weights["token_embd.weight"], list(tokens))[0]
        normalized, change, epsilon = self._normalized, self._change, self.config.norm_epsilon
        change.fill(0)
        for layer, keys, values in zip(self._plan, self.keys, self.values, strict=True):
            add_and_normalize(x, change, layer.attention_norm, epsilon, normalized)
            _multiply(normalized, layer.qkv)
            self._attend_once(self._qkv, turns, keys, values, self.length, self._mixed)
            _multiply(self._mixed, layer.attention_output)
            add_and_normalize(x, change, layer.feed_forward_norm, epsilon, normalized)
            _multiply(normalized, layer.gate_and_up)
            swiglu(self._gate_and_up, self._activated)
            _multiply(self._activated, layer.down)
        return (x + change)[None]
