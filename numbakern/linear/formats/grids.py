"""Reading ggml's grids: the tables from which the IQ types take several weights at once."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from numbakern.linear.formats import byte_of
from numbakern.linear.formats.bytewise import opaque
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


def _index_in(builder: Any, pair: Any, which: Any) -> Any:
    shift = builder.shl(builder.trunc(which, _I32), _I32(4))
    return builder.and_(builder.lshr(builder.trunc(pair, _I32), shift), _I32(0xFFFF))


def _indices_in(builder: Any, pairs: Any, which: Any) -> Iterator[Any]:
    """Four lanes' indices leave the vector at a time, and integer units, which idle, split them.

    That is faster than AVX2's gather, and than storing the indices to load them one by one.
    """
    shorts = builder.bitcast(pairs, ir.VectorType(ir.IntType(16), 2 * nl.LANES))
    apart = [(at & ~7) + 2 * (at & 3) + (at >> 2 & 1) for at in range(2 * nl.LANES)]
    fours = opaque(builder, nl.pick_lanes(builder, shorts, apart))
    fours = builder.bitcast(fours, ir.VectorType(_I64, nl.LANES // 2))
    for first in range(0, nl.LANES // 2, 2):
        four = opaque(builder, builder.extract_element(fours, builder.add(which, _I64(first))))
        # A rotation leaves its source in place, where a shift would need a copy.
        rotated = nl.call_llvm(builder, "llvm.fshl.i64", _I64, [four, four, _I64(32)])
        for pair in (four, opaque(builder, rotated)):
            yield from (_index_in(builder, pair, _I64(half)) for half in (0, 1))


def _load_vector(builder: Any, table: Any, indices: list[Any]) -> Any:
    found = ir.VectorType(table.type.pointee, len(indices))(ir.Undefined)
    for lane, index in enumerate(indices):
        found = builder.insert_element(found, builder.load(builder.gep(table, [index])), _I32(lane))
    return found


def _load_entries(builder: Any, table: Any, indices: list[Any], word: Any) -> Any:
    """A word of each lane's entry. In this order, one shuffle puts each word in its lane."""
    entries, lanes = builder.bitcast(table, ir.DoubleType().as_pointer()), range(nl.LANES)
    early, late = (
        _load_vector(builder, entries, [indices[lane] for lane in lanes if lane & 2 == bit])
        for bit in (0, 2)
    )
    floats = ir.VectorType(ir.FloatType(), nl.LANES)
    early, late = builder.bitcast(early, floats), builder.bitcast(late, floats)
    places = [(lane >> 1 & 1) * nl.LANES + (lane & ~3) + 2 * (lane & 1) for lane in lanes]
    first, second = (
        builder.shuffle_vector(early, late, nl.WordVec.llvm([at + which for at in places]))
        for which in (0, 1)
    )
    chosen = builder.select(builder.trunc(word, ir.IntType(1)), second, first)
    return builder.bitcast(chosen, nl.WordVec.llvm)


def _make_gather(words: Callable[[], list[int]]) -> Any:
    """Make ``gather(pairs, which, word)``, for the first or second 16-bit index of each lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        table, (pairs, which, word) = nl.constant_words(builder, words()), args
        if isinstance(signature.return_type, nl.Vec):
            return _load_entries(builder, table, list(_indices_in(builder, pairs, which)), word)
        start = builder.mul(_index_in(builder, pairs, which), _I32(2))
        return builder.load(builder.gep(builder.gep(table, [start]), [word]))

    @nl.intrinsic
    def gather(pairs: Any, which: Any, word: Any) -> nl.Typed:
        kind: Any = pairs if isinstance(pairs, nl.Vec) else u32
        return kind(kind, i64, i64), emit

    return gather


class Entries(NamedTuple):
    """How a grid's entries of eight weights become codes, and are stored.

    A CPU has a byte for each code. A GPU has a word for all eight, which halves its reads of shared
    memory.
    """

    #: These take an array [entries, 8]: ggml's grid, and then the codes.
    to_codes: Callable[[np.ndarray], np.ndarray]
    pack: Callable[[np.ndarray], np.ndarray]
    #: ``unpack(word, half)`` gives the first or the second quad.
    unpack: Callable[..., Any]


class LargeGrid:
    """A grid of over 256 entries, of which ``read(unit, number)`` gives a quad's codes.

    An entry's index is the unit's byte ``stride * entry``, topped by ``high_bits(unit, entry)``. On
    a GPU, the whole block must first call ``stage()``.
    """

    def __init__(self, name: str, size: int, entries: Entries, stride: int, high_bits: Any) -> None:
        codes = functools.cache(lambda: entries.to_codes(ggml_grid(name)))
        gather = _make_gather(lambda: codes().astype(np.uint8).ravel().view("<u4").tolist())
        self.stage, read_staged = staged_table(size, 1, lambda: entries.pack(codes()).tolist())
        read_staged, unpack = nl.device_function(read_staged), entries.unpack

        def read_on_cpu(unit: Any, number: i64) -> Lanes:
            """Two neighbouring entries share the work on their indices."""
            first = number >> 1 & ~1
            word, byte = unit[stride * first >> 2], stride * first
            lows = byte_of(word, byte) | byte_of(word, byte + stride) << 16
            highs = high_bits(unit, first) << 8 | high_bits(unit, first | 1) << 24
            return gather(lows | highs, number >> 1 & 1, number & 1)

        def read_on_gpu(unit: Any, number: i64) -> u32:
            entry = number >> 1
            return unpack(read_staged(unit, stride * entry, high_bits(unit, entry)), number & 1)

        self.read = nl.device_function(read_on_cpu, read_on_gpu)
