"""One task waiting for what others write.

Wait only for work that a running task has already claimed: tasks may also run one after another.
"""

from typing import Any

from llvmlite import ir
from numba import types

from numbakern.runtime.cpu.features import X86
from numbakern.runtime.language import Pointer, Typed, call_llvm, helper, i32, primitive


@primitive
def signal(counter: Any) -> Typed:
    """Add 1 to an int32. Whoever waits for it then sees this task's earlier writes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.atomic_rmw("add", args[0], ir.IntType(32)(1), "release")

    return types.none(counter), emit


@primitive
def _poll(counter: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if X86:
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
        return builder.load_atomic(args[0], "acquire", 4)

    return i32(counter), emit


@helper
def wait_for_signals(counter: Pointer[i32], count: i32) -> None:
    while _poll(counter) < count:
        pass
