"""The CPU's table lookups and byte negation, for a word or a `WordVec` alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import llvmlite.binding
import numpy as np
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


def _look_up_nibbles(builder: Any, table: bytes, words: Any, shift: Any) -> Any:
    nibbles = builder.and_(builder.lshr(words, shift), _every(0x0F0F0F0F))
    nibbles = builder.bitcast(nibbles, _BYTES)
    if X86:
        name = "llvm.x86.avx512.pshuf.b.512" if VNNI else "llvm.x86.avx2.pshuf.b"
        values = call_llvm(builder, name, _BYTES, [_BYTES([*table] * (LANES // 4)), nibbles])
    else:
        values = _choose(builder, nibbles, 1, [_BYTES([value] * _BYTES.count) for value in table])
    return builder.bitcast(values, _WORDS)


def _choose(builder: Any, index: Any, bit: int, choices: list[Any]) -> Any:
    """Each lane picks among a power of two of `choices`, by the bits of `index` from `bit` up."""
    while len(choices) > 1:
        mask = index.type([bit] * index.type.count)
        is_set = builder.icmp_unsigned("==", builder.and_(index, mask), mask)
        pairs = zip(choices[::2], choices[1::2], strict=True)
        choices, bit = [builder.select(is_set, odd, even) for even, odd in pairs], 2 * bit
    return choices[0]


def nibble_lookup(table: bytes) -> Any:
    return _lane_wise(2, lambda builder, *operands: _look_up_nibbles(builder, table, *operands))


def _gather_by_permuting(builder: Any, words: list[int], position: Any) -> Any:
    """AVX-512 picks among 32 words at once. To halve them, each byte is first coded as a nibble."""
    values, codes = np.unique(np.array(words, "<u4").view(np.uint8), return_inverse=True)
    even, odd = codes.astype(np.uint8).view("<u4").reshape(-1, 2).T
    vectors = [_WORDS(row) for row in (even | odd << 4).reshape(-1, LANES).tolist()]
    pair, name = builder.lshr(position, _every(1)), "llvm.x86.avx512.vpermi2var.d.512"
    found = [
        call_llvm(builder, name, _WORDS, [low, pair, high])
        for low, high in zip(vectors[::2], vectors[1::2], strict=True)
    ]
    shift = builder.shl(builder.and_(position, _every(1)), _every(2))
    table = values.tobytes().ljust(16, b"\0")
    return _look_up_nibbles(builder, table, _choose(builder, pair, 2 * LANES, found), shift)


def _gather_four(builder: Any, table: Any, indices: Any, width: int) -> list[Any]:
    """Four entries, in `width` vectors of four words.

    It is assembly, because LLVM would extract many indices early, and spill them. AVX2's own gather
    is slower still.
    """
    llvmlite.binding.initialize_native_asmparser()
    size, lines = 4 * width, []
    for half, extract in enumerate(("vmovq $4, $2", "vpextrq $$1, $4, $2")):
        lines += [extract, "mov ${2:k}, ${3:k}", "shr $$32, $2"]
        for lane, index in ((2 * half, "$3"), (2 * half + 1, "$2")):
            entry, (vector, slot) = f"($5,{index},{size})", divmod(lane, 4 // width)
            target, kind = f"${vector}", "dq"[width - 1]
            insert = f"vpinsr{kind} $${slot}, {entry}, {target}, {target}"
            lines.append(insert if slot else f"vmov{kind} {entry}, {target}")
    results = ir.LiteralStructType([indices.type] * 2 + [ir.IntType(64)] * 2)
    signature = ir.FunctionType(results, [indices.type, table.type])
    code = ir.InlineAsm(signature, ";".join(lines), "=&x,=&x,=&r,=&r,x,r,~{flags}")
    found = builder.call(code, [indices, table], attrs=("readnone", "nounwind"))
    return [builder.extract_value(found, vector) for vector in range(width)]


def _gather_by_inserting(builder: Any, table: Any, width: int, index: Any, word: Any) -> Any:
    halves = (pick_lanes(builder, index, range(first, first + 4)) for first in (0, 4))
    low, high = (_gather_four(builder, table, half, width) for half in halves)
    in_order = _WORDS(list(range(LANES)))
    joined = [builder.shuffle_vector(a, b, in_order) for a, b in zip(low, high, strict=True)]
    if width == 1:
        return joined[0]
    firsts = 0, 2, 8, 10, 4, 6, 12, 14
    both = [builder.shuffle_vector(*joined, _WORDS([at + i for at in firsts])) for i in (0, 1)]
    return _choose(builder, word, 1, both)


def gatherer(width: int, words: Callable[[], list[int]]) -> Any:
    def emit(builder: Any, index: Any, word: Any) -> Any:
        position = builder.or_(builder.mul(index, _every(width)), word)
        if VNNI:
            return _gather_by_permuting(builder, words(), position)
        table, found = constant_words(builder, words()), _WORDS(ir.Undefined)
        if X86:
            return _gather_by_inserting(builder, table, width, index, word)
        for lane in map(_I32, range(LANES)):
            entry = builder.gep(table, [builder.extract_element(position, lane)])
            found = builder.insert_element(found, builder.load(entry), lane)
        return found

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
