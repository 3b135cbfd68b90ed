"""Functions that give whole rows back, under FlashInfer's names.

Settings are as in `sample`. `enable_pdl`, `batch_invariant` and `is_deterministic` change nothing.
"""

from __future__ import annotations

from typing import Any

from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOAT32, FLOATS
from numbakern.runtime.host.buffer import Array
from numbakern.runtime.host.checks import parse_dtype
from numbakern.runtime.host.dispatch import context_of
from numbakern.runtime.host.plans import planned
from numbakern.sampling.arguments import BACKENDS, Arguments
from numbakern.sampling.rewriting import AS_LOG_SHARE, AS_SHARE, Chosen
from numbakern.sampling.weighting import LOGITS, PROBABILITIES

_WHOLE_ROWS = Chosen(nl.IN_ORDER, 0)


def _normalize(logits: Array, temperature: Any, form: int, dtype: Any, out: Array | None) -> Array:
    dtype = FLOAT32 if dtype is None else parse_dtype("out_dtype", dtype, FLOATS)
    with context_of("logits", logits) as context:
        given = Arguments(context, "logits", logits)
        temperatures, batch = given.temperature(temperature), given.batch()
        output = given.output(out, given.values.shape, dtype)
        if batch.rows:
            target = nl.floats(output.target)
            BACKENDS[context].normalize(context, batch, temperatures, form, _WHOLE_ROWS, target)
        return output.deliver()


@planned
def softmax(
    logits: Array,
    temperature: float | Array | None = None,
    enable_pdl: bool | None = None,
    *,
    batch_invariant: bool = False,
    out_dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """Each row's probabilities, in float32 or `out_dtype`.

    A greedy row is one-hot, and a row with no weight is zeros.
    """
    return _normalize(logits, temperature, AS_SHARE, out_dtype, out)


@planned
def log_softmax(
    logits: Array,
    temperature: float | Array | None = None,
    *,
    enable_pdl: bool | None = None,
    batch_invariant: bool = False,
    out_dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """The logarithm of `softmax`, which stays finite where that would underflow."""
    return _normalize(logits, temperature, AS_LOG_SHARE, out_dtype, out)


def _keep(name: str, rows: Array, dtype: Any, out: Array | None, **settings: Any) -> Array:
    with context_of(name, rows) as context:
        given = Arguments(context, name, rows)
        filters, batch = given.filters(**settings), given.batch()
        output = given.output(out, given.values.shape, given.dtype if dtype is None else dtype)
        if batch.rows:
            weighting = LOGITS if name == "logits" else PROBABILITIES
            BACKENDS[context].keep(context, weighting, batch, filters, nl.floats(output.target))
        return output.deliver()


@planned
def top_k_mask_logits(logits: Array, top_k: int | Array, *, out: Array | None = None) -> Array:
    """Each row with -inf for NaN and for all but its first k tokens, in the input's dtype."""
    return _keep("logits", logits, None, out, top_k=top_k)


@planned
def top_k_renorm_probs(
    probs: Array, top_k: int | Array, is_deterministic: bool = False, *, out: Array | None = None
) -> Array:
    """Each row's first k tokens scaled to sum to 1, and zeros elsewhere, in the input's dtype."""
    return _keep("probs", probs, None, out, top_k=top_k)


@planned
def top_p_renorm_probs(
    probs: Array, top_p: float | Array, is_deterministic: bool = False, *, out: Array | None = None
) -> Array:
    """What top-p keeps of each row scaled to sum to 1, and zeros elsewhere, in float32."""
    return _keep("probs", probs, FLOAT32, out, top_p=top_p)


top_k_renorm_prob, top_p_renorm_prob = top_k_renorm_probs, top_p_renorm_probs
