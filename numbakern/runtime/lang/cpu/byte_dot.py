"""Dot products of bytes, four to a lane, in the best instructions that the processor has."""

from __future__ import annotations

import functools
from typing import Any

import llvmlite.binding
from llvmlite import ir

from numbakern.runtime.lang.core import Lanes, Typed, call_llvm, device_function, i32, intrinsic
from numbakern.runtime.lang.cpu.features import LANES, VNNI, X86
from numbakern.runtime.lang.cpu.simd import (
    IntVec,
    Vec,
    WordVec,
    broadcast,
    lane_indices,
    pick_lanes,
    reduce_add,
    select,
)

_BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)
_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)
_WORDS = IntVec.llvm
#: Whether a lane's partial sum is two int16: one for its first two bytes, and one for the others.
_IN_SHORTS = X86 and not VNNI
_LARGEST_INPUT = 127


class ByteDot:
    """Sums of `words` products of ``code - centre`` and inputs, for codes `lowest` to `highest`.

    Inputs are int8 above -128. A sum is taken in *runs* of `run` words. The first run's partial sum
    starts at `starting_sum` of this object's `centre`, and the others' at zero. Each word adds to
    it by ``add(partial, prepare(codes), inputs)``, and `widen_sums` ends it.
    """

    def __init__(self, words: int, lowest: int, highest: int, centre: int) -> None:
        flips = VNNI and lowest < 0  # whose instruction wants unsigned codes
        self.centre = 0x80 if flips else centre
        self.prepare = _flip_signs if flips else _as_it_is
        self.add = _ADDERS[lowest < 0]
        self.run = words
        largest = max(highest - centre, centre - lowest)
        # Sums may wrap around on the way, so only the centred one has to fit.
        while _IN_SHORTS and 2 * self.run * largest * _LARGEST_INPUT >= 2**15:
            self.run //= 2
        if _IN_SHORTS and (highest > 129 or (centre and self.run < words)):
            raise ValueError(f"codes up to {highest} would overflow int16; describe them as signed")


byte_dot = functools.cache(ByteDot)


@device_function
def _flip_signs(codes: Lanes) -> Lanes:
    return codes ^ 0x80808080


@device_function
def _as_it_is(codes: Lanes) -> Lanes:
    return codes


def _adder(signed: bool) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        inputs = broadcast(context, builder, WordVec, args[2], signature.args[2])
        form = _vnni if VNNI else _avx2 if X86 else _portable
        return form(builder, args[0], args[1], inputs, signed)

    return intrinsic(lambda partial, codes, inputs: (IntVec(partial, codes, inputs), emit))


_ADDERS = _adder(False), _adder(True)


def _vnni(builder: Any, partial: Any, codes: Any, inputs: Any, signed: bool) -> Any:
    kind = _BYTES if llvmlite.binding.llvm_version_info >= (22,) else _WORDS
    operands = [builder.bitcast(value, kind) for value in (codes, inputs)]
    return call_llvm(builder, "llvm.x86.avx512.vpdpbusd.512", _WORDS, [partial, *operands])


def _avx2(builder: Any, partial: Any, codes: Any, inputs: Any, signed: bool) -> Any:
    codes, inputs = builder.bitcast(codes, _BYTES), builder.bitcast(inputs, _BYTES)
    if signed:  # move each code's sign over to its partner
        inputs = call_llvm(builder, "llvm.x86.avx2.psign.b", _BYTES, [inputs, codes])
        codes = call_llvm(builder, "llvm.x86.avx2.psign.b", _BYTES, [codes, codes])
    products = call_llvm(builder, "llvm.x86.avx2.pmadd.ub.sw", _SHORTS, [codes, inputs])
    return builder.bitcast(builder.add(builder.bitcast(partial, _SHORTS), products), _WORDS)


def _portable(builder: Any, partial: Any, codes: Any, inputs: Any, signed: bool) -> Any:
    """Bytes become int16 in place, even ones and odd ones in turn, which needs no shuffle."""
    eight, sixteen = _SHORTS([8] * _SHORTS.count), _WORDS([16] * LANES)

    def even_and_odd(words: Any, extend: Any) -> tuple[Any, Any]:
        shorts = builder.bitcast(words, _SHORTS)
        return extend(builder.shl(shorts, eight), eight), extend(shorts, eight)

    a, b = even_and_odd(codes, builder.ashr if signed else builder.lshr)
    x, y = even_and_odd(inputs, builder.ashr)
    words = builder.bitcast(builder.add(builder.mul(a, x), builder.mul(b, y)), _WORDS)
    low, high = builder.ashr(builder.shl(words, sixteen), sixteen), builder.ashr(words, sixteen)
    return builder.add(partial, builder.add(low, high))


@intrinsic
def widen_sums(partial: Any, factors: Any) -> Typed:
    """A run's sum as an `IntVec`, times `factors`, which must fit in int16."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        each = broadcast(context, builder, IntVec, args[1], factors)
        if not _IN_SHORTS:
            return builder.mul(args[0], each)
        low_halves = [half & ~1 for half in range(_SHORTS.count)]
        both = pick_lanes(builder, builder.bitcast(each, _SHORTS), low_halves)
        sums = builder.bitcast(args[0], _SHORTS)
        return call_llvm(builder, "llvm.x86.avx2.pmadd.wd", _WORDS, [sums, both])

    return IntVec(partial, factors), emit


_Inputs = Vec(i32, 16)


@device_function
def starting_sum(inputs: Lanes, centre: i32) -> i32:
    """The word at which a partial sum starts. `inputs` has 16 of them, or sums of every 16th."""
    whole = -centre * reduce_add(inputs)
    if not _IN_SHORTS:
        return i32(whole)
    second = -centre * reduce_add(select((lane_indices(_Inputs) & 2) == 2, inputs, 0))
    return i32(second << 16 | whole - second & 0xFFFF)
