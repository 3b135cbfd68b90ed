"""Combine: add up each bag's partial sums, in order of rank, so that results repeat exactly."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakern.distributed.messages import starts_of, table_of
from numbakern.distributed.route import NONE, Route
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import INT64
from numbakern.runtime.host.buffer import Buffer
from numbakern.runtime.lang import Pointer, f32, i32, i64

#: A feature is a row of int64 with these fields.
_DIM, _COLUMN, _IS_MEAN, _FIELDS = range(4)
#: About how many values a CPU task reads, and how many of them it takes in a nanosecond.
_TASK_VALUES, _VALUES_PER_NANOSECOND = 16384, 2


class _Partials(NamedTuple):
    replies: Pointer[f32]
    reply_starts: Pointer[i64]  # [ranks, feature_count]
    slots: Pointer[i32]  # [bags, ranks] the bag's row in each owner's reply for its feature
    slot_stride: i64
    ranks: i64
    features: Pointer[i64]  # [feature_count, _FIELDS]
    feature_count: i64
    batch: i64


@nl.device_function
def _my_columns(dim: i64) -> range:
    return range(nl.subgroup_lane(), dim, nl.subgroup_size())


@jit.GridStrideKernel
def add_partial_sums(
    task: i64,
    partials: _Partials,
    starts: Pointer[i64],
    out: Pointer[f32],
    columns: i64,
    chunk_bags: i64,
) -> None:
    """out[bag] = the sum over owners of the bag's partial sum, over its length for a mean.

    starts: [bags + 1]. out: [batch, columns]. A subgroup owns a chunk of bags, and a lane always
    has the same columns.
    """
    nl.wait_for_inputs()
    bags = partials.feature_count * partials.batch
    for chunk in nl.my_chunks(task, nl.ceil_div(bags, chunk_bags)):
        for bag in range(chunk * chunk_bags, min((chunk + 1) * chunk_bags, bags)):
            number = bag // partials.batch
            feature, sample = partials.features + number * _FIELDS, bag - number * partials.batch
            dim, sums = feature[_DIM], out + (sample * columns + feature[_COLUMN])
            for column in _my_columns(dim):
                sums[column] = f32(0)
            for owner in range(partials.ranks):
                slot = partials.slots[bag * partials.slot_stride + owner]
                if slot != NONE:
                    start = partials.reply_starts[owner * partials.feature_count + number]
                    partial = partials.replies + (start + slot * dim)
                    for column in _my_columns(dim):
                        sums[column] += partial[column]
            if feature[_IS_MEAN]:
                factor = f32(1) / f32(max(starts[bag + 1] - starts[bag], 1))
                for column in _my_columns(dim):
                    sums[column] *= factor


def _launch(context: Any, partials: _Partials, route: Route, out: Buffer) -> None:
    bags = partials.feature_count * partials.batch
    bag_values = max(partials.ranks * out.size // max(bags, 1), 1)
    chunk_bags = 1 if context.is_gpu else max(_TASK_VALUES // bag_values, 1)
    chunks, nanoseconds = nl.ceil_div(bags, chunk_bags), _TASK_VALUES / _VALUES_PER_NANOSECOND
    arguments = partials, route.starts, out, out.shape[1], chunk_bags
    context.launch_chunks(add_partial_sums, chunks, nanoseconds, *arguments)
    context.flush()


def combine_bags(
    context: Any,
    route: Route,
    replies: Buffer,
    floats: np.ndarray,
    dims: np.ndarray,
    is_mean: Sequence[bool],
    out: Buffer,
) -> None:
    """`floats` has the size of each segment's reply, as [ranks, features]."""
    ranks, reply_starts = len(floats), context.upload(starts_of(floats))
    features = context.upload(table_of(dims, starts_of(dims), np.array(is_mean)))
    partials = _Partials(
        replies, reply_starts, route.slots, ranks + 1, ranks, features, len(dims), route.batch
    )
    _launch(context, partials, route, out)


def gather_rows(context: Any, route: Route, replies: Buffer, out: Buffer) -> None:
    """Without pooling, each index is a bag, as if of one feature and one owner."""
    reply_starts = context.upload(np.zeros(1, INT64))
    features = context.upload(table_of(out.shape[1], 0, False))
    partials = _Partials(replies, reply_starts, route.places, 1, 1, features, 1, route.positions)
    _launch(context, partials, route, out)
