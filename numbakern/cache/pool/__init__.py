"""Pool: decode the row at each position's address, and add up each bag's rows in float32."""

from typing import NamedTuple

from numbakern.cache import requests
from numbakern.cache.requests import Request, feature_at
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32

MODES = ("sum", "mean", "none")
MEAN, UNPOOLED = MODES.index("mean"), MODES.index("none")


class Pooling(NamedTuple):
    weights: Pointer[f32]  # [positions], if not null
    out: nl.Floats  # [batch, columns], or [positions, columns] without pooling
    columns: i64
    mode: i32


@nl.device_function
def describe_bag(
    request: Request, pooling: Pooling, bag: i64
) -> tuple[Pointer[i64], i64, i64, i64, f32]:
    """A bag's feature, first and end positions, start in the result, and factor.

    Without pooling, each position is a bag.
    """
    if pooling.mode == UNPOOLED:
        return feature_at(request, bag), bag, bag + 1, bag * pooling.columns, f32(1)
    number = u32(u32(bag) // u32(request.batch))  # far quicker than with signs and 64 bits
    feature, sample = (
        request.features + i64(number) * requests.FIELDS,
        bag - i64(number) * request.batch,
    )
    first, end = request.starts[bag], request.starts[bag + 1]
    factor = f32(1) / f32(max(end - first, 1)) if pooling.mode == MEAN else f32(1)
    return feature, first, end, sample * pooling.columns + feature[requests.COLUMN], factor
