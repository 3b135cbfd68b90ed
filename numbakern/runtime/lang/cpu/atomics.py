"""Threads that wait for each other, and calls to C.

A task may wait only for work that a running task has already claimed: tasks may also run in turn.
"""

import os
from typing import Any

from llvmlite import ir
from numba import types

from numbakern.runtime.lang.core import (
    Pointer,
    Typed,
    call_llvm,
    device_function,
    i64,
    intrinsic,
    intrinsic_of_arity,
)
from numbakern.runtime.lang.cpu.features import X86

_WORD = ir.IntType(64)
#: A waiting thread spins this often, which outlasts most tasks, before it yields its core.
_SPINS = 4096


def c_function(name: str, arity: int) -> Any:
    """A function of the C library or of Python's, whose arguments and result fit an int64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call_llvm(builder, name, _WORD, args)

    return intrinsic_of_arity(arity, lambda *kinds: (types.int64(*[i64] * arity), emit))


@intrinsic
def call_c(address: Any, arguments: Any) -> Typed:
    """Call the C function at an address with a tuple of int64. It gives an int, or nothing."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = [builder.extract_value(args[1], number) for number in range(len(arguments))]
        kind = ir.FunctionType(ir.IntType(32), [_WORD] * len(values))
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.int32(i64, types.UniTuple(i64, len(arguments))), emit


def _ordered(operation: str) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw(operation, args[0], args[1], "seq_cst")

    return intrinsic(lambda pointer, value: (pointer.dtype(pointer, pointer.dtype), emit))


#: As `atomic_add` and `atomic_exchange`. Whoever reads the result also sees the earlier writes.
ordered_add, ordered_exchange = _ordered("add"), _ordered("xchg")


@intrinsic
def ordered_load(pointer: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(args[0], "seq_cst", pointer.dtype.bitwidth // 8)

    return pointer.dtype(pointer), emit


@intrinsic
def pause() -> Typed:
    """Tell the processor that this is a spin loop."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if X86:
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.none(), emit


yield_core = c_function("SwitchToThread" if os.name == "nt" else "sched_yield", 0)


@device_function
def wait_until(counter: Pointer[Any], count: i64) -> None:
    spins = 0
    while ordered_load(counter) < count:
        spins += 1
        if spins < _SPINS:
            pause()
        else:  # the thread that we wait for may need this core
            yield_core()
