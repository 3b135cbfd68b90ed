"""The shapes and dtypes of the sampling functions' results, which a compiler needs in advance.

A rule gets the first argument, which holds the rows, and all arguments by name. It checks nothing:
the function itself does that when the graph runs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from numbakern import sampling
from numbakern.runtime.dtypes import FLOATS, INTEGERS
from numbakern.runtime.host.checks import parse_dtype

Given = dict[str, Any]
Rule = Callable[[Tensor, Given], list[Tensor]]
#: What FlashInfer's samplers may return after the ids, in order.
_EXTRAS = {"valid": torch.bool, "logprob": torch.float32, "kept_logprob": torch.float32}


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, list):
        return (len(value), *(_shape(value[0]) if value else ()))
    return tuple(value.shape) if isinstance(value, Tensor) else ()


def _dtype(name: str, given: Given, allowed: Any) -> torch.dtype:
    return getattr(torch, parse_dtype(name, given[name] or "float32", allowed).name)


def _for_each_row(rows: Tensor, dtype: torch.dtype, *last: int) -> Tensor:
    return rows.new_empty((*rows.shape[:-1], *last), dtype=dtype)


def _tokens(rows: Tensor, given: Given, dtype: torch.dtype = torch.int32) -> list[Tensor]:
    if given.get("indices") is None:
        return [_for_each_row(rows, dtype)]
    return [rows.new_empty(_shape(given["indices"]), dtype=dtype)]


def _flashinfer_tokens(rows: Tensor, given: Given) -> list[Tensor]:
    results = _tokens(rows, given, getattr(given["indices"], "dtype", torch.int32))
    for name, dtype in _EXTRAS.items():
        if _is_wanted(name, given):
            results += _tokens(rows, given, dtype)
    return results


def _is_wanted(name: str, given: Given) -> bool:
    return bool(given.get(f"return_{name}")) or given.get(f"{name}_out") is not None


def _drawn(rows: Tensor, given: Given) -> list[Tensor]:
    (tokens,) = _tokens(rows, given)
    top = (*tokens.shape, given["n"])
    shapes = [(tokens.shape, torch.float32), (tokens.shape, torch.int32)]
    shapes += [(top, torch.int32), (top, torch.float32)]
    return [tokens, *(rows.new_empty(shape, dtype=dtype) for shape, dtype in shapes)]


def _verified(rows: Tensor, given: Given) -> list[Tensor]:
    return [
        rows.new_empty(shape, dtype=torch.int32) for shape in (rows.shape[:-1], rows.shape[:-2])
    ]


def _softcapped(rows: Tensor, given: Given) -> list[Tensor]:
    for_each_row = [
        _for_each_row(rows, dtype) for dtype in (torch.int64, torch.int64, torch.float32)
    ]
    return [*for_each_row, rows.new_empty(rows.shape, dtype=torch.bfloat16)]


def _whole_rows(dtype_of: Callable[[Tensor, Given], torch.dtype]) -> Rule:
    return lambda rows, given: [rows.new_empty(rows.shape, dtype=dtype_of(rows, given))]


def _top(rows: Tensor, dtype: torch.dtype, count: int) -> list[Tensor]:
    return [_for_each_row(rows, dtype, count), _for_each_row(rows, torch.int64, count)]


def _chain(rows: Tensor, given: Given) -> list[Tensor]:
    count, length = rows.shape[:2]
    return [
        rows.new_empty(shape, dtype=torch.int32) for shape in ((count, length + 1), count, count)
    ]


def _from_uniforms(rows: Tensor, given: Given) -> list[Tensor]:
    return [rows.new_empty(_shape(given["uniform_sample"]), dtype=_dtype("dtype", given, INTEGERS))]


def _log_probs(rows: Tensor, given: Given) -> list[Tensor]:
    chosen = rows.new_empty(_shape(given["token_ids"]), dtype=torch.float32)
    return [chosen, _for_each_row(rows, torch.float32)] if _is_wanted("lse", given) else [chosen]


_FLASHINFER = [name for name in sampling.__all__ if "sampling_from_" in name]
RESULTS: dict[str, Rule] = {
    "sample": _tokens,
    **dict.fromkeys(_FLASHINFER, _flashinfer_tokens),
    "sample_with_log_probs": _drawn,
    "softcap_sampling_from_logits": _softcapped,
    "verify_drafts": _verified,
    "chain_speculative_sampling": _chain,
    **dict.fromkeys(["multinomial_from_uniform", "get_sample_index"], _from_uniforms),
    **dict.fromkeys(
        ["softmax", "log_softmax"], _whole_rows(lambda _, given: _dtype("out_dtype", given, FLOATS))
    ),
    **dict.fromkeys(
        ["top_k_mask_logits", "top_k_renorm_probs"], _whole_rows(lambda rows, _: rows.dtype)
    ),
    "top_p_renorm_probs": _whole_rows(lambda *_: torch.float32),
    "apply_penalties": _whole_rows(lambda rows, _: torch.promote_types(rows.dtype, torch.float32)),
    "top_k": lambda rows, given: _top(rows, rows.dtype, given["k"]),
    "top_log_probs": lambda rows, given: _top(rows, torch.float32, given["n"]),
    "log_probs": _log_probs,
}
#: The arguments that a function writes, and which of its results each one is.
WRITTEN = {
    "out": 0,
    "lse_out": 1,
    "logprob_out": 1,
    "kept_logprob_out": -1,
    "maybe_output_accepted_token_num": 1,
    "maybe_output_emitted_draft_token_num": 2,
}
