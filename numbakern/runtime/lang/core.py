"""The vocabulary that kernels on both devices share: scalar types, pointers and device functions.

Kernels see raw pointers instead of arrays, so that read-only, mapped and borrowed memory all use
one compiled form. Nothing here checks bounds: the public functions do that before a launch.

Numba widens integer arithmetic to 64 bits and treats a float literal as float64. Kernels therefore
wrap literals (``f32(0)``) and narrow a result where wrapping matters (``u32(a + b)``).
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from llvmlite import ir
from numba import extending, types
from numba.extending import (
    lower_builtin,
    models,
    overload,
    register_model,
    type_callable,
)

from numbakern.runtime import numba_compat
from numbakern.runtime.numba_compat import cgutils

if TYPE_CHECKING:
    u8 = int
    i8 = int
    u16 = int
    u32 = int
    i32 = int
    u64 = int
    i64 = int
    f32 = float
else:
    u8, i8, u16 = types.uint8, types.int8, types.uint16
    u32, i32, u64, i64 = types.uint32, types.int32, types.uint64, types.int64
    f32 = types.float32

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])
#: A scalar on the GPU and a vector of such scalars on the CPU.
Lanes = Any
#: What the typing function of an intrinsic returns: a signature and the code that emits it.
Typed = tuple[Any, Callable[..., Any]]


class PointerType(types.CPointer):
    """Numba's type for `Pointer`."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"Pointer[{dtype}]"


register_model(PointerType)(models.PointerModel)

if TYPE_CHECKING:

    class Pointer(Generic[T]):
        def __getitem__(self, index: int) -> T: ...
        def __setitem__(self, index: int, value: T) -> None: ...
        def __add__(self, count: int) -> Pointer[T]: ...

else:

    class Pointer:
        """``Pointer[f32]`` is indexed and advanced as in C. A launch passes an array for it."""

        def __class_getitem__(cls, dtype: Any) -> Any:
            return PointerType(dtype) if isinstance(dtype, types.Type) else cls


@type_callable(operator.add)
def _type_advance(context: Any) -> Callable[[Any, Any], Any]:
    return lambda a, b: a if isinstance(a, PointerType) and isinstance(b, types.Integer) else None


