"""A layer of experts as torch's two grouped products, with weights in bfloat16."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from bench.experts.workload import Layer, Request, activate


class TorchLayer:
    def __init__(self, torch: Any, layer: Layer, device: str) -> None:
        self._torch, self._device, self._model = torch, device, layer.model
        gate, up, down = (self._floats(s.decoded)[torch.from_numpy(s.rows)] for s in layer.stacks)
        self._stacks = torch.cat([gate, up], dim=1).mT, down.mT
        self._biases = None
        if layer.model.has_biases:
            of_gate, of_up, of_down = (stack.bias for stack in layer.stacks)
            self._biases = self._floats(np.hstack([of_gate, of_up])), self._floats(of_down)

    def _floats(self, values: np.ndarray) -> Any:
        return self._torch.from_numpy(values.astype("f4")).to(self._device, self._torch.bfloat16)

    def call(self, request: Request) -> tuple[Callable[[], Any], Callable[[], Any]]:
        """A call of the two products alone, and one that makes the layer's result from them.

        Sorting, gathering, biases, the activation function and the sum are not in the first.
        """
        torch, (tokens, k) = self._torch, request.ids.shape
        ids, order = torch.from_numpy(request.ids).to(self._device).flatten().long().sort()
        ends = torch.bincount(ids, minlength=self._model.experts).cumsum(0).int()

        def product(number: int, inputs: Any) -> Any:
            return torch.nn.functional.grouped_mm(inputs, self._stacks[number], offs=ends)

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
