"""Time eager calls on tiny arrays, beside T: a tiny torch.nn.functional.linear on that device."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib
import importlib.util
import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import numbakern as nk
from bench.calls.cases import CASES, Call, Library, torch_linear
from bench.calls.tables import table
from bench.harness.case import require
from bench.harness.options import add_json_option, positive
from bench.reports.runs import as_json

#: A turn on a GPU is long, so that its one wait counts for little. The CPU takes more, shorter
#: turns, of which fewer are interrupted.
_CALLS_IN_A_TURN, _TURNS = {"cpu": 200, "cuda": 1000}, {"cpu": 41, "cuda": 7}
#: The first calls of a kind may take another path than the later ones, which are timed.
_CHECKED_CALLS = 8


@dataclasses.dataclass
class CallTimes:
    """Microseconds per call."""

    case: str
    device: str
    #: On torch tensors.
    us: float
    #: On NumPy or CuPy arrays.
    array_us: float
    #: T, from the same turns.
    unit_us: float
    target: float
    family: str = "calls"
    batch: int = 1


def check(name: str, call: Call) -> None:
    for number in range(_CHECKED_CALLS):
        require(call.is_right(np.array(call.run(number).tolist())), f"{name} gives a wrong result")


def time_in_turns(
    calls: Sequence[Call], length: int, turns: int, wait: Callable[[], None]
) -> list[float]:
    """For each, the median turn's microseconds per call. A turn is `length` calls and a `wait`."""
    samples: list[list[float]] = [[] for _ in calls]
    for first in range(_CHECKED_CALLS, _CHECKED_CALLS + turns * length, length):
        for times, (run, _) in zip(samples, calls, strict=True):
            wait()
            start = time.perf_counter()
            for number in range(first, first + length):
                run(number)
            wait()
            times.append((time.perf_counter() - start) * 1e6 / length)
    return [statistics.median(times) for times in samples]


def _measure(torch: Any, name: str, device: str, turns: int) -> CallTimes:
    is_gpu, case = device == "cuda", CASES[name]
    tensors = Library(device, lambda values: torch.tensor(values, device=device))
    arrays = Library(device, importlib.import_module("cupy").asarray if is_gpu else np.array)
    unit = torch_linear(tensors, torch.nn.functional.linear)
    calls = case.prepare(tensors), case.prepare(arrays), unit
    for call in calls:
        check("torch's linear" if call is unit else name, call)
    wait = torch.cuda.synchronize if is_gpu else lambda: None
    times = time_in_turns(calls, _CALLS_IN_A_TURN[device], turns, wait)
    return CallTimes(name, device, *times, case.targets[device])


def describe(torch: Any, device: str) -> dict[str, str]:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[0]
    if device == "cuda":
        return {"name": torch.cuda.get_device_name(), "code_path": f"called from {processor}"}
    threads = nk.get_num_threads()
    return {"name": processor, "code_path": f"{threads} thread" + "s" * (threads > 1)}


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench calls", description=__doc__)
    add = parser.add_argument
    add("--device", choices=_TURNS, help="default: the CPU, and a GPU if torch has one")
    add("--cases", nargs="+", default=[""], metavar="NAME", help="only calls that start with these")
    add(
        "--turns", type=positive, help="default: {cpu} on the CPU, {cuda} on a GPU".format(**_TURNS)
    )
    add_json_option(parser)
    options = parser.parse_args(arguments)
    options.cases = [name for name in CASES if name.startswith(tuple(options.cases))]
    if not options.cases:
        parser.error(f"no call matches --cases; choose from {'; '.join(CASES)}")
    if not importlib.util.find_spec("torch"):
        parser.error("torch is not installed, and its linear is the unit")
    return options


def main(arguments: Sequence[str]) -> None:
    options, torch = _parse(arguments), importlib.import_module("torch")
    available = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    if options.device not in (None, *available):
        raise ValueError(f"torch {torch.__version__} finds no GPU")
    torch.set_num_threads(nk.get_num_threads())
    described, results = {}, []
    for device in [options.device] if options.device else available:
        described[device], turns = describe(torch, device), options.turns or _TURNS[device]
        own = [_measure(torch, name, device, turns) for name in options.cases]
        print("\n{name} ({code_path})\n".format(**described[device]))
        print(table({(times.case, times.batch): vars(times) for times in own}), flush=True)
        results += own
    if options.json:
        options.json.write_text(as_json(described, results), encoding="utf-8")
