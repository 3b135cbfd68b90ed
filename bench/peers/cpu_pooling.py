"""torch's and FBGEMM's pooling on the CPU, over copies of our tables."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.metadata import packages_distributions, version
from typing import Any

import numpy as np

from bench.cache.workload import Request, Workload
from bench.harness.case import Calls


def _torch_calls(work: Workload, torch: Any, requests: list[Request]) -> Calls:
    """Its quantized embedding bag takes one table at a time. Splitting a request is not timed."""
    is_byte = work.tables[0].row_type == "int8"
    name = f"embedding_bag_{'byte' if is_byte else '4bit'}_rowwise_offsets"
    pool, packed = getattr(torch.ops.quantized, name), []
    for table in work.tables:
        header = table.data[:, :4].copy().view(np.float16).astype("f4" if is_byte else "f2")
        codes = table.data[:, 4 : 4 + work.dim // (1 if is_byte else 2)]
        packed.append(torch.from_numpy(np.hstack([codes, header.view(np.uint8)])))

    def call_for(request: Request) -> Callable[[], Any]:
        batch, parts = (len(request.offsets) - 1) // len(packed), []
        for number, rows in enumerate(packed):
            offsets = request.offsets[number * batch : (number + 1) * batch + 1]
            arrays = request.indices[offsets[0] : offsets[-1]], offsets - offsets[0]
            parts.append((rows, *map(torch.from_numpy, arrays)))
        return lambda: torch.cat([pool(*part, include_last_offset=True) for part in parts], 1)

    return [call_for(request) for request in requests]


def _fbgemm_calls(work: Workload, torch: Any, requests: list[Request]) -> Calls:
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as fbgemm

    kind, place = fbgemm.SparseType(work.tables[0].row_type), fbgemm.EmbeddingLocation.HOST
    module = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", table.rows, table.dim, kind, place) for table in work.tables],
        device="cpu",
        bounds_check_mode=fbgemm.BoundsCheckMode.NONE,
        output_dtype=fbgemm.SparseType.FP32,
    )
    module.initialize_weights()
    for table, (rows, _) in zip(work.tables, module.split_embedding_weights(False), strict=True):
        rows.copy_(torch.from_numpy(table.data[:, : rows.shape[1]]))
    # NumPy asks for huge pages and torch does not, which would otherwise favour us.
    module.weights_host = torch.from_numpy(module.weights_host.numpy().copy())
    return [
        functools.partial(module, *(torch.from_numpy(array).int() for array in request))
        for request in requests
    ]


def pooling_peers(work: Workload, requests: list[Request]) -> dict[str, Calls]:
    torch = work.setting.torch
    if work.setting.is_gpu or torch is None or work.dim % 8:  # they need whole words of codes
        return {}
    peers = {f"torch {torch.__version__}": _torch_calls(work, torch, requests)}
    if importlib.util.find_spec("fbgemm_gpu"):
        release = version(packages_distributions()["fbgemm_gpu"][0])
        peers[f"FBGEMM {release}"] = _fbgemm_calls(work, torch, requests)
    else:
        print("fbgemm-gpu-cpu is not installed, so torch is the only peer.", file=sys.stderr)
    return peers
