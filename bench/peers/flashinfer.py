"""The sampling jobs in FlashInfer, with the methods and settings of `cpu_sampling.Usual`."""

from __future__ import annotations

import importlib
import importlib.util
import itertools
import sys
from pathlib import Path
from typing import Any

_MOST_FUSED_K = 1024


class Samplers:
    """`flashinfer.sampling`. Each draw has a new seed, so that none needs torch's generator."""

    def __init__(self, package: Any) -> None:
        self.name, self._ordinary = f"FlashInfer {package.__version__}", package.sampling
        self._seeds = itertools.count(1)

    def does(self, method: str, settings: dict[str, Any]) -> bool:
        """Top-k with top-p is left to `FusedSampler`: here it would compile one more module."""
        return not {"top_k", "top_p"} <= settings.keys()

    def sample(self, rows: Any, temperature: float | None = 1.0, **filters: Any) -> Any:
        """Probabilities have no temperature."""
        if temperature == 1 and not filters:
            return self._ordinary.sampling_from_logits(rows, seed=next(self._seeds), offset=0)
        probs = rows if temperature is None else self._ordinary.softmax(rows, temperature)
        return self._draw(probs, **filters)

    def _draw(self, probs: Any, **filters: Any) -> Any:
        draw = getattr(self._ordinary, "_".join([*filters, "sampling_from_probs"]))
        return draw(probs, **filters, seed=next(self._seeds), offset=0)

    def softmax(self, logits: Any) -> Any:
        return self._ordinary.softmax(logits)

    def softmax_then_sample(self, logits: Any) -> Any:
        return self._draw(self.softmax(logits))

    def top_k_mask_logits(self, logits: Any, top_k: int) -> Any:
        return self._ordinary.top_k_mask_logits(logits, top_k)

    def top_k_renorm_probs(self, probs: Any, top_k: int) -> Any:
        return self._ordinary.top_k_renorm_probs(probs, top_k)

    def top_p_renorm_probs(self, probs: Any, top_p: float) -> Any:
        return self._ordinary.top_p_renorm_probs(probs, top_p)


class FusedSampler(Samplers):
    """`flashinfer.cake_sampling`: top-k and then top-p."""

    def __init__(self, package: Any) -> None:
        super().__init__(package)
        self.name += " cake"
        self._fused = package.cake_sampling.top_k_top_p_sampling_from_probs

    def does(self, method: str, settings: dict[str, Any]) -> bool:
        return method == "sample" and 0 < settings.get("top_k", 0) <= _MOST_FUSED_K

    def _draw(self, probs: Any, top_k: int, top_p: float = 1.0) -> Any:
        return self._fused(probs, top_k, top_p, philox_seed=next(self._seeds), philox_offset=0)


def find_samplers() -> list[Samplers]:
    """Those that the installed FlashInfer can compile."""
    if not importlib.util.find_spec("flashinfer"):
        print("FlashInfer is not installed, so it does not run.", file=sys.stderr)
        return []
    package = importlib.import_module("flashinfer")
    if (Path(package.__file__).parent / "data" / "csrc" / "cake_sampling").is_dir():
        return [Samplers(package), FusedSampler(package)]
    print("This FlashInfer lacks its fused sampler, which does not run.", file=sys.stderr)
    return [Samplers(package)]
