"""Loops for which the kernel, and not LLVM, decides whether they are unrolled.

``for i in unroll(n)`` makes `i` a constant in each copy. Left to its own cost model, LLVM keeps
long loops rolled. Register arrays then move to memory, and the shifts and masks of a weight format
are computed at run time.

``for i in span(start, stop, step)`` stays a bare 32-bit loop. `range` first works out a 64-bit
count, which on a GPU can take longer than a short loop's work.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model

from numbakern.runtime.lang.core import Typed, i32, i64, intrinsic
from numbakern.runtime.numba_compat import cgutils, lower_iternext


class _Loop(types.SimpleIteratorType):
    def __init__(self, index: Any, wish: str) -> None:
        self.wish = wish
        super().__init__(f"Loop({index}, {wish})", index)


class _Bounds(types.SimpleIterableType):
    """Unlike its iterator, it can be returned from a device function."""

    def __init__(self, loop: _Loop) -> None:
        super().__init__(f"Bounds({loop})", loop)


@register_model(_Loop)
class _LoopModel(models.StructModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        index = kind.yield_type
        fields = [("next", types.EphemeralPointer(index)), ("stop", index), ("step", index)]
        super().__init__(manager, kind, fields)


@register_model(_Bounds)
class _BoundsModel(models.StructModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        index = kind.iterator_type.yield_type
        super().__init__(manager, kind, [(name, index) for name in ("start", "stop", "step")])


@intrinsic
def unroll(count: Any) -> Typed:
    """Count from 0 up to `count`, which must be a constant once device functions are inlined."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.make_anonymous_struct(builder, [args[0].type(0), args[0], args[0].type(1)])

    return _Bounds(_Loop(i64, "full"))(i64), emit


@intrinsic
def span(start: Any, stop: Any, step: Any) -> Typed:
    """`step` is positive."""
    signature = _Bounds(_Loop(i32, "disable"))(i32, i32, i32)
    return signature, lambda c, builder, s, args: cgutils.make_anonymous_struct(builder, args)


@lower_builtin("getiter", _Bounds)
def _iterate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    start, stop, step = cgutils.unpack_tuple(builder, args[0], 3)
    state = context.make_helper(builder, signature.return_type)
    state.next, state.stop, state.step = cgutils.alloca_once_value(builder, start), stop, step
    return state._getvalue()


def _advance(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    state = context.make_helper(builder, signature.args[0], args[0])
    index = builder.load(state.next)

    def step() -> None:
        builder.store(builder.add(index, state.step), state.next)

    step()
    result.set_valid(builder.icmp_signed("<", index, state.stop))
    result.yield_(index)
    _mark_back_edges(builder, signature.args[0].wish, step)


@lower_builtin("iternext", _Loop)
def _lower_advance(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    # Not a stacked decorator: numba-cuda passes over a lowering whose module is Numba's own.
    return lower_iternext(_advance, context, builder, signature, args)


def _mark_back_edges(builder: Any, wish: str, step: Callable[[], None]) -> None:
    """LLVM reads the hint from the jumps back to this block, which Numba has yet to emit.

    A block with nothing but such a jump would be folded away with its hint, so each repeats `step`.
    """
    module, header = builder.module, builder.block
    hint = module.add_metadata([ir.MetaDataString(module, f"llvm.loop.unroll.{wish}")])
    loop = ir.values.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, hint)
    # After a long body, Python jumps back to an EXTENDED_ARG, which gets a block of its own.
    entrances = [header] + [
        block
        for block in builder.function.blocks
        if len(block.instructions) == 1 and list(block.instructions[0].operands) == [header]
    ]

    def marking(emit_jump: Any) -> Any:
        def emit_marked_jump(*operands: Any) -> Any:
            if not any(operand is block for operand in operands for block in entrances):
                return emit_jump(*operands)
            step()
            jump = emit_jump(*operands)
            jump.set_metadata("llvm.loop", loop)
            return jump

        return emit_marked_jump

    builder.branch, builder.cbranch = marking(builder.branch), marking(builder.cbranch)
