"""One valid call of every public function, with all its array arguments."""

import functools
import inspect

import numpy as np
import pytest

import numbakern as nk
from tests.cache.caches import numbered_table
from tests.cache.fbgemm_model import State
from tests.linear.reference import random_weights

#: The arguments that a call changes.
CHANGED = {"lxu_cache_state", "lxu_cache_weights", "lru_state", "lfu_state", "uvm_cache_stats"}
CHANGED |= {"maybe_output_accepted_token_num", "maybe_output_emitted_draft_token_num"}
OUTPUTS = {"out", "lxu_cache_locations_output"}


def _sampling_values():
    rng = np.random.default_rng(0)
    probs = rng.dirichlet(np.ones(70), 3).astype(np.float32)
    ids = np.int32([[5, 69], [0, -1], [3, 3]])
    return {
        **dict.fromkeys(["logits", "values"], np.log(probs)),
        **dict.fromkeys(["probs", "prob"], probs),
        **dict.fromkeys(["output_ids", "prompt_ids", "bias_ids", "token_ids"], ids),
        **dict.fromkeys(["indices", "sample_indices"], np.int64([2, 0, 1])),
        **dict.fromkeys(["temperature", "top_p", "repetition"], np.float32([0.5, 1, 0.8])),
        **dict.fromkeys(["min_p", "uniform_sample", "frequency"], np.float32([0.1, 0.5, 0])),
        **dict.fromkeys(["top_k", "seed", "offset"], np.int64([9, 40, 1])),
        **dict.fromkeys(["k", "n"], 4),
        **dict.fromkeys([name for name in CHANGED if "maybe" in name], np.int32([1, 2, 3])),
        "cumulative_prob": probs.cumsum(axis=1),
        "bitmask": np.int32([[-2, 255, 7]] * 3),
        "bias_values": np.float32(ids),
        "draft_probs": probs[:, None].repeat(2, 1),
        "draft_token_ids": ids.clip(0),
        "target_probs": probs[None].repeat(3, 0),
    }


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


def _from_module(module, values):
    for name in module.__all__:
        function = getattr(module, name)
        if inspect.isfunction(function) and name != "pinned_empty":
            parameters = inspect.signature(function).parameters
            yield name, function, {key: values[key] for key in parameters if key in values}


def _then(make, finish):
    """`make`, with its result turned into arrays."""
    return functools.wraps(make)(lambda *args, **given: finish(make(*args, **given)))


def _serve(cache):
    return cache.lookup([1, 2], [0, 2]).tolist()


def _others(device):
    rng = np.random.default_rng(0)
    data, values = random_weights("q4_k", 5, 256, rng), rng.standard_normal((3, 256), np.float32)
    w = nk.QuantizedMatrix(data, "q4_k").to(device)
    yield "quantized_linear", nk.quantized_linear, {"x": values, "w": w, "bias": values[0, :5]}
    yield "dequantize", nk.dequantize, {"w": w, "rows": np.int64([4, 0])}
    yield "quantize", _then(nk.quantize, nk.dequantize), {"values": values, "qtype": "q4_k"}
    yield (
        "QuantizedMatrix",
        _then(nk.QuantizedMatrix, nk.dequantize),
        {"data": data, "qtype": "q4_k"},
    )

    kind, rows = nk.EmbeddingTable, {"row_type": "int4"}
    packed = np.hstack([data[:, :8], np.float16([[0.5, -1]] * 5).view(np.uint8)])
    for name, make, given in (
        ("from_float", kind.from_float, {"values": values}),
        ("from_torch_prepacked", kind.from_torch_prepacked, {"packed": packed}),
    ):
        yield name, _then(make, lambda table: table.to_float().tolist()), given | rows
    if device == "cpu":
        use = _then(kind, lambda table: _serve(nk.EmbeddingCache([table])))
        yield "EmbeddingTable", use, {"data": packed[:, ::-1] & 63, "dim": 16} | rows

    tables = {"tables": [numbered_table(9, 3)], "device": device}
    yield "EmbeddingCache", _then(nk.EmbeddingCache, _serve), tables
    yield "estimate_nbytes", nk.EmbeddingCache.estimate_nbytes, {"shapes": [(9, 3, "int8")]}
    bags = {"indices": np.int64([8, -1, 0, 3]), "offsets": np.int32([0, 3, 4])}
    for word in ("raise", "skip"):
        cache = nk.EmbeddingCache(**tables, policy="lfu", on_bad_input=word)
        yield f"lookup, {word}", cache.lookup, bags | {"weights": values[0, :4]}
        yield f"prefetch, {word}", cache.prefetch, bags
    cache = nk.EmbeddingCache([numbered_table(9, 3)], device=device)
    update = {"table_number": 0, "rows": np.int64([1, 2, 8]), "values": values[:, :3]}
    yield "update", _then(cache.update, lambda _: _serve(cache)), update


@functools.cache
def calls(device):
    """``name: (function, arguments)``, whose arrays are NumPy's and must be copied for a call."""
    found = (
        *_from_module(nk.sampling, _sampling_values()),
        *_from_module(nk.cache, _fbgemm_values()),
        *_others(device),
    )
    return {name: (function, arguments) for name, function, arguments in found}


def call_named(name, device):
    if name not in calls(device.name):
        pytest.skip(f"{name} takes only host arrays")
    return calls(device.name)[name]


def converted(arguments, convert):
    return {
        name: convert(value) if isinstance(value, np.ndarray) else value
        for name, value in arguments.items()
    }


def as_lists(result):
    if isinstance(result, tuple):
        return [as_lists(part) for part in result]
    return result.tolist() if hasattr(result, "tolist") else result


def outcome(function, arguments):
    """A call's result and all its arrays afterwards, in a form that compares NaN as equal."""
    result = function(**arguments)
    if function is nk.cache.get_unique_indices:  # the rest is unspecified
        result = tuple(part[: int(result[1][0])] for part in result)
    return repr(
        [as_lists(result), *(as_lists(arguments[n]) for n in sorted(CHANGED & {*arguments}))]
    )


NAMES = list(calls("cpu"))