@lower_builtin(operator.add, PointerType, types.Integer)
def _lower_advance(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    count = context.cast(builder, args[1], signature.args[1], i64)
    return builder.gep(args[0], [count])  # not "inbounds": prefetches step past the end


def device_function(function: Function, on_gpu: Callable[..., Any] | None = None) -> Function:
    """Let kernels on either device call a plain function. It is always inlined.

    A GPU runs `on_gpu` in its place, if that is given.
    """

    def implemented_by(body: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: body

    cpu_options = numba_compat.device_function_options()
    for target, options, body in (("cpu", cpu_options, function), ("cuda", {}, on_gpu or function)):
        options = {"forceinline": True, "fastmath": False, **options}
        overload(function, target=target, jit_options=options, strict=False)(implemented_by(body))
    return function


def intrinsic(typer: Callable[..., Typed | None]) -> Any:
    """Define an operation by the LLVM IR that it emits. `typer` gets the arguments' types."""
    return intrinsic_of_arity(len(inspect.signature(typer).parameters), typer)


def intrinsic_of_arity(arity: int, typer: Callable[..., Typed | None]) -> Any:
    """`intrinsic`, for a `typer` that takes ``*args``."""
    return _as_intrinsic(typer.__name__, arity, lambda context, *args: typer(*args))


def _as_intrinsic(name: str, arity: int, typer: Any) -> Any:
    names = ["context", *(f"operand{i}" for i in range(arity))]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    typer.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    typer.__name__ = name
    return extending.intrinsic(typer)


def per_device(name: str, arity: int) -> Any:
    """Declare an intrinsic that each back end defines, with ``@declared.on("cpu")``."""
    typers: dict[str, Callable[..., Typed]] = {}

    def typer(context: Any, *args: Any) -> Typed:
        return typers["cuda" if numba_compat.is_cuda_context(context) else "cpu"](*args)

    declared = _as_intrinsic(name, arity, typer)
    declared.on = lambda device: lambda definition: typers.setdefault(device, definition)
    return declared


def call_llvm(builder: Any, name: str, result: Any, args: Sequence[Any] = ()) -> Any:
    """Emit a call to the LLVM intrinsic `name`."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def ceil_div(count: Any, size: Any) -> Any:
    """For a count that is not negative. It serves both Python and kernels."""
    return (count + (size - 1)) // size


device_function(ceil_div)


@intrinsic
def cast(pointer: Any, dtype: Any) -> Typed:
    """View a pointer, or an integer address, as a pointer to `dtype`."""
    result = PointerType(dtype.instance_type)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        convert = builder.inttoptr if isinstance(pointer, types.Integer) else builder.bitcast
        return convert(args[0], context.get_value_type(result))

    return result(pointer, dtype), emit


@intrinsic
def address_of(pointer: Any) -> Typed:
    """The address as an integer: 0 for an array that the caller left out."""
    return i64(pointer), lambda c, builder, s, args: builder.ptrtoint(args[0], ir.IntType(64))


def constant_words(builder: Any, words: Sequence[int], space: int = 0) -> Any:
    """Emit a pointer to `words`, which are kept with the code in the address space `space`."""
    name = f"numbakern_words_{abs(hash(tuple(words)))}"
    kind = ir.ArrayType(ir.IntType(32), len(words))
    variable = builder.module.globals.get(name)
    if variable is None:
        variable = ir.GlobalVariable(builder.module, kind, name, space)
        variable.initializer = kind(words)
        variable.global_constant, variable.linkage, variable.align = True, "linkonce_odr", 64
    generic = builder.addrspacecast(variable, kind.as_pointer()) if space else variable
    return cgutils.gep_inbounds(builder, generic, 0, 0)


def _allocate(context: Any, builder: Any, dtype: Any, count: int) -> Any:
    with builder.goto_entry_block():
        values = builder.alloca(ir.ArrayType(context.get_value_type(dtype), count))
    return cgutils.gep_inbounds(builder, values, 0, 0)


def local_array(dtype: Any, count: int) -> Any:
    """Make a function that gives `count` uninitialized values, private to the calling thread.

    They live in registers when every index is a constant after unrolling. Each call site has
    its own values, which last until the function that holds the call returns.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _allocate(context, builder, dtype, count)

    return intrinsic(lambda: (PointerType(dtype)(), emit))


def local_struct(struct: Any, **counts: int) -> Any:
    """`local_array`, for a `NamedTuple` of pointers. A field not in `counts` has one value."""
    fields = inspect.get_annotations(struct)
    result = types.BaseTuple.from_types(list(fields.values()), struct)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sizes = ((kind.dtype, counts.get(name, 1)) for name, kind in fields.items())
        pointers = [_allocate(context, builder, *size) for size in sizes]
        return context.make_tuple(builder, result, pointers)

    return intrinsic(lambda: (result(), emit))


@intrinsic
def float_bits(value: Any) -> Typed:
    """The bits of a float32, as an int32."""
    return types.int32(f32), lambda c, builder, s, args: builder.bitcast(args[0], ir.IntType(32))


@intrinsic
def bits_to_float(bits: Any) -> Typed:
    """The float32 with these 32 bits."""
    return types.float32(i32), lambda c, builder, s, args: builder.bitcast(args[0], ir.FloatType())


def _counter_of_zeros(name: str) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = args[0].type
        return call_llvm(builder, f"llvm.{name}.i{kind.width}", kind, [args[0], ir.IntType(1)(0)])

    return intrinsic(lambda value: (value(value), emit))


#: Zero bits at either end of an integer.
leading_zeros, trailing_zeros = _counter_of_zeros("ctlz"), _counter_of_zeros("cttz")


@intrinsic
def popcount(value: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call_llvm(builder, f"llvm.ctpop.i{args[0].type.width}", args[0].type, args)

    return value(value), emit


def _atomic(operation: str) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw(operation, args[0], args[1], "monotonic")

    return intrinsic(lambda pointer, value: (pointer.dtype(pointer, pointer.dtype), emit))


#: ``atomic_add(pointer, value)`` and its kin return what was there. They order no other access.
atomic_add, atomic_or, atomic_unsigned_min = _atomic("add"), _atomic("or"), _atomic("umin")
atomic_exchange = _atomic("xchg")


@intrinsic
def atomic_cas(pointer: Any, expected: Any, value: Any) -> Typed:
    """Store `value` only where `expected` is there. Either way, return what was there."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*args, "monotonic", "monotonic"), 0)

    return pointer.dtype(pointer, pointer.dtype, pointer.dtype), emit


#: Adding this to a small float leaves its nearest integer in the low bits of the sum.
ROUNDING_BIAS = 1.5 * 2**23
#: An int32 as a float32.
to_float = per_device("to_float", 1)
#: The low 16 bits of a word, read as an IEEE half.
half_to_float = per_device("half_to_float", 1)
#: Both halves of a word, the low one first.
halves_to_floats = per_device("halves_to_floats", 1)
#: A whole word, read as a float32.
word_to_float = per_device("word_to_float", 1)
#: The bits of the nearest IEEE half.
float_to_half = per_device("float_to_half", 1)
#: ``at_most(value, limit)`` and ``at_least(value, limit)`` give `limit` for a NaN `value`.
#: On the GPU, they also give `value` for a NaN `limit`.
at_most, at_least = per_device("at_most", 2), per_device("at_least", 2)
#: Two to a power of at most 1, to about 2e-7. Results below the normal range are 0.
exp2 = per_device("exp2", 1)
#: ``a * b + c``, fused where the processor can.
fma = per_device("fma", 3)
#: Ask for a cache line. An address outside the array is harmless. A GPU has other threads to run.
prefetch = per_device("prefetch", 1)
