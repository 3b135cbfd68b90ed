"""FBGEMM's CUDA cache ops, from the one library of its wheel that holds them."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import sys
from pathlib import Path
from typing import Any

import numpy as np

_LIBRARY = "fbgemm_gpu_tbe_cache.so"


def find_cache_ops(torch: Any, folder: Path | None) -> tuple[str, Any] | None:
    """The name and the ops of the package in `folder`, or else of the installed one."""
    if folder is None:
        if (package := importlib.util.find_spec("fbgemm_gpu")) is None:
            print("No --fbgemm and no fbgemm-gpu, so FBGEMM does not run.", file=sys.stderr)
            return None
        folder = Path(package.submodule_search_locations[0])
    neighbours = importlib.metadata.distributions(path=[str(folder.resolve().parent)])
    release = next((found for found in neighbours if found.name.startswith("fbgemm")), None)
    if release is None or not (folder / _LIBRARY).is_file():
        raise ValueError(f"{folder} lacks {_LIBRARY}, or its wheel's .dist-info beside it")
    if release.name.endswith("cpu"):
        print(f"{release.name} has no CUDA ops, so FBGEMM does not run.", file=sys.stderr)
        return None
    torch.ops.load_library(str(folder / _LIBRARY))
    return f"FBGEMM {release.version}", torch.ops.fbgemm


def mapped_to_gpu(pinned: np.ndarray) -> Any:
    """A CuPy array over the same bytes, since FBGEMM wants its host tables as a CUDA tensor."""
    import cupy

    address = cupy.cuda.runtime.pointerGetAttributes(pinned.ctypes.data).devicePointer
    memory = cupy.cuda.UnownedMemory(address, pinned.nbytes, pinned, cupy.cuda.Device().id)
    return cupy.ndarray(pinned.shape, pinned.dtype, cupy.cuda.MemoryPointer(memory, 0))
