"""The glue between Python, Numba's thread pool and a compiled task function.

One `prange` loop serves every kernel and reaches it by address. A loop for each kernel would
cost seconds of compilation apiece, and a second copy for the serial case.
"""

from typing import Any

from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import NativeValue, unbox

from numbakern.runtime.language import (
    PointerType,
    Typed,
    address_of,
    atomic_add,
    cast,
    i64,
    local_array,
    primitive,
)

_WORD = ir.IntType(64)
#: ``void run(frame, task)``, where the frame holds the task function and its arguments.
_RUNNER = ir.FunctionType(ir.VoidType(), [_WORD, _WORD])
_one_counter = local_array(i64, 1)


@unbox(PointerType)
def _unbox_pointer(kind: Any, value: Any, c: Any) -> NativeValue:
    """Take a Python int as an address, and anything else as a NumPy array."""
    builder, address = c.builder, cgutils.alloca_once(c.builder, _WORD)
    is_int = builder.icmp_unsigned(
        "==", c.pyapi.get_type(value), c.pyapi.get_c_object("PyLong_Type")
    )
    with builder.if_else(is_int) as (as_int, as_array):
        with as_int:
            builder.store(c.pyapi.long_as_longlong(value), address)
        with as_array:
            # NumPy's ABI puts the data pointer first. Asking through Python costs a microsecond.
            field = cgutils.pointer_add(builder, value, object.__basicsize__, _WORD.as_pointer())
            builder.store(builder.load(field), address)
    return NativeValue(builder.inttoptr(builder.load(address), c.context.get_value_type(kind)))


def _call_compiled(context: Any, builder: Any, address: Any, kinds: Any, values: Any) -> None:
    signature = context.call_conv.get_function_type(types.none, kinds)
    function = builder.inttoptr(address, signature.as_pointer())
    context.call_conv.call_function(builder, function, types.none, kinds, values)


@primitive
def _bind(function: Any, arguments: Any) -> Typed:
    """Store a task function and its arguments on the stack; give a runner and that frame."""
    result = types.UniTuple(i64, 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        frame = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, args))
        runner = ir.Function(builder.module, _RUNNER, f"{builder.function.name}.run")
        runner.linkage = "internal"
        inner = ir.IRBuilder(runner.append_basic_block())
        stored = inner.load(inner.inttoptr(runner.args[0], frame.type))
        address, packed = cgutils.unpack_tuple(inner, stored, 2)
        values = [runner.args[1], *cgutils.unpack_tuple(inner, packed, len(arguments))]
        _call_compiled(context, inner, address, (i64, *arguments), values)
        inner.ret_void()
        addresses = [builder.ptrtoint(pointer, _WORD) for pointer in (runner, frame)]
        return context.make_tuple(builder, result, addresses)

    return result(i64, arguments), emit


@primitive
def _run_task(runner: Any, frame: Any, task: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], _RUNNER.as_pointer()), args[1:])

    return types.none(i64, i64, i64), emit


@primitive
def _call_pool(pool: Any, arguments: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[1])
        _call_compiled(context, builder, args[0], tuple(arguments), values)

    return types.none(i64, arguments), emit


def share_tasks(runner: i64, frame: i64, tasks: i64, threads: i64, next_task: i64) -> None:
    """Threads take tasks from one counter, so that uneven tasks and busy cores even out."""
    for _ in prange(threads):
        while True:
            task = atomic_add(cast(next_task, i64), 1)
            if task >= tasks:
                break
            _run_task(runner, frame, task)


def enter(pool: i64, function: i64, tasks: i64, threads: i64, arguments: tuple[Any, ...]) -> None:
    """What Python calls. `pool` is the address of `share_tasks`, needed for several threads."""
    runner, frame = _bind(function, arguments)
    if threads == 1:
        for task in range(tasks):
            _run_task(runner, frame, task)
    else:
        next_task = _one_counter()
        next_task[0] = 0
        _call_pool(pool, (runner, frame, tasks, threads, address_of(next_task)))
