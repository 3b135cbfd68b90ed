"""A request as the kernels see it.

A *position* is a place in `indices`. Probe and populate give each position its row's address, which
is all that pooling needs.
"""

from typing import NamedTuple

from numbakern.cache.metadata import State
from numbakern.cache.misses import Scratch
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64, u32

#: A feature is a row of int64 with these fields. `FIRST_KEY` is -1 for a resident table.
FIRST_KEY, ROWS, ADDRESS, STRIDE, ROW_BYTES, DIM, ROW_TYPE, COLUMN = range(8)
#: The address of a pruned table's map, or 0, and whether it is int64. `ROWS` is then its length.
REMAPPING, IS_REMAPPING_WIDE = range(8, 10)
#: Where the host finds a cached table's rows, if they are memory-mapped, or else zeros.
MAPPED_ADDRESS, MAPPED_STRIDE, MAPPED_BYTES, FIELDS = range(10, 14)
#: `Request.addresses` is followed by room for this many, which the CPU may read to prefetch.
SPARE_ADDRESSES = 64


class Request(NamedTuple):
    features: Pointer[i64]  # [feature_count, FIELDS]
    indices: nl.Integers  # [positions]
    starts: Pointer[i64]  # [feature_count * batch + 1] the offsets, repaired
    addresses: Pointer[i64]  # [positions] 0 for a position that contributes nothing
    positions: i64
    feature_count: i64
    batch: i64


class LookupArgs(NamedTuple):
    """What the probe and populate steps of a lookup or a prefetch take."""

    state: State
    request: Request
    offsets: nl.Integers  # [feature_count * batch + 1] as given
    scratch: Scratch
    #: Whether the statistics count its hits, misses and bad input.
    updates_stats: i32


def batch_of(offsets: int, features: int) -> int:
    """The bags for each feature, given the number of offsets."""
    batch, spare = divmod(offsets - 1, features)
    if spare or batch < 0:
        raise ValueError(
            f"offsets has {offsets} entries; expected features * batch + 1, "
            f"with {features} features"
        )
    return batch


@nl.device_function
def feature_at(request: Request, position: i64) -> Pointer[i64]:
    """The feature whose bags hold `position`."""
    low, high = i32(0), i32(request.feature_count - 1)
    while low < high:
        middle = i32(u32(low + high + 1) >> 1)
        if request.starts[middle * request.batch] <= position:
            low = middle
        else:
            high = i32(middle - 1)
    return request.features + low * FIELDS
