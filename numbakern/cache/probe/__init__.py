"""Probe: check a request, and search each index's set for its row.

A hit gets its slot's address. A miss gets its row's address in the table, and goes on the list for
the populate step.
"""

from numbakern.cache import requests
from numbakern.cache.misses import Misses
from numbakern.cache.requests import Request
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64

#: What an index turns out to be. The first two have a row. A resident table is whole on the device.
CACHED, RESIDENT, PRUNED, BAD = range(4)


@nl.device_function
def clamp_offset(offsets: nl.Integers, number: i64, bags: i64, count: i64) -> tuple[i64, bool]:
    """An offset brought into range, and whether it was bad.

    A running maximum of these repairs the offsets that decrease.
    """
    offset = nl.read_integer(offsets, number)
    clamped = count if number == bags else min(max(offset, 0), count)
    is_misplaced = offset < nl.read_integer(offsets, number - 1) if number else offset != 0
    return clamped, is_misplaced or offset != clamped


@nl.device_function
def _stored_row(feature: Pointer[i64], index: i64) -> i64:
    if not feature[requests.REMAPPING]:
        return index
    if feature[requests.IS_REMAPPING_WIDE]:
        return nl.cast(feature[requests.REMAPPING], i64)[index]
    return i64(nl.cast(feature[requests.REMAPPING], i32)[index])


@nl.device_function
def classify(
    request: Request, feature: Pointer[i64], position: i64, index: i64
) -> tuple[i32, i64, i64]:
    """What a position's index is, its key, and its row's address in its table."""
    if index == -1 or position < request.starts[0] or request.batch == 0:  # or in no bag
        return i32(PRUNED), 0, 0
    if not 0 <= index < feature[requests.ROWS]:
        return i32(BAD), 0, 0
    row = _stored_row(feature, index)
    if row < 0:
        return i32(PRUNED), 0, 0
    kind = RESIDENT if feature[requests.FIRST_KEY] < 0 else CACHED
    return (
        i32(kind),
        feature[requests.FIRST_KEY] + row,
        feature[requests.ADDRESS] + row * feature[requests.STRIDE],
    )


@nl.device_function
def record_span(misses: Misses, number: i64, feature: Pointer[i64], key: i64) -> None:
    """List the host's address and the size of a mapped row, in place of the hash tables."""
    span, row = nl.cast(misses.hash_tables, i64) + 2 * number, key - feature[requests.FIRST_KEY]
    span[0] = feature[requests.MAPPED_ADDRESS] + row * feature[requests.MAPPED_STRIDE]
    span[1] = feature[requests.MAPPED_BYTES]
