"""Reading ggml's grids: the tables from which the IQ types take several weights at once."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from numbakern.linear.formats import byte_of
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Lanes, i64, u32
from numbakern.runtime.lang.cuda.lookups import staged_table

_I32, _I64 = ir.IntType(32), ir.IntType(64)


def ggml_grid(name: str) -> np.ndarray:
    """int64 [entries, weights], from the `gguf` package."""
    import gguf.quants

    kind = getattr(gguf.quants, name)
    kind.init_grid()
    return kind.grid[0, 0].astype(np.int64)


def _in_a_register(builder: Any, value: Any) -> Any:
    """The same value, which LLVM can no longer trace to the vector that it came from."""
    opaque = ir.InlineAsm(ir.FunctionType(_I64, [_I64]), "", "=r,0")
    return builder.call(opaque, [value], attrs=("readnone", "nounwind"))


def _load_entry(builder: Any, table: Any, pair: Any, shift: Any) -> Any:
    index = builder.lshr(builder.trunc(pair, _I32), builder.trunc(shift, _I32))
    return builder.load(builder.gep(table, [builder.and_(index, _I32(0xFFFF))]))


def _gather_lanes(builder: Any, table: Any, pairs: Any, shift: Any) -> Any:
    """Indices leave the vector four at a time, and integer units, which are idle, split them.

    That is faster than AVX2's gather, and than storing the indices to load them one by one.
    """
    fours = builder.bitcast(pairs, ir.VectorType(_I64, nl.LANES // 2))
    found = pairs.type(ir.Undefined)
    for lane in range(nl.LANES):
        four = _in_a_register(builder, builder.extract_element(fours, _I32(lane // 2)))
        if lane % 2:  # a rotation leaves its source in place, where a shift would need a copy
            rotated = nl.call_llvm(builder, "llvm.fshl.i64", _I64, [four, four, _I64(32)])
            four = _in_a_register(builder, rotated)
        word = _load_entry(builder, table, four, shift)
        found = builder.insert_element(found, word, _I32(lane))
    return found


def _make_gather(words: Callable[[], list[int]]) -> Any:
    """Make ``gather(pairs, shift)``, for the 16-bit index at bit `shift` of a word or `WordVec`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        table = nl.constant_words(builder, words())
        if isinstance(signature.return_type, nl.Vec):
            return _gather_lanes(builder, table, *args)
        return _load_entry(builder, table, *args)

    @nl.intrinsic
    def gather(pairs: Any, shift: Any) -> nl.Typed:
        return pairs(pairs, i64) if isinstance(pairs, nl.Vec) else u32(i64, i64), emit

    return gather


class LargeGrid:
    """A grid whose entries of eight weights are packed into a word each, by ``pack(grid, on_gpu)``.

    ``read(unit, entry)`` gives the word whose index is the unit's byte ``stride * entry``, topped
    by ``high_bits(unit, entry)``. On a GPU, the whole block must first call ``stage()``.
    """

    def __init__(
        self, name: str, entries: int, pack: Callable[..., Any], stride: int, high_bits: Any
    ) -> None:
        words = functools.cache(lambda on_gpu: pack(ggml_grid(name), on_gpu).tolist())
        gather = _make_gather(lambda: words(False))
        self.stage, read_staged = staged_table(entries, 1, lambda: words(True))
        read_staged = nl.device_function(read_staged)

        def read_on_cpu(unit: Any, entry: i64) -> Lanes:
            """Two neighbouring entries share the work on their indices."""
            byte = stride * (entry & ~1)
            word = unit[byte >> 2]
            lows = byte_of(word, byte) | byte_of(word, byte + stride) << 16
            highs = high_bits(unit, entry & ~1) << 8 | high_bits(unit, entry | 1) << 24
            return gather(lows | highs, 16 * (entry & 1))

        def read_on_gpu(unit: Any, entry: i64) -> u32:
            return read_staged(unit, stride * entry, high_bits(unit, entry))

        self.read = nl.device_function(read_on_cpu, read_on_gpu)
