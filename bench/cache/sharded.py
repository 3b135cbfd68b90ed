"""A sharded cache of one rank, against the plain cache."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

from bench.cache.trials import Bags, Prepared, repeated, repeats
from bench.cache.workload import Workload
from numbakern.distributed import ShardedEmbeddingCache, api


def _start_group(torch: Any, is_gpu: bool) -> None:
    dist = torch.distributed
    if not dist.is_initialized():
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[name] = "lo0" if sys.platform == "darwin" else "lo"
        backend = "cpu:gloo,cuda:nccl" if is_gpu else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(dist.destroy_process_group)


def one_rank(work: Workload, bags: Bags, exchanges: bool) -> Prepared:
    """All hits. If it `exchanges`, the rank takes every step of a larger group, with itself."""
    setting, (request,) = work.setting, bags.requests(work, 1)
    _start_group(setting.torch, setting.is_gpu)
    plain = work.cache("lru")
    with mock.patch.object(api, "_FEWEST_TO_EXCHANGE", 1 if exchanges else api._FEWEST_TO_EXCHANGE):
        sharded = work.cache("lru", kind=ShardedEmbeddingCache)
    out = setting.xp.empty((bags.batch, len(work.tables) * work.dim), np.float32)
    arrays = [setting.to_torch(array) for array in (*request, out)]
    ours, theirs = (
        functools.partial(cache.lookup, *arrays[:2], out=arrays[2]) for cache in (sharded, plain)
    )

    def check() -> None:
        for call in (ours, theirs) * 2:
            arrays[2].zero_()
            work.check_pooled(call(), request)

    peers = {"EmbeddingCache": [theirs] * repeats(setting)}
    return repeated(setting, ours, request.indices.size * work.stride, check, {}, peers)


CASES: dict[str, Callable[[Workload, Bags], Prepared]] = {
    "sharded": functools.partial(one_rank, exchanges=False),
    "sharded with exchanges": functools.partial(one_rank, exchanges=True),
}
