"""Scratch memory that stays with a stream, so that a short call allocates none.

A stream's order makes one piece safe for call after call. Threads that share a stream may
interleave their launches, so each has its own. Larger needs go to the array's library.
"""

from __future__ import annotations

import threading

from cuda.bindings import driver as cu

from numbakern.runtime.host.cuda.driver import checked

STREAM_BYTES = 4 << 20
#: Pieces are never freed, since nothing tells when a stream has gone.
_MOST_PIECES = 32
_pieces: dict[tuple[int, int, int], int] = {}


def find(gpu_number: int, stream_id: int) -> int:
    """The piece's address, or 0."""
    return _pieces.get((gpu_number, stream_id, threading.get_ident()), 0)


def has_room() -> bool:
    return len(_pieces) < _MOST_PIECES


def add(gpu_number: int, stream_id: int) -> int:
    address = int(checked(cu.cuMemAlloc(STREAM_BYTES)))
    _pieces[gpu_number, stream_id, threading.get_ident()] = address
    return address
