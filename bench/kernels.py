"""Time each family beside its peer and the memory limit. Every result is checked first."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import numbakern as nk
from bench.cache import cases as cache
from bench.cache import workload
from bench.experts import cases as experts
from bench.harness.case import Case, Result, measure
from bench.harness.options import add_json_option, file_in_a_folder
from bench.harness.setting import Setting
from bench.linear import cases as linear
from bench.linear import quantizing
from bench.peers import recorded
from bench.reports.runs import as_json
from bench.sampling import cases as sampling
from numbakern.runtime.host import hardware

FAMILIES = {
    "sampling": sampling,
    "linear": linear,
    "experts": experts,
    "quantizing": quantizing,
    "cache": cache,
}
_COLUMNS = "| {:<10} | {:<64} | {:>5} | {:>9} | {:>6} | {:>9} | {:>9} | {:>8} | {:<28} | {}"
_TITLES = (
    "family",
    "case",
    "batch",
    "us",
    "GB/s",
    "limit us",
    "peer us",
    "speed-up",
    "peer",
    "notes",
)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog="See also python -m bench calls --help, and python -m bench generate --help.",
    )
    parser.add_argument(
        "families", nargs="*", metavar="family", help=f"{', '.join(FAMILIES)} (default: all)"
    )
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), help="default: the CPU, and a GPU if there is one"
    )
    parser.add_argument("--cases", nargs="+", metavar="NAME", help="only these cases, such as q4_k")
    parser.add_argument(
        "--batches", nargs="+", type=int, metavar="N", help="only these batch sizes"
    )
    parser.add_argument(
        "--rows",
        nargs="+",
        choices=sampling.ROW_CHOICES,
        default=sampling.ROW_CHOICES,
        help="the rows to sample from (default: all)",
    )
    parser.add_argument(
        "--logits", type=Path, metavar="FILE", help="also sample from these real logits (.npy)"
    )
    parser.add_argument(
        "--shapes",
        nargs="+",
        type=linear.parse_shapes,
        default=[linear.SHAPE_SETS[name] for name in ("main", "8b", "example")],
        metavar="INxOUT",
        help="the layers' shapes, or a set: main (16384x5120), 8b, example or batches "
        "(default: the first three)",
    )
    parser.add_argument(
        "--activations",
        nargs="+",
        choices=("float32", "bfloat16", "float16"),
        default=["float32", "bfloat16"],
        help="the linear layers' dtypes; other shapes get the first (default: float32 bfloat16)",
    )
    parser.add_argument("--threads", type=int, help="CPU threads, for the peers too")
    parser.add_argument(
        "--seconds", type=float, default=1.0, help="the time for each CPU measurement"
    )
    parser.add_argument(
        "--ggml", type=Path, metavar="FOLDER", help="ggml's libraries (default: llama-cpp-python's)"
    )
    parser.add_argument(
        "--record",
        nargs="?",
        const=recorded.FILE,
        type=file_in_a_folder,
        metavar="FILE",
        help="write the times of the GPU peers that ran here (default: bench/peer-times.csv)",
    )
    add_json_option(parser)
    experts.add_options(parser)
    workload.add_options(parser)
    options = parser.parse_args(arguments)
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"no family is called {min(unknown)!r}; choose from {', '.join(FAMILIES)}")
    return options


def _table_row(result: Result) -> str:
    peer = ("", "", "")
    if result.peer_us is not None:
        name = result.peer + " (recorded)" * result.peer_is_recorded
        peer = f"{result.peer_us:.1f}", f"{result.peer_us / result.us:.2f}", name
    ours = f"{result.us:.1f}", f"{result.gb_per_s:.1f}", f"{result.limit_us:.1f}"
    details = "; ".join(f"{name} {value:.4g}" for name, value in result.details.items())
    return _COLUMNS.format(result.family, result.case, result.batch, *ours, *peer, details)


def _record(file: Path, case: Case, result: Result, hardware_name: str) -> int:
    """How many times were written. Only a case that is a row of the file itself has any."""
    times = {peer: us for peer, us in result.peers.items() if peer not in result.recorded_peers}
    if not times or list(case.recorded_as) != [case.name]:
        return 0
    recorded.record(file, case.family, case.name, case.batch, hardware_name, times)
    return len(times)


def main(arguments: Sequence[str]) -> None:
    options = _parse(arguments)
    if options.threads is not None:
        nk.set_num_threads(options.threads)
    devices = [options.device] if options.device else hardware.devices()
    described, results = {device: hardware.describe(device)._asdict() for device in devices}, []
    card, written = described.get("cuda", {}).get("name"), 0
    if options.record and card not in recorded.COLUMNS:
        raise ValueError(f"--record needs one of these GPUs: {', '.join(recorded.COLUMNS)}")
    for device, description in described.items():
        name, code_path = description["name"], description["code_path"]
        print(f"\n{name} ({code_path})\n\n{_COLUMNS.format(*_TITLES)}\n{'|---' * len(_TITLES)}")
        for family in options.families or FAMILIES:
            for case in FAMILIES[family].cases(Setting(device, options)):
                results.append(measure(case, device, name))
                print(_table_row(results[-1]), flush=True)
                if options.json:  # after each case, so that an interrupted run keeps its times
                    options.json.write_text(as_json(described, results), encoding="utf-8")
                if options.record and device == "cuda":
                    written += _record(options.record, case, results[-1], name)
    if not results:
        raise ValueError("no case matches --cases and --batches")
    if options.record:
        print(f"\nWrote {written} peer times to {options.record}.")
