"""Dot products of bytes: the one place where the SIMD layer names x86 instructions."""

from __future__ import annotations

from typing import Any

import llvmlite.binding
from llvmlite import ir

from numbakern.runtime.cpu.features import LANES, VNNI, X86
from numbakern.runtime.cpu.simd import IntVec, broadcast, pick_lanes
from numbakern.runtime.language import Typed, call_llvm, i32, primitive

_BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)
_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)
_WORDS = IntVec.llvm


def byte_dot(words: int, lowest: int, highest: int) -> Any:
    """Make ``dot(codes, shared, shared_sum, factors)``, which gives an `IntVec`.

    `codes` points to `words` vectors, with four codes from `lowest` to `highest` in each lane.
    `shared` points to `words` words of four int8 values above -128, the same for every lane, and
    `shared_sum` is the sum of those values. Each lane gets the sum of all its products, times
    its lane of `factors`, which must fit in int16.
    """
    signed = lowest < 0
    largest = max(highest, -lowest)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = []
        for word in range(words):
            code, shared = (builder.load(builder.gep(p, [ir.IntType(32)(word)])) for p in args[:2])
            pairs.append((code, broadcast(context, builder, IntVec, shared, i32)))
        if VNNI:
            shared_sum = broadcast(context, builder, IntVec, args[2], i32)
            return builder.mul(_vnni(builder, pairs, signed, shared_sum), args[3])
        if X86:
            return _avx2(builder, pairs, signed, largest, args[3])
        return builder.mul(_portable(builder, pairs, signed), args[3])

    def dot(codes: Any, shared: Any, shared_sum: Any, factors: Any) -> Typed:
        return IntVec(codes, shared, i32, factors), emit

    return primitive(dot)


def _vnni(builder: Any, pairs: list[Any], signed: bool, shared_sum: Any) -> Any:
    """The instruction wants unsigned codes, so signed ones gain 128 and the sum gives it back."""
    operand = _BYTES if llvmlite.binding.llvm_version_info >= (22,) else _WORDS
    result = builder.mul(shared_sum, _WORDS([-128 * signed] * LANES))
    for code, shared in pairs:
        code = builder.xor(code, _WORDS([0x80808080 * signed] * LANES))
        operands = [builder.bitcast(value, operand) for value in (code, shared)]
        result = call_llvm(builder, "llvm.x86.avx512.vpdpbusd.512", _WORDS, [result, *operands])
    return result


def _avx2(builder: Any, pairs: list[Any], signed: bool, largest: int, factors: Any) -> Any:
    """Products are added in int16 for as long as they cannot overflow, and only then widened."""
    run = 32767 // (2 * largest * 127)
    if run == 0:
        raise ValueError(f"codes up to {largest} would saturate int16; describe them as signed")
    low_halves = [half & ~1 for half in range(_SHORTS.count)]
    result, both = _WORDS(None), pick_lanes(builder, builder.bitcast(factors, _SHORTS), low_halves)
    for start in range(0, len(pairs), run):
        shorts = _SHORTS(None)
        for pair in pairs[start : start + run]:
            code, shared = (builder.bitcast(value, _BYTES) for value in pair)
            if signed:  # move each code's sign over to its partner
                shared = call_llvm(builder, "llvm.x86.avx2.psign.b", _BYTES, [shared, code])
                code = call_llvm(builder, "llvm.x86.avx2.psign.b", _BYTES, [code, code])
            products = call_llvm(builder, "llvm.x86.avx2.pmadd.ub.sw", _SHORTS, [code, shared])
            shorts = builder.add(shorts, products)
        widened = call_llvm(builder, "llvm.x86.avx2.pmadd.wd", _WORDS, [shorts, both])
        result = builder.add(result, widened)
    return result


def _portable(builder: Any, pairs: list[Any], signed: bool) -> Any:
    """Bytes become int16 in place, even ones and odd ones in turn, which needs no shuffle."""
    eight, sixteen = _SHORTS([8] * _SHORTS.count), _WORDS([16] * LANES)

    def even_and_odd(words: Any, extend: Any) -> tuple[Any, Any]:
        shorts = builder.bitcast(words, _SHORTS)
        return extend(builder.shl(shorts, eight), eight), extend(shorts, eight)

    result = _WORDS(None)
    for code, shared in pairs:
        codes = even_and_odd(code, builder.ashr if signed else builder.lshr)
        values = even_and_odd(shared, builder.ashr)
        shorts = builder.add(builder.mul(codes[0], values[0]), builder.mul(codes[1], values[1]))
        words = builder.bitcast(shorts, _WORDS)
        low, high = builder.ashr(builder.shl(words, sixteen), sixteen), builder.ashr(words, sixteen)
        result = builder.add(result, builder.add(low, high))
    return result
