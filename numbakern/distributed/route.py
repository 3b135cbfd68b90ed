"""Route: a counting sort of each bag's indices by owner, into the segments of messages.py."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakern.distributed.collectives import message_buffer
from numbakern.distributed.messages import UNPOOLED, Headers, starts_of, table_of
from numbakern.distributed.sharding import Sharding
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import INT32, INT64, INTEGERS
from numbakern.runtime.host.buffer import Buffer
from numbakern.runtime.host.dispatch import to_host
from numbakern.runtime.lang import Pointer, i32, i64, u8

#: In `rows`, an index that adds nothing, and one that is out of range. In `slots`, none.
NONE, _BAD = -1, -2
_NONE_BYTE = 0xFF
#: A feature is a row of int64: the number of valid indices, the address of the table's pruning map
#: or 0, whether that is int64, and from then on each rank's first row.
_INDEX_LIMIT, _REMAPPING, _IS_WIDE, _BOUNDS = range(4)
#: A segment is a row of int64: where its three parts start in the message, and how many indices the
#: segments before it have.
_STARTS_AT, _ROWS_AT, _WEIGHTS_AT, _INDICES_BEFORE, _SEGMENT_FIELDS = range(5)
#: About how many positions a CPU task takes, and how long each takes it.
_TASK_POSITIONS, _POSITION_NANOSECONDS = 4096, 3


class _Routing(NamedTuple):
    """Where an array has ``ranks + 1`` entries for a bag, the last is for what is sent nowhere."""

    features: Pointer[i64]  # [feature_count, _BOUNDS + ranks]
    starts: Pointer[i64]  # [feature_count * batch + 1] the offsets, repaired
    owners: Pointer[i32]  # [positions]
    rows: Pointer[i64]  # [positions] within the owner's block
    #: [bags, ranks + 1] a bag's indices for each owner; then their first position in the segment
    counts: Pointer[i32]
    slots: Pointer[i32]  # [bags, ranks + 1] the bag's number in the segment
    #: [ranks, 2, feature_count] each segment's bags and indices; then the number of bad indices
    totals: Pointer[i32]
    feature_count: i64
    batch: i64
    ranks: i64
    chunks: i64
    chunk_bags: i64


@nl.device_function
def _bags_of(routing: _Routing, chunk: i64) -> range:
    bags = routing.feature_count * routing.batch
    return range(chunk * routing.chunk_bags, min((chunk + 1) * routing.chunk_bags, bags))


@nl.device_function
def _locate(feature: Pointer[i64], ranks: i64, index: i64) -> tuple[i64, i64]:
    """An index's owner, and its row in the owner's block."""
    if not -1 <= index < feature[_INDEX_LIMIT]:
        return ranks, i64(_BAD)
    remapping = nl.Integers(nl.cast(feature[_REMAPPING], u8), i32(feature[_IS_WIDE]), i32(1), 0)
    row = nl.read_index(remapping, index) if index >= 0 else index
    if row < 0:
        return ranks, i64(NONE)
    # Bisection for the last rank that starts at or before the row, in steps that ignore the data.
    owner, candidates = 0, ranks
    while candidates > 1:
        half = candidates >> 1
        owner += half & (feature[_BOUNDS + owner + half] - 1 - row) >> 63
        candidates -= half
    return owner, row - feature[_BOUNDS + owner]


@jit.GridStrideKernel
def count_by_owner(task: i64, routing: _Routing, indices: nl.Integers) -> None:
    """Find each position's owner and row, and count each bag's positions by owner.

    indices, owners, rows: [positions]. counts and totals start as zeros. A subgroup owns a chunk of
    bags, and their counts.
    """
    nl.wait_for_inputs()
    ranks, bad = routing.ranks, 0
    for chunk in nl.my_chunks(task, routing.chunks):
        for bag in _bags_of(routing, chunk):
            feature = routing.features + bag // routing.batch * (_BOUNDS + ranks)
            counts, end = routing.counts + bag * (ranks + 1), routing.starts[bag + 1]
            for first in range(routing.starts[bag], end, nl.subgroup_size()):
                position, owner = first + nl.subgroup_lane(), ranks
                if position < end:
                    owner, row = _locate(feature, ranks, nl.read_integer(indices, position))
                    routing.owners[position], routing.rows[position] = owner, row
                    bad += row == _BAD
                nl.subgroup_increment(counts, i32(owner))
    nl.subgroup_add(routing.totals + ranks * 2 * routing.feature_count, i32(bad))


@jit.GridStrideKernel
def scan_counts(task: i64, routing: _Routing) -> None:
    """Exclusive prefix sums over each segment's bags: of their counts, and of those that have any.

    counts, slots: [bags, ranks + 1]. A subgroup owns a segment, and its totals.
    """
    nl.wait_for_inputs()
    for segment in nl.my_chunks(task, routing.feature_count * routing.ranks):
        feature, owner = segment // routing.ranks, segment % routing.ranks
        bags, positions = 0, 0
        for first in range(0, routing.batch, nl.subgroup_size()):
            sample = first + nl.subgroup_lane()
            at = (feature * routing.batch + sample) * (routing.ranks + 1) + owner
            count = routing.counts[at] if sample < routing.batch else i32(0)
            positions_before, new_positions = nl.subgroup_prefix_sum(count)
            bags_before, new_bags = nl.subgroup_prefix_sum(i32(count > 0))
            if sample < routing.batch:
                routing.counts[at] = positions + positions_before
                routing.slots[at] = bags + bags_before if count else NONE
            bags, positions = bags + new_bags, positions + new_positions
        if nl.subgroup_lane() == 0:
            totals = routing.totals + (2 * owner * routing.feature_count + feature)
            totals[0], totals[routing.feature_count] = bags, positions


@jit.GridStrideKernel
def write_segments(
    task: i64,
    routing: _Routing,
    segments: Pointer[i64],
    weights: Pointer[i32],
    row_words: i64,
    message: Pointer[i32],
    places: Pointer[i32],
) -> None:
    """Scatter bags' starts, rows and weights into their segments, in the order that they had.

    segments: [ranks, feature_count, _SEGMENT_FIELDS]. weights: [positions] as bits, or null.
    places: [positions] or null, for each index's number among all that are sent. A subgroup owns a
    chunk of bags.
    """
    nl.wait_for_inputs()
    ranks, owner_step = routing.ranks, routing.feature_count * _SEGMENT_FIELDS
    for chunk in nl.my_chunks(task, routing.chunks):
        for bag in _bags_of(routing, chunk):
            of_feature = segments + bag // routing.batch * _SEGMENT_FIELDS
            counts, end = routing.counts + bag * (ranks + 1), routing.starts[bag + 1]
            for rank in range(nl.subgroup_lane(), ranks, nl.subgroup_size()):
                slot = routing.slots[bag * (ranks + 1) + rank]
                if slot != NONE:
                    message[of_feature[rank * owner_step + _STARTS_AT] + slot] = counts[rank]
            nl.sync_subgroup()
            for first in range(routing.starts[bag], end, nl.subgroup_size()):
                position = first + nl.subgroup_lane()
                owner = routing.owners[position] if position < end else i32(ranks)
                place = nl.subgroup_increment(counts, owner)
                if owner < ranks:
                    segment, row = of_feature + owner * owner_step, routing.rows[position]
                    words = message + (segment[_ROWS_AT] + place * row_words)
                    words[0] = i32(row)
                    if row_words == 2:
                        words[1] = i32(row >> 32)
                    if nl.address_of(weights):
                        message[segment[_WEIGHTS_AT] + place] = weights[position]
                    if nl.address_of(places):
                        places[position] = segment[_INDICES_BEFORE] + place


class Router:
    """What a rank keeps on its device to route requests."""

    def __init__(
        self, context: Any, sharding: Sharding, remappings: Sequence[np.ndarray | None]
    ) -> None:
        self.sharding = sharding
        self._remappings = [some if some is None else context.upload(some) for some in remappings]
        #: For each table, the number of indices that a request may have.
        self.limits = [
            int(bounds[-1]) if some is None else len(some)
            for bounds, some in zip(sharding.bounds, remappings, strict=True)
        ]
        maps = [
            (some.address, some.dtype == INT64) if some else (0, 0) for some in self._remappings
        ]
        tables = np.column_stack([self.limits, maps, sharding.bounds[:, :-1]])
        self.features = context.upload(tables[sharding.feature_tables])
        context.download(self.features)  # waits, since requests may come on any stream


def _repair_offsets(offsets: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The offsets as `EmbeddingCache` takes them under "skip", and which of them were bad."""
    clamped = np.minimum(np.maximum(offsets, 0, dtype=INT64), count)
    clamped[-1] = count
    is_bad = offsets != clamped
    is_bad[0] |= offsets[0] != 0
    is_bad[1:] |= offsets[1:] < offsets[:-1]
    return np.maximum.accumulate(clamped), is_bad


