"""The SIMD layer: a vector type with operators, loads, stores and reductions.

Everything here is plain LLVM vector IR, which is correct on any processor. A vector may be wider
than a register; LLVM then splits it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from numbakern.runtime.lang.core import (
    Pointer,
    Typed,
    call_llvm,
    device_function,
    f32,
    i32,
    i64,
    intrinsic,
    prefetch,
    u8,
    u32,
)
from numbakern.runtime.lang.cpu.features import LANES, X86

_I32 = ir.IntType(32)
#: Bytes in a cache line.
CACHE_LINE = 64


class Vec(types.Type):
    """`lanes` values of `dtype`. In an operator, a scalar stands for a vector of its copies."""

    def __init__(self, dtype: Any, lanes: int = LANES) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vec({dtype} x {lanes})")

    @property
    def is_float(self) -> bool:
        return isinstance(self.dtype, types.Float)

    @property
    def llvm(self) -> Any:
        bits = getattr(self.dtype, "bitwidth", 1)
        return ir.VectorType(ir.FloatType() if self.is_float else ir.IntType(bits), self.lanes)


@register_model(Vec)
class _VecModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vec: Vec) -> None:
        super().__init__(manager, vec, vec.llvm)


FloatVec, IntVec, WordVec = Vec(f32), Vec(i32), Vec(u32)


def pick_lanes(builder: Any, value: Any, lanes: Iterable[int]) -> Any:
    chosen = list(lanes)
    return builder.shuffle_vector(value, value, ir.VectorType(_I32, len(chosen))(chosen))


def broadcast(context: Any, builder: Any, vec: Vec, value: Any, kind: Any) -> Any:
    """Emit `value`, of type `kind`, as a `vec`: a vector stays as it is and a scalar is copied."""
    if isinstance(kind, Vec):
        return value
    scalar = context.cast(builder, value, kind, vec.dtype)
    first = builder.insert_element(vec.llvm(ir.Undefined), scalar, _I32(0))
    return pick_lanes(builder, first, [0] * vec.lanes)


def _define_operator(op: Any, emit: Callable[..., Any], compares: bool = False) -> None:
    def vector_of(a: Any, b: Any) -> Vec | None:
        vec, other = (a, b) if isinstance(a, Vec) else (b, a)
        fits = isinstance(vec, Vec) and (other == vec or isinstance(other, types.Number))
        return vec if fits else None

    def result_type(a: Any, b: Any) -> Vec | None:
        vec = vector_of(a, b)
        return Vec(types.boolean, vec.lanes) if vec and compares else vec

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vec: Any = vector_of(*signature.args)
        pairs = zip(args, signature.args, strict=True)
        return emit(builder, vec, *(broadcast(context, builder, vec, *pair) for pair in pairs))

    type_callable(op)(lambda context: result_type)
    for operands in ((Vec, Vec), (Vec, types.Number), (types.Number, Vec)):
        lower_builtin(op, *operands)(lower)


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda builder, vec, a, b: getattr(builder, "f" * vec.is_float + name)(a, b)


def _comparison(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, vec: Vec, a: Any, b: Any) -> Any:
        if vec.is_float:
            return builder.fcmp_ordered(symbol, a, b)
        return (builder.icmp_signed if vec.dtype.signed else builder.icmp_unsigned)(symbol, a, b)

    return emit


def _shift_right(builder: Any, vec: Vec, a: Any, b: Any) -> Any:
    return builder.ashr(a, b) if vec.dtype.signed else builder.lshr(a, b)


for _name in ("add", "sub", "mul"):
    _define_operator(getattr(operator, _name), _arithmetic(_name))
    _define_operator(getattr(operator, f"i{_name}"), _arithmetic(_name))
for _name in ("and_", "or_", "xor"):
    _define_operator(getattr(operator, _name), _arithmetic(_name))
_define_operator(operator.truediv, lambda builder, vec, a, b: builder.fdiv(a, b))
_define_operator(operator.lshift, _arithmetic("shl"))
_define_operator(operator.rshift, _shift_right)
for _name, _symbol in (("gt", ">"), ("ge", ">="), ("le", "<="), ("eq", "==")):
    _define_operator(getattr(operator, _name), _comparison(_symbol), compares=True)


@intrinsic
def load(kind: Any, pointer: Any) -> Typed:
    """``load(FloatVec, pointer)`` reads a vector from any address."""
    vec = kind.instance_type

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.bitcast(args[1], vec.llvm.as_pointer()), align=1)

    return vec(kind, pointer), emit


@intrinsic
def store(pointer: Any, vec: Any) -> Typed:
    """Write a vector at any address."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.bitcast(args[0], vec.llvm.as_pointer()), align=1)

    return types.none(pointer, vec), emit


def _prefetcher(locality: int) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = builder.bitcast(args[0], ir.IntType(8).as_pointer())
        options = _I32(0), _I32(locality), _I32(1)
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), [line, *options])

    return lambda pointer: (types.none(pointer), emit)


