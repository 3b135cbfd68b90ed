"""``for i in unroll(n)``: a loop that LLVM must unroll, so that `i` is a constant in each copy.

Left to its own cost model, LLVM keeps long loops rolled. Register arrays then move to memory, and
the shifts and masks of a weight format are computed at run time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import lower_builtin, models, register_model

from numbakern.runtime.language import Typed, i64, primitive


class _UnrolledRange(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("UnrolledRange", i64)


@register_model(_UnrolledRange)
class _UnrolledRangeModel(models.StructModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, [("next", types.EphemeralPointer(i64)), ("stop", i64)])


@primitive
def unroll(count: Any) -> Typed:
    """Count from 0 up to `count`, which must be a constant once helpers are inlined."""
    result = _UnrolledRange()

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        state = context.make_helper(builder, result)
        state.next, state.stop = cgutils.alloca_once_value(builder, args[0].type(0)), args[0]
        return state._getvalue()

    return result(i64), emit


@lower_builtin("getiter", _UnrolledRange)
def _iterate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return args[0]


def _advance(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    state = context.make_helper(builder, signature.args[0], args[0])
    index = builder.load(state.next)

    def step() -> None:
        builder.store(builder.add(index, index.type(1)), state.next)

    step()
    result.set_valid(builder.icmp_signed("<", index, state.stop))
    result.yield_(index)
    _mark_back_edges(builder, step)


@lower_builtin("iternext", _UnrolledRange)
def _lower_advance(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    # Not a stacked decorator: numba-cuda passes over a lowering whose module is Numba's own.
    return iternext_impl(RefType.UNTRACKED)(_advance)(context, builder, signature, args)


def _mark_back_edges(builder: Any, step: Callable[[], None]) -> None:
    """LLVM reads the hint from the jumps back to this block, which Numba has yet to emit.

    A block with nothing but such a jump would be folded away with its hint, so each repeats `step`.
    """
    module, header = builder.module, builder.block
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.full")])
    loop = ir.values.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, hint)

    def marking(emit_jump: Any) -> Any:
        def emit_marked_jump(*operands: Any) -> Any:
            if not any(operand is header for operand in operands):
                return emit_jump(*operands)
            step()
            jump = emit_jump(*operands)
            jump.set_metadata("llvm.loop", loop)
            return jump

        return emit_marked_jump

    builder.branch, builder.cbranch = marking(builder.branch), marking(builder.cbranch)
