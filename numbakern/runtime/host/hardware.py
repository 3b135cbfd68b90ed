"""What this machine has, in words for people."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu import threads
from numbakern.runtime.host.dispatch import context_on


class Description(NamedTuple):
    name: str
    code_path: str


def devices() -> list[str]:
    """The CPU, and "cuda" if an NVIDIA driver is installed, whether or not the rest of CUDA is."""
    has_driver = shutil.which("nvidia-smi") is not None or os.path.exists("/dev/nvidiactl")
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return ["cpu", "cuda"] if has_driver and not is_hidden else ["cpu"]


def _processor_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def describe(device: str) -> Description:
    context: Any = context_on(device)
    if not context.is_gpu:
        count = threads.get_num_threads()
        sharing = f"{count} threads" if count > 1 else "1 thread"
        return Description(_processor_name(), f"njit, {nl.SIMD_FORM}, {sharing}")
    major, minor = context.gpu.features
    extras = ", clusters and overlapped launches" if context.gpu.is_hopper else ""
    return Description(context.gpu.name, f"numba.cuda, sm_{major}{minor}{extras}")