class Route:
    """One request, counted by owner. With `raises`, bad input raises; otherwise it is counted."""

    def __init__(
        self,
        context: Any,
        router: Router,
        indices: Buffer,
        offsets: Buffer,
        batch: int,
        raises: bool,
    ) -> None:
        given, self._sharding = context.download(offsets), router.sharding
        starts, is_bad = _repair_offsets(given, indices.size)
        if raises and is_bad.any():
            raise ValueError(
                f"offsets[{is_bad.argmax()}] is {given[is_bad.argmax()]}; expected offsets that "
                f"start at 0, never decrease and end at len(indices), which is {indices.size}"
            )
        ranks, features, bags = router.sharding.ranks, len(router.sharding.dims), len(starts) - 1
        self.batch, self.positions, self.starts = batch, indices.size, context.upload(starts)
        owners, rows = context.empty(indices.shape, INT32), context.empty(indices.shape, INT64)
        counts, self.slots = (context.empty((bags, ranks + 1), INT32) for _ in range(2))
        totals = context.empty((ranks * 2 * features + 1,), INT32)
        context.fill_bytes(counts, 0)
        context.fill_bytes(totals, 0)
        work = indices.size + bags * ranks
        chunk_bags = 1 if context.is_gpu else max(_TASK_POSITIONS * bags // max(work, 1), 1)
        chunks = nl.ceil_div(bags, chunk_bags)
        self._chunk_nanoseconds = _POSITION_NANOSECONDS * work // max(chunks, 1)
        arrays = router.features, self.starts, owners, rows, counts, self.slots, totals
        routing = self._routing = _Routing(*arrays, features, batch, ranks, chunks, chunk_bags)
        context.launch_chunks(
            count_by_owner, chunks, self._chunk_nanoseconds, routing, nl.integers(indices)
        )
        context.launch_chunks(scan_counts, features * ranks, batch, routing)
        found = context.download(totals)
        if raises and found[-1]:
            position = int((context.download(rows) == _BAD).argmax())
            feature = np.searchsorted(starts[:-1:batch], position, "right") - 1
            number = router.sharding.feature_tables[feature]
            raise IndexError(
                f"indices[{position}] is {to_host('indices', indices.array, INTEGERS)[position]}; "
                f"expected -1 or a row of table {number}, which has {router.limits[number]}"
            )
        self.totals = found[:-1].reshape(ranks, -1)
        self.bad_inputs = int(np.count_nonzero(is_bad) + found[-1])
        #: Without pooling, each index's row in the replies, once the message is written.
        self.places: Any = nl.ABSENT

    def write_message(
        self, context: Any, headers: Headers, weights: Buffer | None
    ) -> tuple[Buffer, np.ndarray]:
        """The segments for all owners, and how many words are for each."""
        row_words = self._sharding.row_words
        words = headers.segment_words(row_words)
        starts_at = starts_of(words)
        rows_at = starts_at + headers.bags
        weights_at = rows_at + row_words * headers.indices
        segments = table_of(starts_at, rows_at, weights_at, starts_of(headers.indices))
        message = message_buffer(context, words, INT32)
        if headers.kind[0, 0] == UNPOOLED:
            self.places = context.empty((self.positions,), INT32)
            context.fill_bytes(self.places, _NONE_BYTE)
        context.launch_chunks(
            write_segments,
            self._routing.chunks,
            self._chunk_nanoseconds,
            self._routing,
            context.upload(segments),
            nl.ABSENT if weights is None else weights,
            row_words,
            message,
            self.places,
        )
        context.flush()
        return message, words.sum(axis=1)
