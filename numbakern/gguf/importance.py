"""llama.cpp's importance matrices."""

from __future__ import annotations

import os

import numpy as np

from numbakern.gguf.mapped import read_array
from numbakern.gguf.parts import check_path, map_parts

_SUMS, _COUNTS = ".in_sum2", ".counts"


def load_importance(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Read an imatrix in GGUF: for each tensor's name, the mean square of each of its inputs.

    That is float32 ``[in]``, or ``[experts, in]`` for a stack, as `quantize` takes it. An expert
    that was never chosen has ones.
    """
    parts = map_parts(check_path(path))
    tensors = {tensor.name: (tensor, part.data) for part in parts for tensor in part.tensors}
    names = [name.rpartition(".")[0] for name in tensors if name.endswith((_SUMS, _COUNTS))]
    if not names:
        raise ValueError(f"{path} has no tensor that ends in {_SUMS!r}; expected an imatrix")
    found = {}
    for name in dict.fromkeys(names):
        if missing := {name + _SUMS, name + _COUNTS} - tensors.keys():
            raise ValueError(f"{path} is damaged: it lacks {missing.pop()!r}")
        sums, counts = (read_array(*tensors[name + suffix]) for suffix in (_SUMS, _COUNTS))
        if not sums.size or sums.size != counts.size * sums.shape[-1]:
            raise ValueError(
                f"{path} is damaged: {name!r} has sums of shape {sums.shape} and "
                f"{counts.size} counts; expected one for each row"
            )
        sums, counts = sums.reshape(counts.size, -1), counts.reshape(-1, 1)
        means = np.divide(sums, counts, out=np.ones(sums.shape, np.float32), where=counts > 0)
        found[name] = means[0] if len(means) == 1 else means
    return found
