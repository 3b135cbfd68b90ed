"""A request as the kernels see it, and the steps on it that both devices share.

A *position* is a place in `indices`. Searching the cache gives each position its row's address,
which is all that pooling needs.
"""

from typing import NamedTuple

from numbakern.cache.misses import Scratch
from numbakern.cache.sets import State
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32

#: What an index turns out to be. The first two have a row. A resident table is whole on the device.
CACHED, RESIDENT, PRUNED, BAD = range(4)

#: A feature is a row of int64 with these fields. `FIRST_KEY` is -1 for a resident table.
FIRST_KEY, ROWS, ADDRESS, STRIDE, ROW_BYTES, DIM, BITS, COLUMN, FIELDS = range(9)

MODES = ("sum", "mean", "none")
MEAN, UNPOOLED = MODES.index("mean"), MODES.index("none")
#: `FIRST_BAD_OFFSET` and `FIRST_BAD_INDEX` when there is none.
NOWHERE = 2**62


class Request(NamedTuple):
    features: Pointer[i64]  # [feature_count, FIELDS]
    indices: nl.Integers  # [positions]
    starts: Pointer[i64]  # [feature_count * batch + 1] the offsets, repaired
    addresses: Pointer[i64]  # [positions] 0 for a position that contributes nothing
    positions: i64
    feature_count: i64
    batch: i64


class Call(NamedTuple):
    """What the steps before pooling take."""

    state: State
    request: Request
    offsets: nl.Integers  # [feature_count * batch + 1] as given
    scratch: Scratch
    #: Whether the statistics count its hits, misses and bad input.
    counts: i32


class Pooling(NamedTuple):
    weights: Pointer[f32]  # [positions], if not null
    out: nl.Floats  # [batch, columns], or [positions, columns] without pooling
    columns: i64
    mode: i32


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
def clamp_offset(offsets: nl.Integers, number: i64, bags: i64, count: i64) -> tuple[i64, bool]:
    """An offset brought into range, and whether it was bad.

    A running maximum of these repairs the offsets that decrease.
    """
    offset = nl.read_integer(offsets, number)
    clamped = count if number == bags else min(max(offset, 0), count)
    is_misplaced = offset < nl.read_integer(offsets, number - 1) if number else offset != 0
    return clamped, is_misplaced or offset != clamped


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


@nl.device_function
def classify(
    request: Request, feature: Pointer[i64], position: i64, index: i64
) -> tuple[i32, i64, i64]:
    """What a position's index is, its key, and its row's address in its table."""
    if index == -1 or position < request.starts[0] or request.batch == 0:  # or in no bag
        return i32(PRUNED), 0, 0
    if not 0 <= index < feature[ROWS]:
        return i32(BAD), 0, 0
    kind = RESIDENT if feature[FIRST_KEY] < 0 else CACHED
    return i32(kind), feature[FIRST_KEY] + index, feature[ADDRESS] + index * feature[STRIDE]


@nl.device_function
def open_bag(
    request: Request, pooling: Pooling, bag: i64
) -> tuple[Pointer[i64], i64, i64, i64, f32]:
    """A bag's feature, first and end positions, start in the result, and factor.

    Without pooling, each position is a bag.
    """
    if pooling.mode == UNPOOLED:
        return feature_at(request, bag), bag, bag + 1, bag * pooling.columns, f32(1)
    number = u32(u32(bag) // u32(request.batch))  # far quicker than with signs and 64 bits
    feature, sample = request.features + i64(number) * FIELDS, bag - i64(number) * request.batch
    first, end = request.starts[bag], request.starts[bag + 1]
    factor = f32(1) / f32(max(end - first, 1)) if pooling.mode == MEAN else f32(1)
    return feature, first, end, sample * pooling.columns + feature[COLUMN], factor
