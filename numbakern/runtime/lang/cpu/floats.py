"""The CPU's definitions of the float intrinsics in `core`, for scalars and vectors alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from numbakern.runtime.lang import core
from numbakern.runtime.lang.core import ROUNDING_BIAS, Typed, call_llvm, f32, i32
from numbakern.runtime.lang.cpu.features import X86
from numbakern.runtime.lang.cpu.simd import Vec, broadcast, pick_lanes

_I16, _I32, _FLOAT = ir.IntType(16), ir.IntType(32), ir.FloatType()
#: ``1 + x * polynomial`` is a minimax fit of ``2**x`` on [-0.5, 0.5]. Highest power first.
_EXP2_TERMS = (1.32647272e-3, 9.67151281e-3, 5.55073374e-2, 0.240222421, 0.693146978)


def _defines(declared: Any, operand: Any, result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Define `declared` by ``emit(builder, *vectors)``. A scalar goes through as one lane."""

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def typer(*kinds: Any) -> Typed:
            vec = next((kind for kind in kinds if isinstance(kind, Vec)), None)
            operands = Vec(operand, vec.lanes if vec else 1)

            def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
                pairs = zip(args, kinds, strict=True)
                value = emit(builder, *(broadcast(context, builder, operands, *p) for p in pairs))
                return value if vec else builder.extract_element(value, _I32(0))

            return (Vec(result, vec.lanes) if vec else result)(*kinds), lower

        declared.on("cpu")(typer)
        return emit

    return define


def _of(element: Any, like: Any) -> Any:
    return ir.VectorType(element, like.type.count)


def _every(like: Any, value: float) -> Any:
    return like.type([value] * like.type.count)


@_defines(core.to_float, i32, f32)
def _to_float(builder: Any, words: Any) -> Any:
    return builder.sitofp(words, _of(_FLOAT, words))


@_defines(core.word_to_float, i32, f32)
def _word_to_float(builder: Any, words: Any) -> Any:
    return builder.bitcast(words, _of(_FLOAT, words))


@_defines(core.at_most, f32, f32)
def _at_most(builder: Any, value: Any, limit: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", value, limit), value, limit)


@_defines(core.at_least, f32, f32)
def _at_least(builder: Any, value: Any, limit: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", value, limit), value, limit)


@_defines(core.fma, f32, f32)
def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    # llvm.fma would be a slow library call on a processor without the instruction.
    return call_llvm(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, [a, b, c])


@_defines(core.exp2, f32, f32)
def _exp2(builder: Any, power: Any) -> Any:
    power = _at_least(builder, power, _every(power, -127.0))
    biased = builder.fadd(power, _every(power, ROUNDING_BIAS + 127))
    fraction = builder.fsub(power, builder.fsub(biased, _every(power, ROUNDING_BIAS + 127)))
    value = _every(power, _EXP2_TERMS[0])
    for term in (*_EXP2_TERMS[1:], 1.0):
        value = _fma(builder, value, fraction, _every(power, term))
    exponent = builder.bitcast(biased, _of(_I32, power))
    whole_power = _word_to_float(builder, builder.shl(exponent, _every(exponent, 23)))
    return builder.fmul(value, whole_power)


@_defines(core.half_to_float, i32, f32)
def _half_to_float(builder: Any, words: Any) -> Any:
    if X86:
        halves = builder.bitcast(builder.trunc(words, _of(_I16, words)), _of(ir.HalfType(), words))
        return builder.fpext(halves, _of(_FLOAT, words))
    # Without the instruction, LLVM calls a runtime helper that the JIT may not have.
    magnitude = builder.shl(builder.and_(words, _every(words, 0x7FFF)), _every(words, 13))
    # No float32 on the way is subnormal, since the caller's thread may flush those to zero.
    normal = builder.add(magnitude, _every(words, 112 << 23))
    whole = builder.sitofp(magnitude, _of(_FLOAT, words))
    subnormal = builder.bitcast(builder.fmul(whole, _every(whole, 2.0**-37)), words.type)
    is_normal = builder.icmp_unsigned(">=", magnitude, _every(words, 0x0400 << 13))
    finite = builder.select(is_normal, normal, subnormal)
    is_special = builder.icmp_unsigned(">=", magnitude, _every(words, 0x7C00 << 13))
    bits = builder.select(is_special, builder.or_(magnitude, _every(words, 0x7F800000)), finite)
    sign = builder.shl(builder.and_(words, _every(words, 0x8000)), _every(words, 16))
    return _word_to_float(builder, builder.or_(bits, sign))


@core.halves_to_floats.on("cpu")
def _halves_to_floats(kind: Any) -> Typed:
    words = Vec(i32, getattr(kind, "lanes", 1))
    result = types.UniTuple(Vec(f32, words.lanes) if isinstance(kind, Vec) else f32, 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        both = ir.VectorType(_I16, 2 * words.lanes)
        halves = builder.bitcast(broadcast(context, builder, words, args[0], kind), both)
        floats = _half_to_float(builder, builder.zext(halves, _of(_I32, halves)))
        pair = [pick_lanes(builder, floats, range(first, both.count, 2)) for first in (0, 1)]
        if not isinstance(kind, Vec):
            pair = [builder.extract_element(value, _I32(0)) for value in pair]
        return context.make_tuple(builder, result, pair)

    return result(kind), emit


@_defines(core.float_to_half, f32, i32)
def _float_to_half(builder: Any, value: Any) -> Any:
    """In integer steps on every processor: results are written far less often than read."""
    bits = builder.bitcast(value, _of(_I32, value))

    def every(number: int) -> Any:
        return _every(bits, number)

    magnitude = builder.and_(bits, every(0x7FFFFFFF))
    odd = builder.and_(builder.lshr(magnitude, every(13)), every(1))
    rounded = builder.add(builder.add(magnitude, odd), every(0xFFF - (112 << 23)))
    normal = builder.lshr(rounded, every(13))
    # Beside 0.5, a float32's last place is a subnormal half's, so the addition does the rounding.
    aligned = builder.fadd(_word_to_float(builder, magnitude), _every(value, 0.5))
    subnormal = builder.sub(builder.bitcast(aligned, bits.type), every(126 << 23))
    half = subnormal
    for start, form in (
        (113 << 23, normal),
        (143 << 23, every(0x7C00)),
        (0x7F800001, every(0x7E00)),
    ):
        half = builder.select(builder.icmp_unsigned(">=", magnitude, every(start)), form, half)
    return builder.or_(half, builder.and_(builder.lshr(bits, every(16)), every(0x8000)))
