"""Where the cases run."""

from __future__ import annotations

import argparse
import functools
import importlib
import sys
from types import ModuleType
from typing import Any

import numpy as np

import numbakern as nk
from bench.harness import timers
from bench.harness.case import Timer


class Setting:
    def __init__(self, device: str, options: argparse.Namespace) -> None:
        self.device, self.options, self.is_gpu = device, options, device != "cpu"
        self.xp: Any = importlib.import_module("cupy") if self.is_gpu else np

    def to_numpy(self, array: Any) -> np.ndarray:
        if hasattr(array, "cpu"):
            return (array.float() if array.dtype == self.torch.bfloat16 else array).cpu().numpy()
        return array.get() if hasattr(array, "get") else np.asarray(array)

    def wait(self) -> None:
        if self.is_gpu:
            self.xp.cuda.get_current_stream().synchronize()

    def timer(self, on_gpu: Timer) -> Timer:
        return on_gpu if self.is_gpu else timers.interleaved(self.options.seconds)

    def wants(self, name: str, batch: int) -> bool:
        names, batches = self.options.cases, self.options.batches
        return (not names or name in names) and (not batches or batch in batches)

    @functools.cached_property
    def torch(self) -> ModuleType | None:
        """torch with our thread count, if it is installed and can use the device."""
        try:
            torch = importlib.import_module("torch")
        except ImportError:
            print("torch is not installed, so the peers that need it do not run.", file=sys.stderr)
            return None
        torch.set_num_threads(nk.get_num_threads())
        return torch if not self.is_gpu or torch.cuda.is_available() else None

    def to_torch(self, array: Any) -> Any:
        """A tensor over the same memory. Not every library can export bfloat16 as such."""
        if array.dtype.name == "bfloat16":
            return self.torch.from_dlpack(array.view(np.int16)).view(self.torch.bfloat16)
        return self.torch.from_dlpack(array)