prefetch.on("cpu")(_prefetcher(3))
#: `prefetch`, but only as far as the L2 cache, which can wait for more lines at once.
prefetch_far = intrinsic(_prefetcher(2))


@intrinsic
def materialize(vec: Any) -> Typed:
    """Make the compiler work out a one-register `vec` by here, and move no memory access past.

    In long straight code, it would otherwise load early, compute late, and spill in between.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if X86:
            kind = ir.FunctionType(ir.VoidType(), [vec.llvm])
            builder.call(ir.InlineAsm(kind, "", "v", side_effect=True), args)

    return types.none(vec), emit


@device_function
def prefetch_bytes(start: Pointer[u8], size: i64) -> None:
    """Ask for every cache line of a span."""
    for at in range(0, size, CACHE_LINE):
        prefetch(start + at)
    prefetch(start + (size - 1))


@intrinsic
def splat(kind: Any, scalar: Any) -> Typed:
    """``splat(FloatVec, 0)`` has the scalar in every lane."""
    vec = kind.instance_type
    return vec(kind, scalar), lambda c, builder, s, args: broadcast(
        c, builder, vec, args[1], scalar
    )


@intrinsic
def lane_indices(kind: Any) -> Typed:
    """0, 1, 2 and so on."""
    vec = kind.instance_type
    return vec(kind), lambda *unused: vec.llvm(list(range(vec.lanes)))


@intrinsic
def bitcast(kind: Any, value: Any) -> Typed:
    """The same bits as a vector of another type."""
    vec = kind.instance_type
    return vec(kind, value), lambda c, builder, s, args: builder.bitcast(args[1], vec.llvm)


def shuffler(lanes: Sequence[int]) -> Any:
    """Make ``shuffle(vec)``, whose lane `i` is lane ``lanes[i]`` of a vector of the same size."""
    return intrinsic(lambda vec: (vec(vec), lambda c, b, s, args: pick_lanes(b, args[0], lanes)))


@intrinsic
def resize(dtype: Any, vec: Any) -> Typed:
    """Each integer lane cut or extended to `dtype`."""
    result = Vec(dtype.instance_type, vec.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if result.dtype.bitwidth < vec.dtype.bitwidth:
            return builder.trunc(args[1], result.llvm)
        return (builder.sext if vec.dtype.signed else builder.zext)(args[1], result.llvm)

    return result(dtype, vec), emit


@intrinsic
def truncate(vec: Any) -> Typed:
    """Each float lane, which must be in range, as an int32 rounded toward zero."""
    result = Vec(i32, vec.lanes)
    return result(vec), lambda c, builder, s, args: builder.fptosi(args[0], result.llvm)


@intrinsic
def select(condition: Any, vec: Any, otherwise: Any) -> Typed:
    """`vec` in the lanes where `condition` holds, and `otherwise` in the rest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(
            args[0], args[1], broadcast(context, builder, vec, args[2], otherwise)
        )

    return vec(condition, vec, otherwise), emit


@intrinsic
def lanes_to_bits(condition: Any) -> Typed:
    """An integer whose bit `i` tells whether lane `i` holds."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(condition.lanes)), ir.IntType(64))

    return i64(condition), emit


def _reduction(combine: Callable[..., Any]) -> Any:
    """Fold halves onto each other, which fixes the order of a float sum."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        while (lanes := value.type.count) > 1:
            low = pick_lanes(builder, value, range(lanes // 2))
            high = pick_lanes(builder, value, range(lanes // 2, lanes))
            value = combine(builder, signature.args[0], low, high)
        return builder.extract_element(value, _I32(0))

    return intrinsic(lambda vec: (vec.dtype(vec), emit))


#: The sum of a vector's lanes.
reduce_add = _reduction(_arithmetic("add"))
#: The largest lane of a vector that holds no NaN.
reduce_max = _reduction(lambda b, vec, x, y: b.select(_comparison(">")(b, vec, x, y), x, y))


def unpack_bits(bits: int) -> Any:
    """Make ``load(pointer)``, which reads a `WordVec` of fields of `bits` bits, lowest first."""
    # Whole words spread over the lanes in one instruction, where narrower pieces would take two.
    piece = bits if bits >= 8 else min(LANES * bits, 32)
    packed, per_piece = ir.VectorType(ir.IntType(piece), LANES * bits // piece), piece // bits

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source = builder.load(builder.bitcast(args[0], packed.as_pointer()), align=1)
        if piece < 32:
            source = builder.zext(source, ir.VectorType(_I32, packed.count))
        spread = pick_lanes(builder, source, (lane // per_piece for lane in range(LANES)))
        fields = builder.lshr(spread, WordVec.llvm([i % per_piece * bits for i in range(LANES)]))
        return builder.and_(fields, WordVec.llvm([2**bits - 1] * LANES))

    return intrinsic(lambda pointer: (WordVec(pointer), emit))
