"""`quantize` beside ggml's quantizer: the time, and the error that each leaves."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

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
#: Without a peer, an error above this is still certainly wrong: Q1_0's is about 0.6.
_LARGEST_ERROR = 0.65


def _name(qtype: str, weighted: bool) -> str:
    return f"quantize {qtype}" + ", with importance" * weighted


def _case(setting: Setting, qtype: str, weighted: bool, ggml: Ggml | None) -> Case:
    rng, errors, peers = np.random.default_rng(0), {}, {}
    values = rng.standard_normal(_SHAPE, np.float32)
    importance = rng.lognormal(0, 1.5, _SHAPE[1]).astype(np.float32) if weighted else None
    ours = functools.partial(nk.quantize, values, qtype, importance=importance)
    if ggml:
        theirs = functools.partial(ggml.quantize, values, reference.ggml_type(qtype), importance)
        peers[f"ggml {ggml.version}"] = [theirs]

    def error_of(data: np.ndarray) -> float:
        roots = 1 if importance is None else np.sqrt(importance)
        found = reference.decode(data, qtype)
        return float(reference.relative_error(found * roots, values * roots))

    def check() -> None:
        errors["error"] = error_of(ours().to_ggml())
        if ggml:
            errors["peer's error"] = error_of(theirs())
        is_right = errors["error"] <= 1.02 * errors.get("peer's error", _LARGEST_ERROR)
        require(is_right, f"quantizing to {qtype} leaves {errors}")

    trial = Trial([ours], [limit.reader(values)], check, peers)
    timer = timers.interleaved(setting.options.seconds)
    name = _name(qtype, weighted)
    return Case("quantizing", name, 1, values.nbytes, timer, [trial], details=errors)


def cases(setting: Setting) -> Iterator[Case]:
    """None for a GPU: its arrays are quantized on the CPU too."""
    jobs = [] if setting.is_gpu else itertools.product(_QTYPES, (False, True))
    wanted = [job for job in jobs if setting.wants(_name(*job), 1)]
    ggml = find_ggml(setting.options.ggml, nk.get_num_threads()) if wanted else None
    return (_case(setting, *job, ggml) for job in wanted)


def _cells(result: dict[str, Any] | None) -> list[str]:
    if result is None:
        return ["", "", ""]
    errors = (result["details"].get(name) for name in ("error", "peer's error"))
    return [*("" if error is None else f"{error:.4f}" for error in errors), time_cell(result)]


def _table(results: Results) -> str:
    rows = []
    for qtype in _QTYPES:
        plain, weighted = (results.get((_name(qtype, flag), 1)) for flag in (False, True))
        if plain or weighted:
            rows.append([qtype.upper(), *_cells(plain), *_cells(weighted)])
    titles = "Type", "Error", "ggml's", "Time", "Weighted error", "ggml's", "Time with importance"
    return markdown(list(titles), rows)


VIEWS: Views = {"times": _table}
