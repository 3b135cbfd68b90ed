"""The CPU's table lookups and byte negation, for a word or a `WordVec` alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from numbakern.runtime.lang.core import (
    Typed,
    call_llvm,
    constant_words,
    i64,
    intrinsic,
    intrinsic_of_arity,
    u32,
)
from numbakern.runtime.lang.cpu.features import LANES, VNNI, X86
from numbakern.runtime.lang.cpu.simd import Vec, WordVec, broadcast, pick_lanes

_I32 = ir.IntType(32)
_BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)
_WORDS = WordVec.llvm


def _lane_wise(arity: int, emit: Callable[..., Any]) -> Any:
    """Make an intrinsic of ``emit(builder, *vectors)``. A scalar is a vector's first lane."""

    def typer(*kinds: Any) -> Typed:
        is_vector = any(isinstance(kind, Vec) for kind in kinds)

        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pairs = zip(args, kinds, strict=True)
            words = emit(builder, *(broadcast(context, builder, WordVec, *p) for p in pairs))
            return words if is_vector else builder.extract_element(words, _I32(0))

        return (WordVec if is_vector else u32)(*kinds), lower

    return intrinsic_of_arity(arity, typer)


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


def _in_nibbles(words: np.ndarray) -> tuple[list[int], bytes | None]:
    """Each two words as one. Bytes that do not fit a nibble become places in a table of 16."""
    codes, table = words.ravel().view(np.uint8), None
    if codes.max() > 0xF:
        values, places = np.unique(codes, return_inverse=True)
        codes, table = places.astype(np.uint8), values.tobytes().ljust(16, b"\0")
    even, odd = codes.view("<u4").reshape(-1, 2).T
    return (even | odd << 4).tolist(), table


def _permute(builder: Any, words: list[int], index: Any) -> Any:
    """AVX-512 picks among 32 words at once. Higher bits of `index` than it needs are ignored."""
    vectors = [_WORDS(words[start : start + LANES]) for start in range(0, len(words), LANES)]
    found = [
        call_llvm(builder, "llvm.x86.avx512.vpermi2var.d.512", _WORDS, [low, index, high])
        for low, high in zip(vectors[::2], vectors[1::2], strict=True)
    ]
    return _choose(builder, index, 2 * LANES, found)


def _load_each(builder: Any, words: list[int], source: Any, byte: Any, step: int) -> Any:
    """Loading each index is faster than extracting it from a vector, and than AVX2's gather."""
    table, found = constant_words(builder, words), _WORDS(ir.Undefined)
    first = builder.gep(builder.bitcast(source, ir.IntType(8).as_pointer()), [byte])
    for lane in range(LANES):
        index = builder.zext(builder.load(builder.gep(first, [_I32(lane * step)])), byte.type)
        found = builder.insert_element(found, builder.load(builder.gep(table, [index])), _I32(lane))
    return found


def _pick_word(builder: Any, pairs: Any, table: bytes | None, word: Any) -> Any:
    """Undo `_in_nibbles`, for the first or the second word of each lane's pair."""
    shift = builder.shl(builder.and_(word, _every(1)), _every(2))
    if table:
        return _look_up_nibbles(builder, table, pairs, shift)
    return builder.and_(builder.lshr(pairs, shift), _every(0x0F0F0F0F))


def gatherer(rows: Callable[[], np.ndarray]) -> Any:
    """Make ``gather(source, byte, word)``, from `rows`: uint32 [256, 1 or 2].

    `source` points to a word or a `WordVec`, and that byte of each lane's word picks its row.
    """

    @intrinsic
    def gather(source: Any, byte: Any, word: Any) -> Typed:
        kind, has_pairs = source.dtype, rows().shape[1] == 2
        step = 4 if isinstance(kind, Vec) else 0

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointer, number = args[:2]
            which = broadcast(context, builder, WordVec, args[2], word)
            pairs, table = _in_nibbles(rows())
            if VNNI:
                whole = broadcast(context, builder, WordVec, builder.load(pointer, align=4), kind)
                shift = builder.mul(broadcast(context, builder, WordVec, number, i64), _every(8))
                row = builder.lshr(whole, shift)
                pair, which = (row, which) if has_pairs else (builder.lshr(row, _every(1)), row)
                found = _pick_word(builder, _permute(builder, pairs, pair), table, which)
            elif has_pairs:
                loaded = _load_each(builder, pairs, pointer, number, step)
                found = _pick_word(builder, loaded, table, which)
            else:
                found = _load_each(builder, rows().ravel().tolist(), pointer, number, step)
            return found if step else builder.extract_element(found, _I32(0))

        return kind(source, i64, word), emit

    return gather


def _negate_bytes(builder: Any, words: Any, bits: Any, first: Any) -> Any:
    # Four bits that lie within a byte are not shifted, so that its two nibbles share one shuffle.
    in_byte = builder.and_(first, _every(7))
    kept = builder.select(builder.icmp_unsigned("<=", in_byte, _every(4)), in_byte, _every(0))
    own_byte = builder.bitcast(builder.lshr(bits, builder.sub(first, kept)), _BYTES)
    copies = pick_lanes(builder, own_byte, (byte & ~3 for byte in range(_BYTES.count)))
    chosen, values = builder.shl(_every(0x08040201), kept), builder.bitcast(words, _BYTES)
    flags = builder.and_(copies, builder.bitcast(chosen, _BYTES))
    if X86 and not VNNI:  # the sum is negative where a bit is set, and positive elsewhere
        signs = builder.add(flags, _BYTES([0x7F] * _BYTES.count))
        result = call_llvm(builder, "llvm.x86.avx2.psign.b", _BYTES, [values, signs])
    else:
        is_set = builder.icmp_unsigned("!=", flags, _BYTES(None))
        result = builder.select(is_set, builder.sub(_BYTES(None), values), values)
    return builder.bitcast(result, _WORDS)


negate_bytes = _lane_wise(3, _negate_bytes)
