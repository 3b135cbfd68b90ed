"""A layer of experts as two grouped products: torch's in bfloat16, or Humming's in four bits."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from bench.experts.workload import Layer, Request, activate
from bench.peers import humming


class TorchLayer:
    def __init__(self, torch: Any, layer: Layer, device: str) -> None:
        self._torch, self._device, self._model = torch, device, layer.model
        gate, up, down = (self._floats(s.decoded)[torch.from_numpy(s.rows)] for s in layer.stacks)
        self._stacks = self._prepare(torch.cat([gate, up], dim=1)), self._prepare(down)
        self._biases = None
        if layer.model.has_biases:
            of_gate, of_up, of_down = (stack.bias for stack in layer.stacks)
            self._biases = self._floats(np.hstack([of_gate, of_up])), self._floats(of_down)

    def _prepare(self, stack: Any) -> Any:
        return stack.mT

    def _multiplier(self, starts: Any) -> Callable[[Any, Any], Any]:
        ends, grouped_mm = starts[1:].int(), self._torch.nn.functional.grouped_mm
        return lambda stack, inputs: grouped_mm(inputs, stack, offs=ends)

    def _floats(self, values: np.ndarray) -> Any:
        return self._torch.from_numpy(values.astype("f4")).to(self._device, self._torch.bfloat16)

    def call(self, request: Request) -> tuple[Callable[[], Any], Callable[[], Any]]:
        """A call of the two products alone, and one that makes the layer's result from them.

        Sorting, gathering, biases, the activation function and the sum are not in the first.
        """
        torch, (tokens, k) = self._torch, request.ids.shape
        ids, order = torch.from_numpy(request.ids).to(self._device).flatten().long().sort()
        starts = torch.bincount(ids + 1, minlength=self._model.experts + 1).cumsum(0)
        multiply = self._multiplier(starts)

        def product(number: int, inputs: Any) -> Any:
            return multiply(self._stacks[number], inputs)

        def biased(number: int, results: Any) -> Any:
            return results + self._biases[number][ids] if self._biases else results

        x = self._floats(request.x)[order // k]
        gate, up = biased(0, product(0, x)).float().chunk(2, dim=1)
        gated = activate(torch, self._model.activation, gate, up).bfloat16()

        def products() -> Any:
            product(0, x)
            return product(1, gated)

        def result() -> Any:
            terms = biased(1, products())[order.argsort()].float().view(tokens, k, -1)
            return (terms * self._floats(request.weights)[..., None]).sum(dim=1)

        return products, result


class HummingLayer(TorchLayer):
    def _prepare(self, stack: Any) -> Any:
        return humming.humming_layer(stack)

    def _multiplier(self, starts: Any) -> Callable[[Any, Any], Any]:
        return functools.partial(humming.grouped_product, starts=starts)
