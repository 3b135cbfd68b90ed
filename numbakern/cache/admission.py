"""The steps of a lookup or a prefetch that give each index the address of its row."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable
from typing import Any

from numbakern.cache import sets
from numbakern.cache.backends import BACKENDS
from numbakern.cache.misses import Scratch, scratch_bytes
from numbakern.cache.requests import NOWHERE, Call, Request
from numbakern.cache.storage import Storage
from numbakern.runtime.operands import Integers
from numbakern.runtime.place import Native, Place


def _describe(
    state: sets.State,
    features: Any,
    feature_count: int,
    indices: Any,
    indices_are_wide: int,
    offsets: Any,
    offsets_are_wide: int,
    starts: Any,
    addresses: Any,
    memory: Any,
    positions: int,
    capacity: int,
    batch: int,
    counts: int,
) -> Call:
    """It only places its arguments, so that `partial_packer` can stand in for it."""
    listed = Integers(indices, indices_are_wide, 1, 0)
    request = Request(features, listed, starts, addresses, positions, feature_count, batch)
    bounds = Integers(offsets, offsets_are_wide, 1, 0)
    return Call(state, request, bounds, Scratch(memory, capacity), counts)


class Admission:
    """With `raises`, bad input is refused before any row or statistic changes."""

    def __init__(self, place: Place, storage: Storage, raises: bool) -> None:
        self._storage, self._raises = storage, raises
        features = place.address(storage.features), len(storage.features)
        self._describe = functools.partial(_describe, storage.state, *features)
        self._only_queues = place.is_gpu and not raises and not storage.staged
        self._queue_steps: Callable[..., None] | None = None

    def run(
        self, place: Place, indices: Native, offsets: Native, batch: int, counts: bool
    ) -> tuple[Request, Any]:
        """Find and fetch the rows, in the storage's turn. The second result may hold some."""
        storage, count = self._storage, indices.size
        capacity = count if storage.plan.sets else 0
        pieces = place.scratch(8 * offsets.size, 8 * count, scratch_bytes(capacity))
        arrays = indices, indices.itemsize >> 3, offsets, offsets.itemsize >> 3
        given = *arrays, *pieces, count, capacity, batch, int(counts)
        if self._only_queues:  # the GPU idles until then, so even describing the call comes after
            if self._queue_steps is None:
                self._queue_steps = BACKENDS[place].bind_steps(place, storage.state, self._describe)
            self._queue_steps(place, count, capacity, given)
            return self._describe(*given).request, None
        backend, call, staged = BACKENDS[place], self._describe(*given), None
        backend.begin(place, call._replace(counts=0) if self._raises else call)
        if self._raises:
            backend.check_indices(place, call)
            self._raise_if_bad(place, indices, offsets, batch)
        backend.find(place, call)
        if storage.staged and capacity:
            staged = backend.stage(place, call.state, call.scratch, storage.staged)
        try:
            backend.settle(place, call)
        except BaseException:  # there may be tags whose rows never came
            storage.forget_rows(place)
            raise
        return call.request, staged

    def _raise_if_bad(self, place: Place, indices: Native, offsets: Native, batch: int) -> None:
        counters = place.download(self._storage.counters)
        if (at := int(counters[sets.FIRST_BAD_OFFSET])) != NOWHERE:
            raise ValueError(
                f"offsets[{at}] is {place.download(offsets)[at]}; expected offsets that "
                f"start at 0, never decrease and end at len(indices), which is {indices.size}"
            )
        if (at := int(counters[sets.FIRST_BAD_INDEX])) != NOWHERE:
            feature = bisect.bisect_right(place.download(offsets)[:-1:batch], at) - 1
            number = self._storage.plan.feature_tables[feature]
            raise IndexError(
                f"indices[{at}] is {place.download(indices)[at]}; expected -1 or a row of "
                f"table {number}, which has {self._storage.tables[number].rows}"
            )
