"""A layer of experts in ggml on the CPU, as the graph that llama.cpp builds around `mul_mat_id`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from bench.experts.workload import Layer, Request, Stack
from bench.linear.reference import ggml_type
from bench.peers.ggml import Ggml

_F32, _I32 = 0, 26
#: The arguments that follow the context. Each gives a tensor.
_OPERATIONS: dict[str, tuple[Any, ...]] = {
    "new_tensor_3d": (c_int, c_int64, c_int64, c_int64),
    "view_2d": (c_void_p, c_int64, c_int64, c_size_t, c_size_t),
    "swiglu_oai": (c_void_p, c_void_p, c_float, c_float),
    **dict.fromkeys(("mul_mat_id", "add_id"), (c_void_p,) * 3),
    **dict.fromkeys(("swiglu_split", "mul", "add"), (c_void_p,) * 2),
}


class GgmlLayer:
    """As in llama.cpp, a stack has `layout` if that has a kernel for it, and else the plain one."""

    def __init__(self, ggml: Ggml, layer: Layer, layout: str) -> None:
        self._ggml, self._base, self._model = ggml, ggml.base, layer.model
        for name, arguments in _OPERATIONS.items():
            function = getattr(self._base, f"ggml_{name}")
            function.restype, function.argtypes = c_void_p, (c_void_p, *arguments)
        kinds = ggml.layouts[layout], ggml.plain_layout
        self._stacks = [
            self._store(stack, kinds[0]) or self._store(stack, kinds[1]) for stack in layer.stacks
        ]

    def _store(self, stack: Stack, layout: int) -> tuple[int, int | None] | None:
        ggml, base, bias = self._ggml, self._base, None
        stored, other = ggml.new_context(), ggml.new_context()
        weights = base.ggml_new_tensor_3d(stored, ggml_type(stack.qtype), *stack.shape[::-1])
        x = base.ggml_new_tensor_3d(other, _F32, stack.shape[2], 1, 1)
        product = base.ggml_mul_mat_id(
            other, weights, x, base.ggml_new_tensor_2d(other, _I32, 1, 1)
        )
        if stack.bias is not None:
            bias = base.ggml_new_tensor_2d(other, _F32, *stack.bias.shape[::-1])
        ggml.allocate(stored, layout, self)
        ggml.allocate(other, ggml.plain_layout, self)
        if not ggml.supports(product):
            return None
        ggml.write(weights, stack.data())
        if bias:
            ggml.write(bias, stack.bias)
        return weights, bias

    def call(self, request: Request) -> Callable[[], np.ndarray]:
        ggml, base, (tokens, k), hidden = (
            self._ggml,
            self._base,
            request.ids.shape,
            self._model.hidden,
        )
        context = ggml.new_context()
        x = base.ggml_new_tensor_3d(context, _F32, hidden, 1, tokens)
        ids = base.ggml_new_tensor_2d(context, _I32, k, tokens)
        weights = base.ggml_new_tensor_3d(context, _F32, 1, k, tokens)

        def product(stack: Any, inputs: int) -> int:
            y = base.ggml_mul_mat_id(context, stack[0], inputs, ids)
            return base.ggml_add_id(context, y, stack[1], ids) if stack[1] else y

        gate, up = (product(stack, x) for stack in self._stacks[:2])
        if self._model.activation == "silu":
            gated = base.ggml_swiglu_split(context, gate, up)
        else:
            gated = base.ggml_swiglu_oai(context, gate, up, 1.702, 7)
        terms, row_bytes = (
            base.ggml_mul(context, product(self._stacks[2], gated), weights),
            4 * hidden,
        )
        total, *others = (
            base.ggml_view_2d(context, terms, hidden, tokens, k * row_bytes, choice * row_bytes)
            for choice in range(k)
        )
        for term in others:
            total = base.ggml_add(context, total, term)
        graph = base.ggml_new_graph(context)
        base.ggml_build_forward_expand(graph, total)

        def run() -> np.ndarray:
            self._ggml.compute(graph)
            return result

        ggml.allocate(context, ggml.plain_layout, run)
        for tensor, values in zip((x, ids, weights), request, strict=True):
            ggml.write(tensor, values)
        pointer = ctypes.cast(base.ggml_get_data(total), ctypes.POINTER(c_float))
        result = np.ctypeslib.as_array(pointer, (tokens, hidden))
        return run
