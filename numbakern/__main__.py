"""``python -m numbakern``: run all three families on built-in data, check them, and time them."""

from __future__ import annotations

import argparse
import re
import sys
from typing import Any

from tqdm import tqdm

import numbakern as nk
from numbakern.demo import DEMOS, Stage
from numbakern.precompile import Target, default_workers, precompile
from numbakern.runtime.host import hardware
from numbakern.runtime.host.dispatch import context_on
from numbakern.runtime.jit import disk_cache
from numbakern.runtime.requirements import OLDEST_CAPABILITY


def _run_on(device: str) -> bool:
    """Print a line for each demo, and tell whether all gave the right result."""
    name, code_path = hardware.describe(device)
    print(f"\n{device}: {name} ({code_path})", flush=True)
    stage, all_right = Stage(device), True
    for prepare in tqdm(DEMOS, "Running; a first run compiles", leave=False, disable=None):
        demo = prepare(stage)
        if not demo.is_right:
            tqdm.write(f"  {demo.title:<58} WRONG: it differs from the reference")
            all_right = False
            continue
        us = stage.microseconds(demo.call)
        tqdm.write(f"  {demo.title:<58} correct {us:9.1f} us {demo.nbytes / us / 1e3:8.1f} GB/s")
    return all_right


def _capability(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)\.(\d)", text)
    if not match or (int(match[1]), int(match[2])) < OLDEST_CAPABILITY:
        raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability from 7.5 up")
    return int(match[1]), int(match[2])


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m numbakern", description=__doc__)
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), help="default: the CPU, and a GPU if there is one"
    )
    parser.add_argument("--version", action="version", version=nk.__version__)
    add = parser.add_argument_group("compiling ahead of time").add_argument
    add(
        "--precompile",
        nargs="*",
        metavar="WORD",
        help="compile every kernel instead, or those with a WORD in their names",
    )
    add(
        "--capability",
        nargs="+",
        type=_capability,
        metavar="X.Y",
        help="compile for these GPUs, which need not be here (default: the current GPU)",
    )
    add("--jobs", type=int, metavar="N", help="processes (default: one for each core, up to 16)")
    options = parser.parse_args(arguments)
    if options.precompile is None and (options.capability or options.jobs is not None):
        parser.error("--capability and --jobs need --precompile")
    if options.capability and options.device == "cpu":
        parser.error("--capability is for GPUs, and --device is cpu")
    if options.jobs is not None and options.jobs < 1:
        parser.error(f"--jobs is {options.jobs}; expected 1 or more")
    return options


def _precompile(options: argparse.Namespace, devices: list[str]) -> int:
    targets: list[Target] = [None] * ("cpu" in devices)
    targets += [(capability, capability) for capability in options.capability or ()]
    try:
        if "cuda" in devices and not options.capability:
            context: Any = context_on("cuda")
            targets.append((context.gpu.features, context.gpu.capability))
        count = precompile(targets, options.precompile, options.jobs or default_workers())
    except (ValueError, nk.CudaUnavailableError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(f"{count} kernels are in {disk_cache.folder()}")
    return 0


def main(arguments: list[str] | None = None) -> int:
    options = _parse(arguments)
    chosen = options.device
    devices = [chosen] if chosen else hardware.devices()
    if options.precompile is not None:
        return _precompile(options, devices)
    print(
        f"numbakern {nk.__version__}. Times are for ordinary calls on one input, Python included."
    )
    try:
        results = [_run_on(device) for device in devices]
    except nk.CudaUnavailableError as error:
        print(f"\ncuda: {error}", file=sys.stderr)
        return 1
    if not chosen and "cuda" not in devices:
        print("\ncuda: no NVIDIA GPU found")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
