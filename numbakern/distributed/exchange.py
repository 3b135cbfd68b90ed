"""One collective call, in which every rank asks and serves."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakern.cache import EmbeddingCache
from numbakern.distributed.collectives import Group
from numbakern.distributed.combine import combine_bags, gather_rows
from numbakern.distributed.messages import FAILED, POOLED, PREFETCH, UNPOOLED, Headers
from numbakern.distributed.route import Route, Router
from numbakern.distributed.serve import serve
from numbakern.runtime.dtypes import INT32
from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.output import Output


class Request(NamedTuple):
    """A rank's arguments, checked but for their values."""

    indices: Buffer
    offsets: Buffer
    batch: int
    kind: int = PREFETCH
    weights: Buffer | None = None
    #: For each feature.
    is_mean: Sequence[bool] = ()
    output: Output | None = None


class Exchange:
    def __init__(
        self,
        group: Group,
        router: Router,
        cache: EmbeddingCache | None,
        cache_id: int,
        raises: bool,
    ) -> None:
        self._group, self._router, self._sharding = group, router, router.sharding
        self._cache, self._cache_id, self._raises = cache, cache_id, raises
        self._lock = threading.Lock()
        #: Set while a call is under way, so that one that is cut short leaves it set.
        self._is_out_of_step = False
        self.bad_inputs = 0

    def run(self, context: Any, read_request: Callable[[], Request]) -> Array | None:
        """An error in reading or routing the request is raised on every rank, before any change."""
        if context.is_capturing:
            raise ValueError("a sharded cache is called during graph capture; expected no capture")
        with self._lock:
            if self._is_out_of_step:
                raise RuntimeError(
                    "an earlier call of this sharded cache was cut short, so that ranks could take "
                    "one call's messages for another's; expected a new process group and cache"
                )
            self._is_out_of_step, error = True, None
            try:
                request = read_request()
                route = Route(context, self._router, *request[:3], self._raises)
                is_weighted = request.weights is not None
                sent = Headers.of(self._cache_id, request.kind, is_weighted, route.totals)
                message, sizes = route.write_message(context, sent, request.weights)
            except Exception as own:
                nothing = np.zeros((self._group.size, 2 * len(self._sharding.dims)), INT32)
                error, sent = own, Headers.of(self._cache_id, FAILED, False, nothing)
            received = self._swap_headers(context, sent)
            if (received.kind == FAILED).any():
                error = self._group.first_error(error)
            else:
                replies = self._ask_and_serve(context, sent, received, message, sizes)
                self.bad_inputs += route.bad_inputs if request.kind != PREFETCH else 0
            self._is_out_of_step = False
        if error is not None:
            raise error
        if request.output is None:
            return None
        target, dims = request.output.target, self._sharding.dims
        if request.kind == POOLED:
            floats = sent.reply_rows() * dims
            combine_bags(context, route, replies, floats, dims, request.is_mean, target)
        elif request.kind == UNPOOLED:
            gather_rows(context, route, replies, target)
        return request.output.deliver()

    def _swap_headers(self, context: Any, sent: Headers) -> Headers:
        words = sent.words()
        sizes = np.full(len(words), words.shape[1])
        source = context.upload(np.append(words, INT32.type(0)))
        found = context.download(self._group.all_to_all(context, source, sizes, sizes))
        received = Headers.from_words(found[:-1].reshape(words.shape))
        if (is_other := received.cache_id != self._cache_id).any():
            raise RuntimeError(
                f"rank {is_other.argmax()} is calling another sharded cache; "
                "expected all ranks to call a group's caches in the same order"
            )
        return received

    def _ask_and_serve(
        self, context: Any, sent: Headers, received: Headers, message: Buffer, sizes: np.ndarray
    ) -> Buffer:
        """The owners' replies to this rank."""
        sharding = self._sharding
        incoming = received.segment_words(sharding.row_words).sum(axis=1)
        requests = self._group.all_to_all(context, message, sizes, incoming)
        replies, floats = serve(context, self._cache, sharding, received, requests)
        if (received.kind == PREFETCH).all():
            return replies
        return self._group.all_to_all(context, replies, floats, sent.reply_rows() @ sharding.dims)
