"""Serve: merge all ranks' segments into one request, pool it, and pack the replies.

A cache takes the same number of bags for every feature, so empty ones make up the difference.
"""

from typing import Any

import numpy as np

from numbakern.cache import EmbeddingCache
from numbakern.distributed.collectives import message_buffer
from numbakern.distributed.messages import (
    PREFETCH,
    UNPOOLED,
    Headers,
    starts_of,
    table_of,
)
from numbakern.distributed.sharding import Sharding
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOAT32, INT32, INT64
from numbakern.runtime.host.buffer import Buffer
from numbakern.runtime.lang import Pointer, f32, i32, i64

#: A segment to merge is a row of int64: its start in the message, its header's fields, and its
#: place in the merged request, where it also writes the offsets of any empty bags after it.
_START, _BAGS, _INDICES, _IS_WEIGHTED, _FIRST_BAG, _OFFSETS, _FIRST_INDEX, _MERGE_FIELDS = range(8)
#: A segment's reply is a row of int64: its shape, and its start in the results and in the replies.
_ROWS, _DIM, _RESULT_AT, _REPLY_AT, _REPLY_FIELDS = range(5)
#: Segments are split until the largest has about this many words in a chunk.
_CHUNK_WORDS = 4096
#: Of a CPU thread, in a nanosecond.
_WORDS_PER_NANOSECOND = 2


@nl.device_function
def _share(count: i64, split: i64, splits: i64) -> tuple[i64, i64]:
    """The first and the end of one split's items."""
    size = nl.ceil_div(count, splits)
    return split * size, min((split + 1) * size, count)


@nl.device_function
def _over_lanes(bounds: tuple[i64, i64]) -> range:
    return range(bounds[0] + nl.subgroup_lane(), bounds[1], nl.subgroup_size())


@jit.GridStrideKernel
def merge_segments(
    task: i64,
    segments: Pointer[i64],
    count: i64,
    splits: i64,
    message: Pointer[i32],
    row_words: i64,
    offsets: Pointer[i32],
    indices: Pointer[i32],
    weights: Pointer[f32],
) -> None:
    """Copy segments into one feature-major request. Those without weights get ones.

    segments: [count, _MERGE_FIELDS]. indices: [positions, row_words]. weights: [positions] or null.
    A subgroup owns one of a segment's splits.
    """
    nl.wait_for_inputs()
    for chunk in nl.my_chunks(task, count * splits):
        segment, split = segments + chunk // splits * _MERGE_FIELDS, chunk % splits
        bags, size, first = segment[_BAGS], segment[_INDICES], segment[_FIRST_INDEX]
        starts, own_offsets = message + segment[_START], offsets + segment[_FIRST_BAG]
        for bag in _over_lanes(_share(segment[_OFFSETS], split, splits)):
            own_offsets[bag] = first + (starts[bag] if bag < bags else size)
        rows, own_indices = starts + bags, indices + first * row_words
        for word in _over_lanes(_share(size * row_words, split, splits)):
            own_indices[word] = rows[word]
        if nl.address_of(weights):
            given, is_weighted = nl.cast(rows + size * row_words, f32), segment[_IS_WEIGHTED]
            for at in _over_lanes(_share(size, split, splits)):
                weights[first + at] = given[at] if is_weighted else f32(1)


@jit.GridStrideKernel
def pack_replies(
    task: i64,
    segments: Pointer[i64],
    count: i64,
    splits: i64,
    results: Pointer[f32],
    columns: i64,
    replies: Pointer[f32],
) -> None:
    """Copy each segment's block of the results to its place in the replies.

    segments: [count, _REPLY_FIELDS]. results: [rows, columns]. A subgroup owns one of a segment's
    splits, and its lanes stride over a row.
    """
    nl.wait_for_inputs()
    for chunk in nl.my_chunks(task, count * splits):
        segment = segments + chunk // splits * _REPLY_FIELDS
        first, end = _share(segment[_ROWS], chunk % splits, splits)
        dim = segment[_DIM]
        for row in range(first, end):
            source = results + (segment[_RESULT_AT] + row * columns)
            target = replies + (segment[_REPLY_AT] + row * dim)
            for column in _over_lanes((0, dim)):
                target[column] = source[column]


def _launch(
    context: Any, kernel: jit.GridStrideKernel, segments: np.ndarray, words: np.ndarray, *rest: Any
) -> None:
    """`words` has the number that each segment writes."""
    splits = max(nl.ceil_div(int(words.max()), _CHUNK_WORDS), 1)
    chunks, table = words.size * splits, context.upload(segments)
    nanoseconds = int(words.sum()) / (_WORDS_PER_NANOSECOND * chunks)
    context.launch_chunks(kernel, chunks, nanoseconds, table, words.size, splits, *rest)
    context.flush()


def serve(
    context: Any,
    cache: EmbeddingCache | None,
    sharding: Sharding,
    headers: Headers,
    message: Buffer,
) -> tuple[Buffer, np.ndarray]:
    """The replies to `message`, and how many floats are for each rank."""
    own, row_words = sharding.own_features, sharding.row_words
    floats, dims = headers.reply_rows() * sharding.dims, sharding.dims[own, None]
    replies = message_buffer(context, floats, FLOAT32)

    def by_feature(values: np.ndarray) -> np.ndarray:
        return values.T[own]

    starts, reply_starts = starts_of(headers.segment_words(row_words)), starts_of(floats)
    for kind in sorted(set(headers.kind[headers.indices.any(axis=1), 0].tolist())):
        assert cache is not None  # since no rank sends indices to one without rows
        is_of_kind = headers.kind == kind
        bags, sizes = (
            by_feature(headers.bags * is_of_kind),
            by_feature(headers.indices * is_of_kind),
        )
        is_weighted = (headers.is_weighted * is_of_kind).T
        batch, count = int(bags.sum(axis=1).max()), int(sizes.sum())
        first_samples, first_indices = bags.cumsum(axis=1) - bags, starts_of(sizes)
        first_bags = first_samples + batch * np.arange(len(own))[:, None]
        written = bags.copy()
        written[:, -1] = batch - first_samples[:, -1]
        written[-1, -1] += 1  # the request's last offset
        offsets = context.empty((len(own) * batch + 1,), INT32)
        indices = context.empty((count,), INT32 if row_words == 1 else INT64)
        weights = context.empty((count,), FLOAT32) if is_weighted.any() else None
        segments = table_of(
            by_feature(starts), bags, sizes, is_weighted, first_bags, written, first_indices
        )
        merged = offsets, indices, nl.ABSENT if weights is None else weights
        _launch(context, merge_segments, segments, sizes + written, message, row_words, *merged)
        if kind == PREFETCH:
            cache.prefetch(indices.array, offsets.array)
            continue
        if kind == UNPOOLED:
            mode, rows, shape = "none", sizes, (count, int(dims[0, 0]))
            result_starts = first_indices * dims
        else:
            mode, rows, shape = "sum", bags, (batch, int(dims.sum()))
            result_starts = first_samples * shape[1] + starts_of(dims)
        results, factors = context.empty(shape, FLOAT32), weights and weights.array
        cache.lookup(indices.array, offsets.array, mode=mode, weights=factors, out=results.array)
        segments = table_of(rows, dims, result_starts, by_feature(reply_starts))
        _launch(context, pack_replies, segments, rows * dims, results, shape[1], replies)
    return replies, floats.sum(axis=1)
