"""Time first calls in new processes, with an empty kernel cache and then a filled one."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile

from bench.reports import Views, add_json_option, as_json
from bench.tables import Results, markdown
from numbakern.runtime import hardware

_PROGRAM = """
import time
start = time.perf_counter()
import numpy as np, numbakern as nk
imported = time.perf_counter()
{inputs}
ready = time.perf_counter()
{call}
print([imported - start, time.perf_counter() - ready])
"""
#: By name, the code that makes a call's inputs, which is not timed, and then the call.
_CPU_CALLS = {
    "sample": (
        "logits = np.random.default_rng(0).standard_normal((16, 128_512), np.float32)",
        "nk.sample(logits, temperature=0.8, top_k=50, top_p=0.9, seed=1)",
    ),
    "quantized_linear": (
        "x, data = np.ones((64, 4096), np.float32), np.zeros((4096, 16 * 144), np.uint8)",
        "nk.quantized_linear(x, nk.QuantizedMatrix(data, 'q4_k'))",
    ),
    "quantize": ("values = np.ones((512, 1536), np.float32)", "nk.quantize(values, 'q4_k')"),
    "EmbeddingCache.lookup": (
        "table = nk.EmbeddingTable(np.zeros((100_000, 144), np.uint8), 'int8', 128)",
        "nk.EmbeddingCache([table]).lookup(np.arange(50_000), np.arange(0, 50_001, 100))",
    ),
}
#: Compiling needs no GPU. Of all first calls on one, these two compile the most.
_GPU_CODE = {
    "GPU code of sample": (
        "from numbakern.sampling.cuda import samplers",
        "next(iter(samplers)).code((9, 0), (9, 0))",
    ),
    "GPU code of EmbeddingCache.lookup": (
        "from numbakern.cache import cuda_fetch as fetch, cuda_find as find, cuda_pool as pool\n"
        "from numbakern.cache import misses, policies",
        "for kernel in (find.begin_call, find.find_bad_index, find.find_rows, misses.group.cuda,\n"
        "    policies.admit.cuda, fetch.order_jobs, fetch.fetch_rows, pool.pool_bags):\n"
        "    kernel.code((9, 0), (9, 0))",
    ),
}
CASES = _CPU_CALLS | (_GPU_CODE if importlib.util.find_spec("numba_cuda") else {})


@dataclasses.dataclass
class Start:
    """Seconds, for each repeat."""

    case: str
    #: The call alone, with an empty cache.
    cold: list[float] = dataclasses.field(default_factory=list)
    #: The imports and the call, with a filled one.
    warm: list[float] = dataclasses.field(default_factory=list)
    #: The imports' part of `warm`.
    imports: list[float] = dataclasses.field(default_factory=list)
    family: str = "startup"
    device: str = "cpu"
    batch: int = 1


def _import_and_call_seconds(case: str, kernel_cache: str) -> list[float]:
    inputs, call = CASES[case]
    printed = subprocess.check_output(
        [sys.executable, "-c", _PROGRAM.format(inputs=inputs, call=call)],
        env=os.environ | {"NUMBAKERN_CACHE_DIR": kernel_cache},
    )
    return json.loads(printed)


def measure(cases: list[str], repeats: int) -> list[Start]:
    """The cases take turns, so that a slow spell of the machine's is shared among them."""
    starts = [Start(case) for case in cases]
    for start in starts * repeats:
        with tempfile.TemporaryDirectory() as folder:
            start.cold.append(_import_and_call_seconds(start.case, folder)[1])
            imports, call = _import_and_call_seconds(start.case, folder)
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
    parser.add_argument(
        "--cases", nargs="+", choices=CASES, default=list(CASES), metavar="NAME", help="%(choices)s"
    )
    parser.add_argument("--repeats", type=int, default=5, help="(default: 5)")
    add_json_option(parser)
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error(f"--repeats is {options.repeats}; expected at least 1")
    starts = measure(options.cases, options.repeats)
    print(table({(start.case, start.batch): vars(start) for start in starts}))
    if options.json:
        text = as_json({"cpu": hardware.describe("cpu")}, starts)
        options.json.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    _main()
