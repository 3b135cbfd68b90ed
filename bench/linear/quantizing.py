"""`quantize` beside ggml's quantizer: the time, and the error that each leaves."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

import numbakern as nk
from bench.harness import limit, timers
from bench.harness.case import Case, Trial, require
from bench.harness.setting import Setting
from bench.linear import reference
from bench.peers.ggml import Ggml, find_ggml
from bench.reports.tables import Results, Views, markdown, time_cell

_SHAPE = 512, 1536
_QTYPES = [qtype for qtype in reference.QUANTIZED if not qtype.startswith(("iq1", "iq2", "iq3"))]
#: Without a peer, an error above this is still certainly wrong: Q2_K's is about 0.3.
_LARGEST_ERROR = 0.35


def _case(setting: Setting, qtype: str, ggml: Ggml | None) -> Case:
    values, errors = np.random.default_rng(0).standard_normal(_SHAPE, np.float32), {}
    ours, peers = functools.partial(nk.quantize, values, qtype), {}
    if ggml:
        theirs = functools.partial(ggml.quantize, values, reference.ggml_type(qtype))
        peers[f"ggml {ggml.version}"] = [theirs]

    def error_of(data: np.ndarray) -> float:
        return float(reference.relative_error(reference.decode(data, qtype), values))

    def check() -> None:
        errors["error"] = error_of(ours().to_ggml())
        if ggml:
            errors["peer's error"] = error_of(theirs())
        is_right = errors["error"] <= 1.02 * errors.get("peer's error", _LARGEST_ERROR)
        require(is_right, f"quantizing to {qtype} leaves {errors}")

    trial = Trial([ours], [limit.reader(values)], check, peers)
    timer = timers.interleaved(setting.options.seconds)
    return Case("quantizing", f"quantize {qtype}", 1, values.nbytes, timer, [trial], details=errors)


def cases(setting: Setting) -> Iterator[Case]:
    """None for a GPU: its arrays are quantized on the CPU too."""
    wanted = [q for q in _QTYPES if setting.wants(f"quantize {q}", 1) and not setting.is_gpu]
    ggml = find_ggml(setting.options.ggml, nk.get_num_threads()) if wanted else None
    return (_case(setting, qtype, ggml) for qtype in wanted)


def _table(results: Results) -> str:
    rows = []
    for (case, _), result in results.items():
        errors = (result["details"].get(name) for name in ("error", "peer's error"))
        cells = ("" if error is None else f"{error:.4f}" for error in errors)
        rows.append([case.removeprefix("quantize ").upper(), *cells, time_cell(result)])
    return markdown(["Type", "Error", "ggml's", "Time"], rows)


VIEWS: Views = {"times": _table}
