"""Indexing one of several sequences of words that take turns in memory."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from numbakern.runtime.lang.core import Typed, i64, intrinsic, u32
from numbakern.runtime.numba_compat import cgutils


class _Interleaved(types.Type):
    def __init__(self, sequences: int, run: int, length: int) -> None:
        self.sequences, self.run, self.length = sequences, run, length
        super().__init__(f"Interleaved({sequences}, {run}, {length})")


@register_model(_Interleaved)
class _InterleavedModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        fields = ir.IntType(32).as_pointer(), ir.IntType(64)
        super().__init__(manager, kind, ir.LiteralStructType(fields))


def interleaver(sequences: int, run: int, length: int) -> Any:
    """Make ``view(pointer, number)``, which reads that one of the `sequences` as if it were dense.

    They take turns with `run` words, and with single words at an end that does not fill a run.
    """

    def view(pointer: Any, number: Any) -> Typed:
        kind = _Interleaved(sequences, run, length)
        return kind(pointer, i64), lambda c, builder, s, args: cgutils.pack_struct(builder, args)

    return intrinsic(view)


@type_callable(operator.getitem)
def _type_read(context: Any) -> Any:
    return lambda a, b: (
        u32 if isinstance(a, _Interleaved) and isinstance(b, types.Integer) else None
    )


@lower_builtin(operator.getitem, _Interleaved, types.Integer)
def _lower_read(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Constant parts of an index stay apart from the rest, so that they end up in the load."""
    kind, index = signature.args[0], context.cast(builder, args[1], signature.args[1], i64)
    start, number = cgutils.unpack_tuple(builder, args[0], 2)
    sequences, run = index.type(kind.sequences), index.type(kind.run)
    runs_before = builder.mul(builder.udiv(index, run), index.type(kind.sequences * kind.run))
    word = builder.gep(start, [builder.mul(number, run)])
    word = builder.gep(builder.gep(word, [runs_before]), [builder.urem(index, run)])
    if rest := kind.length % kind.run:
        single = builder.gep(builder.gep(start, [number]), [builder.mul(index, sequences)])
        is_in_run = builder.icmp_unsigned("<", index, index.type(kind.length - rest))
        word = builder.select(is_in_run, word, single)
    return builder.load(word)
