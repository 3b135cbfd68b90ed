"""``python -m numbakern``: run all three families on built-in data, check them, and time them."""

from __future__ import annotations

import argparse
import sys

from tqdm import tqdm

import numbakern as nk
from numbakern.demo import DEMOS, Stage
from numbakern.runtime import hardware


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


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m numbakern", description=__doc__)
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), help="default: the CPU, and a GPU if there is one"
    )
    parser.add_argument("--version", action="version", version=nk.__version__)
    chosen = parser.parse_args(arguments).device
    devices = [chosen] if chosen else hardware.devices()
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
