"""The CPU's table lookups and byte negation, for a word or a `WordVec` alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from numbakern.runtime.cpu.features import LANES, VNNI, X86
from numbakern.runtime.cpu.simd import Vec, WordVec, broadcast, pick_lanes
from numbakern.runtime.language import Typed, call_llvm, constant_words, primitive_of_arity, u32

_I32 = ir.IntType(32)
_BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)
_WORDS = WordVec.llvm


def _lane_wise(arity: int, emit: Callable[..., Any]) -> Any:
    """Make a primitive of ``emit(builder, *vectors)``. A scalar is a vector's first lane."""

    def typer(*kinds: Any) -> Typed:
        is_vector = any(isinstance(kind, Vec) for kind in kinds)

        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pairs = zip(args, kinds, strict=True)
            words = emit(builder, *(broadcast(context, builder, WordVec, *p) for p in pairs))
            return words if is_vector else builder.extract_element(words, _I32(0))

        return (WordVec if is_vector else u32)(*kinds), lower

    return primitive_of_arity(arity, typer)


def _every(word: int) -> Any:
    return _WORDS([word] * LANES)


def nibble_lookup(table: bytes) -> Any:
    def emit(builder: Any, words: Any, shift: Any) -> Any:
        nibbles = builder.and_(builder.lshr(words, shift), _every(0x0F0F0F0F))
        nibbles = builder.bitcast(nibbles, _BYTES)
        if X86:
            name = "llvm.x86.avx512.pshuf.b.512" if VNNI else "llvm.x86.avx2.pshuf.b"
            values = call_llvm(builder, name, _BYTES, [_BYTES([*table] * (LANES // 4)), nibbles])
            return builder.bitcast(values, _WORDS)
        choices = [_BYTES([value] * _BYTES.count) for value in table]
        for bit in (1, 2, 4, 8):
            mask = _BYTES([bit] * _BYTES.count)
            is_set = builder.icmp_unsigned("==", builder.and_(nibbles, mask), mask)
            pairs = zip(choices[::2], choices[1::2], strict=True)
            choices = [builder.select(is_set, odd, even) for even, odd in pairs]
        return builder.bitcast(choices[0], _WORDS)

    return _lane_wise(2, emit)


def gatherer(width: int, words: Callable[[], list[int]]) -> Any:
    entry = ir.IntType(32 * width)
    entries = ir.VectorType(entry, LANES)

    def emit(builder: Any, index: Any, word: Any) -> Any:
        table = builder.bitcast(constant_words(builder, words()), entry.as_pointer())
        found = entries(ir.Undefined)
        for lane in map(_I32, range(LANES)):
            at = builder.zext(builder.extract_element(index, lane), ir.IntType(64))
            found = builder.insert_element(found, builder.load(builder.gep(table, [at])), lane)
        if width == 1:
            return found
        halves = builder.bitcast(found, ir.VectorType(_I32, 2 * LANES))
        first, second = (pick_lanes(builder, halves, range(i, 2 * LANES, 2)) for i in (0, 1))
        return builder.select(builder.icmp_unsigned("==", word, _every(0)), first, second)

    return _lane_wise(2, emit)


def _negate_bytes(builder: Any, words: Any, bits: Any, first: Any) -> Any:
    own_byte = builder.bitcast(builder.lshr(bits, first), _BYTES)
    copies = pick_lanes(builder, own_byte, (byte & ~3 for byte in range(_BYTES.count)))
    chosen, values = _BYTES([1, 2, 4, 8] * LANES), builder.bitcast(words, _BYTES)
    flags = builder.and_(copies, chosen)
    if X86 and not VNNI:  # the sum is negative where a bit is set, and positive elsewhere
        signs = builder.add(flags, _BYTES([0x7F, 0x7E, 0x7C, 0x78] * LANES))
        result = call_llvm(builder, "llvm.x86.avx2.psign.b", _BYTES, [values, signs])
    else:
        is_set = builder.icmp_unsigned("!=", flags, _BYTES(None))
        result = builder.select(is_set, builder.sub(_BYTES(None), values), values)
    return builder.bitcast(result, _WORDS)


negate_bytes = _lane_wise(3, _negate_bytes)
