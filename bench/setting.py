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
from bench import timers
from bench.harness import Timer


class Setting:
    def __init__(self, device: str, options: argparse.Namespace) -> None:
        self.device, self.options, self.is_gpu = device, options, device != "cpu"
        self.xp: Any = importlib.import_module("cupy") if self.is_gpu else np

    def to_numpy(self, array: Any) -> np.ndarray:
        return array.get() if self.is_gpu else np.asarray(array)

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
        """torch as a CPU peer with our thread count, if it is installed."""
        if self.is_gpu:
            return None
        try:
            torch = importlib.import_module("torch")
        except ImportError:
            print("torch is not installed, so some CPU cases have no peer.", file=sys.stderr)
            return None
        torch.set_num_threads(nk.get_num_threads())
        return torch
