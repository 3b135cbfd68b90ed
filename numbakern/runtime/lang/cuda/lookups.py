"""The GPU's table lookups and byte negation."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

from numbakern.runtime.lang.core import (
    Pointer,
    PointerType,
    constant_words,
    device_function,
    i32,
    i64,
    intrinsic,
    u32,
)
from numbakern.runtime.lang.cuda.ptx import (
    block_size,
    load_2_words,
    load_4_words,
    permute,
    shared_array,
    store_4_words,
    sync_block,
    thread_index,
)
from numbakern.runtime.lang.loops import span

_GLOBAL_SPACE = 1


def nibble_lookup(table: bytes) -> Callable[..., Any]:
    a, b, c, d = struct.unpack("<4I", bytes(byte & 0x7F for byte in table))
    is_signed = max(table) >= 0x80
    if is_signed and not min(table[:8]) >= 0x80 > max(table[8:]):
        raise ValueError("a table's top bits must all be clear, or be set in just its first half")

    @device_function
    def four(nibbles: u32, flipped: u32) -> u32:
        """`permute` picks among eight bytes. For a nibble with its top bit set, it spreads a
        byte's top bit, which gives zero here.
        """
        return u32(permute(a, b, nibbles) + permute(c, d, flipped))

    def look_up(word: u32, shift: i32) -> u32:
        """All eight nibbles are looked up, so that the calls for both shifts share the work."""
        nibbles, flipped = u32(word), u32(word ^ 0x88888888)
        early, late = four(nibbles, flipped), four(nibbles >> 16, flipped >> 16)
        found = permute(early, late, 0x7531 if shift else 0x6420)
        return u32(found | u32(flipped << 4 - shift) & 0x80808080) if is_signed else found

    return look_up


def staged_table(entries: int, width: int, words: Callable[[], list[int]]) -> tuple[Any, Any]:
    """Make `stage` and `read`. In global memory, lanes on different lines would take turns."""
    staged = shared_array(u32, entries * width)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return constant_words(builder, words(), _GLOBAL_SPACE)

    stored = intrinsic(lambda: (PointerType(u32)(), emit))

    @device_function
    def stage() -> None:
        for at in span(4 * thread_index(), entries * width, 4 * block_size()):
            store_4_words(staged() + at, load_4_words(stored() + at))
        sync_block()

    def read(source: Pointer[u32], byte: i64, bit: u32) -> u32:
        entry = source[byte >> 2] >> 8 * (byte & 3) & 0xFF
        if width == 1:
            return staged()[u32(entry | bit << 8)]
        first, second = load_2_words(staged() + u32(2 * entry))
        return second if bit else first

    return stage, read


def negate_bytes(word: u32, bits: u32, first: i32) -> u32:
    """The product moves bit i to the top of byte i, and `permute` spreads it over that byte."""
    chosen = permute((u32(bits) >> first & 0xF) * 0x10204080, 0, 0xBA98)
    return u32(word & ~chosen | 0x01010100 - word & chosen)
