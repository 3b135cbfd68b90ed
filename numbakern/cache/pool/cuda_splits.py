"""Bags that are far longer than a request's others, which a GPU splits among blocks.

The host knows only the mean length. So a bag's owner lists its *pieces* instead of pooling it, and
a later kernel pools those, and adds up their partial sums in a fixed order.
"""

from typing import NamedTuple

from numbakern.cache.misses import BAG_PIECES
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOAT32, INT64
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32

_FEWEST_PIECE_ROWS, _MOST_PIECES = 512, 1024
#: Very wide rows get fewer pieces, to bound the scratch memory.
_MOST_PARTIAL_SUMS = 1 << 21
#: So many partial sums are loaded before any is added.
_IN_FLIGHT = 16
_some_sums = nl.local_array(f32, _IN_FLIGHT)


class Splits(NamedTuple):
    control: Pointer[i32]  # of `Misses`
    pieces: Pointer[i32]  # [control[BAG_PIECES], 2] a bag, and the piece's number in it
    partials: Pointer[f32]  # [2 * ceil(positions / piece_rows), widest]
    piece_rows: i64
    #: A longer bag is split.
    longest: i64
    widest: i64


def piece_rows_for(positions: int, widest: int) -> int:
    most = min(max(_MOST_PARTIAL_SUMS // widest, 1), _MOST_PIECES)
    return max(nl.ceil_div(positions, most), _FEWEST_PIECE_ROWS)


def split_bytes(positions: int, piece_rows: int, longest: int, widest: int) -> tuple[int, int]:
    """Of `pieces` and of `partials`."""
    whole = nl.ceil_div(positions, piece_rows)
    return INT64.itemsize * (whole + positions // longest), FLOAT32.itemsize * 2 * widest * whole


@nl.device_function
def count_pieces(splits: Splits, length: i64) -> i32:
    """A 64-bit division would be a call, which takes registers from its whole kernel."""
    return i32(u32(length + splits.piece_rows - 1) // u32(splits.piece_rows))


@nl.device_function
def list_pieces(splits: Splits, bag: i64, length: i64) -> None:
    count = count_pieces(splits, length)
    pieces = splits.pieces + 2 * i64(nl.atomic_add(splits.control + BAG_PIECES, count))
    for piece in nl.span(0, count, 1):
        pieces[2 * piece], pieces[2 * piece + 1] = bag, piece


@nl.device_function
def partial_sums(splits: Splits, first: i64, piece: i64) -> Pointer[f32]:
    """Of a bag that starts at position `first`, and has several pieces.

    In any `piece_rows` positions, one such bag at most has its first piece start, and one another.
    """
    row = 2 * (first // splits.piece_rows + piece) + (piece == 0)
    return splits.partials + row * splits.widest


@nl.device_function
def add_partials(splits: Splits, first: i64, count: i64, column: i32) -> f32:
    total, sums = partial_sums(splits, first, 0)[column], _some_sums()
    later = partial_sums(splits, first, 1) + column
    for start in nl.span(0, count - 1, _IN_FLIGHT):
        for i in nl.unroll(_IN_FLIGHT):
            sums[i] = later[2 * min(start + i, count - 2) * splits.widest]
        for i in nl.unroll(_IN_FLIGHT):
            total += sums[i] if start + i < count - 1 else f32(0)
    return total
