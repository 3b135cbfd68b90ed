"""torch modules over quantized weights, and quantized transformers models.

| Modules | Have |
|---|---|
| `weight`, `state`, `modules` | Quantized weights as a parameter, their stored form, and layers |
| `operators` | What those layers call, eagerly and in a compiled graph |
| `layers`, `experts`, `merging` | Putting those into a transformers model |
| `quantizing`, `pretrained` | `quantize_model`, and saving and loading its result |
| `gguf_model`, `gguf_config` | `load_gguf_model` |
| `embedding_bags` | TorchRec's `EmbeddingBagCollection` |

The functions of `numbakern` itself need none of this to take tensors, compile or pass gradients.
"""

import contextlib
import importlib
from typing import TYPE_CHECKING, Any

from numbakern.torch.embedding_bags import EmbeddingBagCollection
from numbakern.torch.modules import QuantizedEmbedding, QuantizedLinear

if TYPE_CHECKING:
    from numbakern.torch.gguf_model import load_gguf_model
    from numbakern.torch.quantizing import quantize_model

# `from_pretrained` knows our checkpoints once this is imported. The layers need no transformers.
with contextlib.suppress(ImportError):
    importlib.import_module("numbakern.torch.pretrained")

__all__ = [
    "EmbeddingBagCollection",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "load_gguf_model",
    "quantize_model",
]
_NEED_TRANSFORMERS = {"load_gguf_model": "gguf_model", "quantize_model": "quantizing"}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TRANSFORMERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_NEED_TRANSFORMERS[name]}"), name)
