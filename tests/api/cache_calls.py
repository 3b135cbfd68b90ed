"""One valid call of each function of tables and caches."""

import numpy as np

import numbakern as nk
from tests.api.arguments import from_module, then
from tests.cache.caches import numbered_table
from tests.cache.fbgemm_model import State


def _fbgemm_values():
    state = State.of([(40, 12, 2), (30, 3, 0)], sets=2)
    state.tags[0, 0] = 0
    return {
        **dict.fromkeys(["hash_size_cumsum", "cache_hash_size_cumsum"], state.cumsum),
        **dict.fromkeys(["linear_cache_indices", "linear_indices"], np.int64([69, 0, 70, 3, 69])),
        **dict.fromkeys(["total_cache_hash_size", "max_indices", "invalid_index"], 70),
        **dict.fromkeys(["gather_cache_stats", "compute_count"], True),
        **{name: getattr(state, name) for name in ("weights", "weights_offsets", "weights_tys")},
        "D_offsets": state.D_offsets,
        "cache_index_table_map": state.table_map,
        "lxu_cache_state": state.tags,
        "lxu_cache_weights": state.cached,
        "lru_state": state.lru,
        "lfu_state": state.lfu,
        "uvm_cache_stats": state.stats,
        "time_stamp": 1,
        "indices": np.int32([39, -1, 29, 0]),
        "offsets": np.int32([0, 2, 4]),
    }


def _serve(cache):
    return cache.lookup([1, 2], [0, 2]).tolist()


def calls(device):
    yield from from_module(nk.cache, _fbgemm_values())

    rng = np.random.default_rng(0)
    data, values = rng.integers(0, 256, (5, 8), np.uint8), rng.standard_normal((3, 256), np.float32)
    kind, rows = nk.EmbeddingTable, {"row_type": "int4"}
    packed = np.hstack([data, np.float16([[0.5, -1]] * 5).view(np.uint8)])
    for name, make, given in (
        ("from_float", kind.from_float, {"values": values}),
        ("from_torch_prepacked", kind.from_torch_prepacked, {"packed": packed}),
    ):
        yield name, then(make, lambda table: table.to_float().tolist()), given | rows
    if device == "cpu":
        use = then(kind, lambda table: _serve(nk.EmbeddingCache([table])))
        yield "EmbeddingTable", use, {"data": packed[:, ::-1] & 63, "dim": 16} | rows

    tables = {"tables": [numbered_table(9, 3)], "device": device}
    yield "EmbeddingCache", then(nk.EmbeddingCache, _serve), tables
    yield "estimate_nbytes", nk.EmbeddingCache.estimate_nbytes, {"shapes": [(9, 3, "int8")]}
    bags = {"indices": np.int64([8, -1, 0, 3]), "offsets": np.int32([0, 3, 4])}
    for word in ("raise", "skip"):
        cache = nk.EmbeddingCache(**tables, policy="lfu", on_bad_input=word)
        yield f"lookup, {word}", cache.lookup, bags | {"weights": values[0, :4]}
        yield f"prefetch, {word}", cache.prefetch, bags
    cache = nk.EmbeddingCache([numbered_table(9, 3)], device=device)
    update = {"table_number": 0, "rows": np.int64([1, 2, 8]), "values": values[:, :3]}
    yield "update", then(cache.update, lambda _: _serve(cache)), update
    yield (
        "invalidate",
        then(cache.invalidate, lambda _: _serve(cache)),
        {"table_number": 0, "rows": np.int64([1, 8])},
    )
    yield "warm", then(cache.warm, lambda _: _serve(cache)), {"rows": [[1, 8]]}
    pruned = tables | {"index_remapping": [[-1, 8, 0]]}
    yield "EmbeddingCache, pruned", then(nk.EmbeddingCache, _serve), pruned
