"""A Llama-architecture model. Projections are `quantized_linear`; the rest is plain array code."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import numbakern as nk

#: A prompt goes through in pieces of this many tokens, which bounds attention's temporaries.
PIECE = 32


@dataclass
class Config:
    layers: int
    heads: int
    kv_heads: int
    context: int
    norm_epsilon: float
    #: Radians per position, for each pair of a head's values.
    frequencies: np.ndarray
    #: GGUF files rotate neighbouring values together; hub checkpoints, one from each half.
    rotates_neighbours: bool
    #: What the rotation multiplies queries and keys by.
    rotary_gain: float = 1.0


def array_module(device: str) -> Any:
    return np if device == "cpu" else importlib.import_module("cupy")


class Llama:
    """`weights` has GGUF's tensor names. The model remembers the tokens that it has been fed."""

    def __init__(self, config: Config, weights: dict[str, Any], device: str) -> None:
        self.config, self.weights = config, weights
        self.xp = array_module(device)
        self.head_size = 2 * len(config.frequencies)
        self.reset()

    def reset(self) -> None:
        self.length = 0
        shape = (2, self.config.layers, self.config.kv_heads, 0, self.head_size)
        self.keys, self.values = self.xp.empty(shape, np.float32)

    def feed(self, tokens: Sequence[int]) -> Any:
        """The logits of the token that follows."""
        for start in range(0, len(tokens), PIECE):
            x = self._layers(tokens[start : start + PIECE])
        return self._logits(x[-1])

    def feed_piece(self, tokens: Sequence[int]) -> Any:
        """The logits that follow each of up to `PIECE` tokens."""
        return self._logits(self._layers(tokens))

    def _logits(self, x: Any) -> Any:
        head = "output" if "output.weight" in self.weights else "token_embd"
        return self._project(self._normalize(x, "output_norm"), head)

    def _layers(self, tokens: Sequence[int]) -> Any:
        xp, positions = self.xp, np.arange(self.length, self.length + len(tokens))
        self._make_room(self.length + len(tokens))
        turns = xp.asarray(self._turns(positions[:, None, None]), np.complex64)
        mask = xp.asarray(
            np.where(np.arange(self.length) <= positions[:, None], 0, -np.inf), np.float32
        )
        x = nk.dequantize(self.weights["token_embd.weight"], list(tokens))
        for layer in range(self.config.layers):
            x += self._attend(self._normalize(x, f"blk.{layer}.attn_norm"), layer, turns, mask)
            x += self._feed_forward(self._normalize(x, f"blk.{layer}.ffn_norm"), layer)
        return x

    def _turns(self, positions: Any) -> np.ndarray:
        """Each pair's rotation, as a complex number."""
        return self.config.rotary_gain * np.exp(1j * positions * self.config.frequencies)

    def _make_room(self, length: int) -> None:
        if length > self.keys.shape[2]:
            padding = ((0, 0), (0, 0), (0, length + 256), (0, 0))
            self.keys, self.values = (
                self.xp.pad(self.keys, padding),
                self.xp.pad(self.values, padding),
            )
        self.length = length

    def _project(self, x: Any, name: str) -> Any:
        bias = self.weights.get(f"{name}.bias")
        return nk.quantized_linear(x, self.weights[f"{name}.weight"], bias)

    def _project_each(self, x: Any, *names: str) -> list[Any]:
        return [self._project(x, name) for name in names]

    def _normalize(self, x: Any, name: str) -> Any:
        mean_square = (x * x).sum(axis=-1, keepdims=True) / x.shape[-1]
        return (
            x
            / self.xp.sqrt(mean_square + self.config.norm_epsilon)
            * self.weights[f"{name}.weight"]
        )

    def _rotate(self, x: Any, turns: Any) -> Any:
        """Rotary positions. Pairs come out as neighbours, in queries and keys alike."""
        heads = x.reshape(len(x), -1, self.head_size)
        if not self.config.rotates_neighbours:
            heads = heads.reshape(len(x), -1, 2, self.head_size // 2).swapaxes(2, 3).copy()
        return (heads.view(np.complex64).reshape(len(x), -1, self.head_size // 2) * turns).view(
            np.float32
        )

    def _matmul(self, a: Any, b: Any) -> Any:
        """CuPy's own needs cuBLAS, which numbakern's extras do not install."""
        return a @ b if self.xp is np else (a[..., None] * b[..., None, :, :]).sum(axis=-2)

    def _attend(self, x: Any, layer: int, turns: Any, mask: Any) -> Any:
        count, kv_heads, name = len(x), self.config.kv_heads, f"blk.{layer}.attn"
        keys, values = self.keys[layer, :, : self.length], self.values[layer, :, : self.length]
        q, k, v = self._project_each(x, f"{name}_q", f"{name}_k", f"{name}_v")
        keys[:, -count:] = self._rotate(k, turns).swapaxes(0, 1)
        values[:, -count:] = v.reshape(count, kv_heads, -1).swapaxes(0, 1)
        queries = self._rotate(q, turns) * self.head_size**-0.5
        # [kv heads, heads that share one, tokens, head size]
        queries = queries.reshape(count, kv_heads, -1, self.head_size).transpose(1, 2, 0, 3)
        scores = self._matmul(queries, keys[:, None].swapaxes(2, 3)) + mask
        shares = self.xp.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = self._matmul(shares, values[:, None]) / shares.sum(axis=-1, keepdims=True)
        return self._project(mixed.transpose(2, 0, 1, 3).reshape(count, -1), f"{name}_output")

    def _feed_forward(self, x: Any, layer: int) -> Any:
        gate, up = self._project_each(x, f"blk.{layer}.ffn_gate", f"blk.{layer}.ffn_up")
        half_gate = gate / 2
        silu = half_gate * (1 + self.xp.tanh(half_gate))  # in a form that cannot overflow
        return self._project(silu * up, f"blk.{layer}.ffn_down")
