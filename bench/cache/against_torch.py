"""What torch also does on a CPU: pooling one large table or small ones, and encoding."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

import numbakern as nk
from bench.cache import serving
from bench.cache.trials import Bags, Prepared, reads, repeating
from bench.cache.workload import BATCH, CPU_TABLES, Workload
from bench.harness.case import Trial, require
from bench.harness.setting import Setting

_SMALL_ROWS = 1000
_PREPACKS = {"int8": "embedding_bag_byte_prepack", "int4": "embedding_bag_4bit_prepack"}


def _pooling(setting: Setting, tables: int, rows: int) -> Prepared:
    """As many bags in all as the other cases have."""
    batch = (setting.options.batches or [BATCH])[0] * CPU_TABLES // tables
    bags = Bags(batch, setting.options.pooling, is_varied=False)
    return serving.resident(Workload(setting, tables, rows), bags)


def from_float(setting: Setting, row_type: str) -> Prepared:
    rng, options, torch = np.random.default_rng(0), setting.options, setting.torch
    values = rng.standard_normal((max(options.table_rows // 4, 1), options.dim), np.float32)
    ours, peers = functools.partial(nk.EmbeddingTable.from_float, values, row_type), {}
    if torch is not None and options.dim % 2 == 0:
        prepack = getattr(torch.ops.quantized, _PREPACKS[row_type])
        peers[f"torch {torch.__version__}"] = [
            functools.partial(prepack, torch.from_numpy(values))
        ] * 3

    def check() -> None:
        steps = np.ptp(values, axis=1, keepdims=True) / (2 ** int(row_type[3:]) - 1)
        theirs = (
            nk.EmbeddingTable.from_torch_prepacked(calls[0](), row_type) for calls in peers.values()
        )
        for table in (ours(), *theirs):
            require((abs(table.to_float() - values) <= steps + 1e-2).all(), "a value is wrong")

    trial = Trial([ours] * 3, reads(setting, values.nbytes)[:3], check, peers)
    return Prepared(trial, values.nbytes, repeating(setting), {})


CASES: dict[str, Callable[[Setting], Prepared]] = {
    "one large table": lambda setting: _pooling(setting, 1, 2 * setting.options.table_rows),
    "one small table": lambda setting: _pooling(setting, 1, _SMALL_ROWS),
    "small tables": lambda setting: _pooling(setting, CPU_TABLES, _SMALL_ROWS),
    **{f"from_float {kind}": functools.partial(from_float, row_type=kind) for kind in _PREPACKS},
}
