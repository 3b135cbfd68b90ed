"""`save_pretrained` and `from_pretrained`, through transformers' registry of quantizers.

A checkpoint is the model's `state_dict`. Its config.json names the quantized weights with their
types, so that the loader can size them and place them on devices before it reads any.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from numbakern.linear.formats.ggml import format_of
from numbakern.torch import experts, layers
from numbakern.torch.merging import merge_projections
from numbakern.torch.state import FORMAT_SUFFIX, read_weights
from numbakern.torch.weight import QuantizedWeight

METHOD = "numbakern"


@register_quantization_config(METHOD)
class NumbakernConfig(QuantizationConfigMixin):
    """`qtypes` has the type of each quantized weight, by its key in the `state_dict`."""

    def __init__(self, qtypes: dict[str, str] | None = None, **unused: Any) -> None:
        self.quant_method, self.qtypes = METHOD, dict(qtypes or {})


def _quantized_weights(model: nn.Module) -> dict[str, QuantizedWeight]:
    named = model.named_parameters(remove_duplicate=False)
    return {name: weight for name, weight in named if isinstance(weight, QuantizedWeight)}


def _config_of(model: nn.Module) -> NumbakernConfig:
    weights = _quantized_weights(model)
    return NumbakernConfig({name: weight.quantized.qtype for name, weight in weights.items()})


def _module_for(model: Any, name: str) -> nn.Module | None:
    """A checkpoint may be loaded with another head, or with none."""
    prefix = f"{model.base_model_prefix}."
    for candidate in (name, name.removeprefix(prefix), prefix + name):
        try:
            return model.get_submodule(candidate)
        except AttributeError:
            continue
    return None


def _meta(shape: Any, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


def _expect_bytes(module: Any, parts: dict[str, torch.Tensor], qtypes: dict[str, str]) -> None:
    """Give a module the parameters and buffers that a checkpoint has for it."""
    fused = getattr(module, "gate_up_proj", None), getattr(module, "gate_up_proj_bias", None)
    experts.remove_floats(module)
    for name, floats in zip(("gate_up_proj", "gate_up_proj_bias"), fused, strict=True):
        if floats is not None:  # a model's initialization still refers to it
            setattr(module, name, floats.detach())
    for name, floats in parts.items():
        if layers.is_bias(name):
            setattr(module, name, _meta(floats.shape, floats.dtype))
            continue
        row_bytes = format_of(qtypes[name]).row_bytes(floats.shape[-1])
        setattr(module, name, _meta((*floats.shape[:-1], row_bytes), torch.uint8))
        module.register_buffer(name + FORMAT_SUFFIX, _meta(2, torch.int64).detach())


@register_quantizer(METHOD)
class NumbakernQuantizer(HfQuantizer):
    """Loads the checkpoints of quantized models. `quantize_model` makes those."""

    requires_calibration = True  # which is how transformers refuses to quantize while loading
    is_trainable = is_compileable = True

    def is_serializable(self, *unused: Any) -> bool:
        return True

    def validate_environment(self, *unused: Any, device_map: Any = None, **others: Any) -> None:
        """accelerate's offloading copies plain tensors to the GPU for each call."""
        places = (
            {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
        )
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                f"device_map has {sorted(places)}; expected only GPUs or only the CPU, since "
                "quantized weights cannot be offloaded"
            )

    def update_weight_conversions(self, weight_conversions: Any, model: Any) -> list[Any]:
        """They split, join and transpose floats. Our checkpoints have the modules' own names."""
        return []

    def _process_model_before_weight_loading(self, model: Any, **settings: Any) -> None:
        by_module: dict[nn.Module, dict[str, str]] = {}
        for key, qtype in self.quantization_config.qtypes.items():
            path, _, name = key.rpartition(".")
            if (module := _module_for(model, path)) is not None:
                by_module.setdefault(module, {})[name] = qtype
        self._floats = {module: layers.float_parts(module) for module in by_module}
        for module, qtypes in by_module.items():
            if {name for name in self._floats[module] if not layers.is_bias(name)} != {*qtypes}:
                raise ValueError(
                    f"the checkpoint has quantized {sorted(qtypes)} for a {type(module).__name__}; "
                    "expected the weights of that module"
                )
            _expect_bytes(module, self._floats[module], qtypes)

    def _process_model_after_weight_loading(self, model: Any, **unused: Any) -> Any:
        tied: dict[Any, QuantizedWeight] = {}
        names = {module: name for name, module in model.named_modules()}
        for module, floats in self.__dict__.pop("_floats", {}).items():
            parts = {name: getattr(module, name) for name in floats}
            for name, data in parts.items():
                if layers.is_bias(name):
                    continue
                key, shape = f"{names[module]}.{name}", floats[name].shape
                view = data.device, data.data_ptr()
                if view not in tied:
                    format_ = getattr(module, name + FORMAT_SUFFIX)
                    quantized = read_weights(key, data, format_, shape, data.device)
                    tied[view] = QuantizedWeight(quantized, floats[name].dtype)
                parts[name] = tied[view]
                delattr(module, name + FORMAT_SUFFIX)
            layers.convert(module, parts)
        merge_projections(model)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        """transformers finds tied weights by their memory, which these copies do not share."""
        model.config.quantization_config = self.quantization_config = _config_of(model)
        state, weights = model.state_dict(), _quantized_weights(model)
        for target, source in model.all_tied_weights_keys.items():
            if target in weights and weights[target] is weights.get(source):
                del state[target]
        return state, {}


def mark_quantized(model: Any) -> None:
    """Leave each outermost transformers model in `model` as `from_pretrained` would."""
    if not isinstance(model, PreTrainedModel):
        for child in model.children():
            mark_quantized(child)
    elif (config := _config_of(model)).qtypes:
        model.hf_quantizer = NumbakernQuantizer(config)
        model.is_quantized, model.quantization_method = True, METHOD
        model.config.quantization_config = config
        model._weight_conversions = []  # or saving would undo those of the float checkpoint
