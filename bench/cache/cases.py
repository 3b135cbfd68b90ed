"""FBGEMM's ops and `EmbeddingCache`, by default at the shape of the recorded times."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

from bench.cache import against_torch, disk, lopsided, ops, serving, sharded
from bench.cache.trials import Bags, Prepared
from bench.cache.workload import (
    BATCH,
    CPU_TABLES,
    DIM,
    GPU_TABLES,
    LOAD_FACTOR,
    POOLING,
    ROWS,
    Workload,
)
from bench.harness.case import Case
from bench.harness.examples import import_example
from bench.harness.setting import Setting

#: Our whole lookup is set against less work: FBGEMM's steps before it pools.
_RECORDED_AS = {
    **{name: (name,) for name in ops.CASES},
    "linearize tensors": ("linearize",),
    "serve all hits": ("linearize", "lru all hits", "lookup"),
}
TRACE_LOAD_FACTORS = (0.01, 0.05, 0.2)


def _case(name: str, batch: int, prepared: Prepared, recorded_as: Sequence[str] = ()) -> Case:
    trial, nbytes, timer, details = prepared
    return Case("cache", name, batch, nbytes, timer, [trial], recorded_as, details)


def cases(setting: Setting) -> Iterator[Case]:
    options = setting.options
    ids = import_example("serve_embeddings").read_trace(options.trace) if options.trace else None
    tables = options.tables or (GPU_TABLES if setting.is_gpu else CPU_TABLES)
    shape = tables, options.table_rows, options.dim, options.pooling, options.load_factor
    is_as_recorded = (*shape, options.cached_share) == (
        GPU_TABLES,
        ROWS,
        DIM,
        POOLING,
        LOAD_FACTOR,
        1,
    )
    jobs = [(name, "int8", prepare) for name, prepare in (ops.CASES | serving.CASES).items()]
    if (not options.cases or set(options.cases) & set(sharded.CASES)) and setting.torch:
        jobs += [(name, "int8", prepare) for name, prepare in sharded.CASES.items()]
    if setting.is_gpu:
        jobs.insert(1, ("linearize in a graph", "int8", ops.linearize_in_graph))
        if setting.torch:
            on_tensors = functools.partial(ops.linearize, on_tensors=True)
            jobs.insert(1, ("linearize tensors", "int8", on_tensors))
    else:
        jobs += [(f"resident {kind}", kind, serving.resident) for kind in ("int8", "int4")]
    workload = functools.lru_cache(1)(
        lambda kind: Workload(setting, tables, options.table_rows, kind)
    )
    for (name, kind, prepare), batch, lengths in itertools.product(
        jobs, options.batches or [BATCH], options.bags
    ):
        if setting.wants(name, batch):
            bags = Bags(batch, options.pooling, lengths == "varied")
            recorded_as = (
                _RECORDED_AS.get(name, ()) if is_as_recorded and not bags.is_varied else ()
            )
            title = name + ", varied" * bags.is_varied
            yield _case(title, batch, prepare(workload(kind), bags), recorded_as)
    workload.cache_clear()
    batch = (options.batches or [BATCH])[0]
    for name, own in (lopsided.CASES | ({} if setting.is_gpu else against_torch.CASES)).items():
        if setting.wants(name, batch):
            yield _case(name, batch, own(setting))
    for name, prepared in disk.prepare(setting, batch):
        yield _case(name, batch, prepared)
    if ids is not None and (not options.cases or "trace" in options.cases):
        work = Workload(setting, 1, int(ids.max()) + 1)
        for policy, share in itertools.product(("lru", "lfu"), TRACE_LOAD_FACTORS):
            prepared = serving.trace(work, ids, policy, share)
            yield _case(f"trace, {policy}, {share:.0%}", serving.TRACE_BATCH, prepared)
