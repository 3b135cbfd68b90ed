"""Time first calls in new processes, with an empty kernel cache and then a filled one."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile

from bench.harness.options import add_json_option
from bench.reports.runs import as_json
from bench.reports.tables import Results, Views, markdown
from numbakern import CudaUnavailableError
from numbakern.runtime.host import hardware

_PROGRAM = """
import time
start = time.perf_counter()
import numpy as np, numbakern as nk
{imports}
imported = time.perf_counter()
{inputs}
ready = time.perf_counter()
{call}
print([imported - start, time.perf_counter() - ready])
"""
_IMPORTS = {
    "cpu": "xp, device = np, 'cpu'",
    "cuda": "import cupy as xp; device = 'cuda'; xp.cuda.Device().synchronize()",
}
#: By name, the code that makes a call's inputs, which is not timed, and then the call.
_CALLS = {
    "sample": (
        "logits = xp.asarray(np.random.default_rng(0).standard_normal((16, 128_512), np.float32))",
        "nk.sample(logits, temperature=0.8, top_k=50, top_p=0.9, seed=1).tolist()",
    ),
    "quantized_linear": (
        "x = xp.asarray(np.ones((64, 4096), np.float32))\n"
        "data = np.zeros((4096, 16 * 144), np.uint8)",
        "nk.quantized_linear(x, nk.QuantizedMatrix(data, 'q4_k').to(device))[0, 0].item()",
    ),
    "EmbeddingCache.lookup": (
        "table = nk.EmbeddingTable(np.zeros((100_000, 144), np.uint8), 'int8', 128)\n"
        "bags = xp.asarray(np.arange(50_000)), xp.asarray(np.arange(0, 50_001, 100))",
        "nk.EmbeddingCache([table], device=device).lookup(*bags)[0, 0].item()",
    ),
}
_QUANTIZE = "values = np.ones((512, 1536), np.float32)", "nk.quantize(values, 'q4_k')"
CASES = {"cpu": _CALLS | {"quantize": _QUANTIZE}, "cuda": _CALLS}


@dataclasses.dataclass
class Start:
    """Seconds, for each repeat."""

    case: str
    device: str
    #: The call alone, with an empty cache.
    cold: list[float] = dataclasses.field(default_factory=list)
    #: The imports and the call, with a filled one.
    warm: list[float] = dataclasses.field(default_factory=list)
    #: The imports' part of `warm`.
    imports: list[float] = dataclasses.field(default_factory=list)
    family: str = "startup"
    batch: int = 1


def _import_and_call_seconds(start: Start, kernel_cache: str) -> list[float]:
    inputs, call = CASES[start.device][start.case]
    program = _PROGRAM.format(imports=_IMPORTS[start.device], inputs=inputs, call=call)
    printed = subprocess.check_output(
        [sys.executable, "-c", program],
        env=os.environ | {"NUMBAKERN_CACHE_DIR": kernel_cache},
    )
    return json.loads(printed)


def measure(cases: list[str], device: str, repeats: int) -> list[Start]:
    """The cases take turns, so that a slow spell of the machine's is shared among them."""
    starts = [Start(case, device) for case in cases]
    for start in starts * repeats:
        with tempfile.TemporaryDirectory() as folder:
            start.cold.append(_import_and_call_seconds(start, folder)[1])
            imports, call = _import_and_call_seconds(start, folder)
        start.warm.append(imports + call)
        start.imports.append(imports)
    return starts


def table(results: Results) -> str:
    def cell(seconds: list[float]) -> str:
        return f"{statistics.median(seconds):.1f} ({max(seconds):.1f})"

    rows = (
        [case, *(cell(result[key]) for key in ("cold", "warm", "imports"))]
        for (case, _), result in results.items()
    )
    return markdown(["First call", "Empty cache", "Filled cache, with imports", "Imports"], rows)


VIEWS: Views = {"times": table}


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.startup", description=__doc__)
    parser.add_argument("--device", choices=CASES, default="cpu", help="(default: cpu)")
    parser.add_argument(
        "--cases", nargs="+", choices=CASES["cpu"], metavar="NAME", help="%(choices)s"
    )
    parser.add_argument("--repeats", type=int, default=5, help="(default: 5)")
    add_json_option(parser)
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error(f"--repeats is {options.repeats}; expected at least 1")
    cases = options.cases or list(CASES[options.device])
    if unknown := set(cases) - set(CASES[options.device]):
        parser.error(f"{min(unknown)} runs only on the CPU")
    try:
        described = {options.device: hardware.describe(options.device)._asdict()}
    except CudaUnavailableError as error:
        sys.exit(f"error: {error}")
    starts = measure(cases, options.device, options.repeats)
    print(table({(start.case, start.batch): vars(start) for start in starts}))
    if options.json:
        text = as_json(described, starts)
        options.json.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    _main()
