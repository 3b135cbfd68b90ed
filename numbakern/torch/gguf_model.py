"""`load_gguf_model`: build a transformers model without weights, and fill it from a GGUF file."""

from __future__ import annotations

import os
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from numbakern.gguf import load_gguf
from numbakern.linear import QuantizedExperts, QuantizedMatrix, dequantize
from numbakern.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from numbakern.runtime.host.checks import parse_dtype
from numbakern.runtime.host.dispatch import context_on
from numbakern.runtime.host.progress import with_progress
from numbakern.torch import layers
from numbakern.torch.gguf_config import config_of
from numbakern.torch.merging import merge_projections
from numbakern.torch.pretrained import mark_quantized
from numbakern.torch.weight import QuantizedWeight, on_device

#: Modules by transformers' names and llama.cpp's: those of the model, and those of each layer.
_OUTER = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_IN_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn": "attn_sinks",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
    **dict.fromkeys(["mlp.gate", "mlp.router"], "ffn_gate_inp"),
}
#: These architectures keep transformers' name for the norm after attention.
_POST_ATTENTION_NORM = {"gemma2", "gemma3", "gpt-oss"}


def _stored_name(architecture: str, path: str, name: str) -> str:
    kind = "bias" if name.endswith("bias") else "weight"
    if not (match := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", path)):
        return f"{_OUTER[path]}.{kind}"
    number, inner = match.groups()
    if inner == "mlp.experts":
        return f"blk.{number}.ffn_{name.partition('_')[0]}_exps.{kind}"
    if inner == "post_attention_layernorm" and architecture in _POST_ATTENTION_NORM:
        return f"blk.{number}.post_attention_norm.{kind}"
    return f"blk.{number}.{_IN_LAYER[inner]}.{kind}"


def _in_halves(rows: np.ndarray, head_size: int) -> np.ndarray:
    """llama.cpp has a Llama head's rotary pairs side by side; transformers, half a head apart."""
    pairs = rows.reshape(-1, head_size // 2, 2, *rows.shape[1:])
    return pairs.swapaxes(1, 2).reshape(rows.shape)


class _Reader:
    """A file's tensors, in the layout that transformers' modules have."""

    def __init__(self, file: Any, head_size: int) -> None:
        self.file, self._head_size = file, head_size
        self.architecture = file.metadata["general.architecture"]

    def sources(self, name: str) -> list[str]:
        """The file's tensors that hold `name`.

        Gate and up may be one stack, and early files of Mixtral have a matrix for each expert.
        """
        merged = re.sub(r"ffn_(gate|up)_exps", "ffn_gate_up_exps", name)
        count = int(self.file.metadata.get(f"{self.architecture}.expert_count", 0))
        singles = [name.replace("_exps.", f".{expert}.") for expert in range(count)]
        for names in ([name], [merged], singles):
            if names and all(each in self.file for each in names):
                return names
        raise ValueError(f"it has no tensor {name!r}")

    def _stored(self, name: str) -> Any:
        sources = self.sources(name)
        first = self.file.read(sources[0])
        if sources == [name]:
            return first
        if "gate_up" in sources[0]:
            halves = np.split(first.to_ggml(), 2, axis=1)
            return QuantizedExperts(halves["ffn_up" in name], first.qtype)
        return QuantizedExperts(
            np.stack([self.file.read(n).to_ggml() for n in sources]), first.qtype
        )

    def read(self, name: str, shape: torch.Size) -> Any:
        stored = self._stored(name)
        if tuple(stored.shape) != shape:
            raise ValueError(f"{name} has shape {tuple(stored.shape)}; expected {tuple(shape)}")
        if self.architecture == "llama" and re.search(r"\.attn_[qk]\.", name):
            if isinstance(stored, QuantizedMatrix):
                return QuantizedMatrix(_in_halves(stored.to_ggml(), self._head_size), stored.qtype)
            return _in_halves(stored, self._head_size)
        if self.architecture.startswith("gemma") and name.endswith("norm.weight"):
            return stored.astype(FLOAT32) - 1  # transformers adds it as it runs
        return stored

    def floats(self, name: str, like: Tensor, device: torch.device) -> nn.Parameter:
        stored = self.read(name, like.shape)
        values = dequantize(stored) if isinstance(stored, QuantizedMatrix) else stored
        return nn.Parameter(torch.tensor(values.astype(FLOAT32), dtype=like.dtype, device=device))

    def quantized(self, name: str, like: Tensor, device: torch.device) -> QuantizedWeight:
        return QuantizedWeight(on_device(self.read(name, like.shape), device), like.dtype)


def _float_parameters(module: nn.Module, parts: dict[str, Tensor]) -> dict[str, Tensor]:
    """The parameters that `parts` do not replace. A module of experts has none."""
    if parts and "weight" not in parts:
        return {}
    return {name: p for name, p in module.named_parameters(recurse=False) if name not in parts}


def _check_names(model: nn.Module, reader: _Reader, paths: list[str]) -> None:
    """A tensor that no module takes is part of some variant which the model would get wrong."""
    unused = set(reader.file) - {"rope_freqs.weight"}
    for path in paths:
        parts = layers.float_parts(module := model.get_submodule(path))
        for name in parts | _float_parameters(module, parts):
            unused -= {*reader.sources(_stored_name(reader.architecture, path, name))}
    if unused:
        raise ValueError(f"its tensor {min(unused)!r} has no place in {type(model).__name__}")


def _fill(module: nn.Module, path: str, reader: _Reader, device: torch.device) -> None:
    parts = layers.float_parts(module)
    for name, like in _float_parameters(module, parts).items():
        stored_name = _stored_name(reader.architecture, path, name)
        setattr(module, name, reader.floats(stored_name, like, device))
    for name, like in parts.items():
        read = reader.floats if layers.is_bias(name) else reader.quantized
        parts[name] = read(_stored_name(reader.architecture, path, name), like, device)
    if parts:
        layers.convert(module, parts)


def empty_model(config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """A model whose parameters have no memory. Buffers, such as rotary frequencies, are ready."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    for module in model.modules():
        buffers = dict(module.named_buffers(recurse=False))
        for name, buffer in buffers.items():
            setattr(module, name, torch.empty_like(buffer, device=device))
        module._is_hf_initialized = not buffers
    model.initialize_weights()
    return model


def _build(file: Any, device: torch.device, experts_device: torch.device, dtype: Any) -> Any:
    config = config_of(file)
    model = empty_model(config, dtype, device)
    reader = _Reader(file, config.head_dim)
    sizes = {
        path: sum(parameter.numel() for parameter in module.parameters(recurse=False))
        for path, module in model.named_modules()
        if not (path == "lm_head" and config.tie_word_embeddings)
    }
    # A weight is held twice while it is repacked, so the largest go while memory is still empty.
    paths = sorted((path for path in sizes if sizes[path]), key=sizes.__getitem__, reverse=True)
    _check_names(model, reader, paths)
    for path in with_progress(paths, "Loading"):
        place = experts_device if path.endswith(".experts") else device
        _fill(model.get_submodule(path), path, reader, place)
    if config.tie_word_embeddings:
        layers.convert(model.lm_head, {"weight": model.get_input_embeddings().weight})
    merge_projections(model)
    mark_quantized(model)
    return model.eval()


def load_gguf_model(
    path: str | os.PathLike[str],
    *,
    device: Any = "cpu",
    experts_device: Any = None,
    dtype: Any = None,
) -> Any:
    """A transformers model for causal language modelling, whose weights stay as the file has them.

    Args:
        experts_device: Where experts lie and run, if not on `device`.
        dtype: Of activations, norms and biases. By default float32 on the CPU, bfloat16 on a GPU.

    A file of another architecture, or of a variant that transformers' model would compute wrongly,
    raises `ValueError`.
    """
    place = torch.device(context_on(device, for_torch=True).device)
    experts_place = place
    if experts_device is not None:
        experts_place = torch.device(context_on(experts_device, for_torch=True).device)
    if dtype is None:
        dtype = "bfloat16" if place.type == "cuda" else "float32"
    dtype = getattr(torch, parse_dtype("dtype", dtype, (FLOAT32, FLOAT16, BFLOAT16)).name)
    file = load_gguf(path)
    try:
        return _build(file, place, experts_place, dtype)
    except ValueError as error:
        raise ValueError(f"{path} cannot be loaded as a model: {error}") from None
