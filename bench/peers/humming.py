"""Humming, the quantized GPU kernels of vLLM, on 4-bit weights with a scale for each 32."""

from __future__ import annotations

import functools
import importlib.metadata
import sys
from typing import Any

#: It rounds the weights that it is given to its own four bits.
TOLERANCE = 0.15
_WEIGHTS = {"dtype": "uint4", "group_size": 32}
#: On Hopper, it has no kernel unless its rows are a multiple of this.
_ROWS = 128


@functools.cache
def find_humming() -> str | None:
    """Its name and version."""
    try:
        return f"Humming {importlib.metadata.version('humming-kernels').partition('.post')[0]}"
    except importlib.metadata.PackageNotFoundError:
        print("humming-kernels is not installed, so it does not run.", file=sys.stderr)
        return None


def humming_layer(weights: Any) -> Any:
    """From a 16-bit tensor of [out, in], or of [experts, out, in]."""
    from humming.layer import HummingLayer

    experts = len(weights) if weights.ndim == 3 else None
    options = {"num_experts": experts, "torch_dtype": weights.dtype, "pad_n_to_multiple": _ROWS}
    layer = HummingLayer(*weights.shape[-2:], dict(_WEIGHTS), **options).cuda()
    layer.load_from_unquantized(weights)
    layer.transform()
    return layer


def grouped_product(layer: Any, inputs: Any, starts: Any) -> Any:
    """Expert e has the rows of `inputs` from ``starts[e]`` to ``starts[e + 1]``."""
    return layer(inputs, expert_layout=starts, compute_config={"gemm_type": "grouped_contiguous"})
