"""A launch's arguments are laid out as C would lay them out."""

import struct
from types import SimpleNamespace

from numba import types

from numbakern.runtime.cuda.packing import packer, partial_packer
from numbakern.runtime.language import Pointer, f32, i32, i64, u8

PARAMETERS = (i32, types.Tuple([Pointer[u8], types.Tuple([f32, i64])]), Pointer[f32], i32)
ARRAY = SimpleNamespace(data=SimpleNamespace(ptr=2**63 + 8))
EXPECTED = struct.pack("<Q i4x Q f4x q Q i", 44, -1, 2**63 + 8, 0.5, -7, 16, 3)


def test_nested_tuples_are_spread_and_aligned():
    buffer = bytearray(len(EXPECTED))
    packer(PARAMETERS)(buffer, (-1, (ARRAY, (0.5, -7)), 16, 3))
    assert buffer == EXPECTED


def test_a_partial_packer_fills_in_what_changes():
    buffer = bytearray(b"x" * len(EXPECTED))
    pack = partial_packer(PARAMETERS, lambda seed, array: (-1, (array, (0.5, seed)), 16, 3))
    pack(buffer, -7, ARRAY)
    assert buffer == EXPECTED
