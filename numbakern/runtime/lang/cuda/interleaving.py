"""Indexing one of several sequences of words that take turns in memory."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from numbakern.runtime.lang.core import Typed, i64, intrinsic, u32


class _Interleaved(types.Type):
    def __init__(self, run: int, stride: int) -> None:
        self.run, self.stride = run, stride
        super().__init__(f"Interleaved({run}, {stride})")


@register_model(_Interleaved)
class _InterleavedModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.IntType(32).as_pointer())


def interleaver(run: int, stride: int) -> Any:
    """Make ``view(pointer)``, which reads `run` words in every `stride` as if dense."""

    def view(pointer: Any) -> Typed:
        return _Interleaved(run, stride)(pointer), lambda context, builder, signature, args: args[0]

    return intrinsic(view)


@type_callable(operator.getitem)
def _type_read(context: Any) -> Any:
    return lambda a, b: (
        u32 if isinstance(a, _Interleaved) and isinstance(b, types.Integer) else None
    )


@lower_builtin(operator.getitem, _Interleaved, types.Integer)
def _lower_read(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind, index = signature.args[0], context.cast(builder, args[1], signature.args[1], i64)
    run, stride = index.type(kind.run), index.type(kind.stride)
    start = builder.gep(args[0], [builder.mul(builder.udiv(index, run), stride)])
    return builder.load(builder.gep(start, [builder.urem(index, run)]))
