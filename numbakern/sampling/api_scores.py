"""A row's first tokens, and the log-probabilities of chosen ones."""

from __future__ import annotations

from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOAT32, INT64, INTEGERS
from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.checks import check_integer, check_shape
from numbakern.runtime.host.dispatch import context_of
from numbakern.runtime.host.output import Output
from numbakern.runtime.host.plans import planned
from numbakern.sampling.arguments import BACKENDS, Arguments
from numbakern.sampling.rewriting import AS_LOG_SHARE, Chosen


def _rank(given: Arguments, k: int, values: Buffer) -> Output:
    indices = given.output(None, (*given.row_shape, k), INT64)
    if indices.target.size:
        BACKENDS[given.context].rank(given.context, given.batch(), k, values, indices.target)
    return indices


def _score(given: Arguments, ids: Buffer, temperature: nl.Setting, out: Array | None) -> Array:
    output, batch = given.output(out, ids.shape, FLOAT32), given.batch()
    if ids.size:
        chosen, target = Chosen(nl.integers(ids), ids.size // batch.rows), nl.floats(output.target)
        BACKENDS[given.context].normalize(
            given.context, batch, temperature, AS_LOG_SHARE, chosen, target
        )
    return output.deliver()


@planned
def top_k(values: Array, k: int) -> tuple[Array, Array]:
    """The first k entries of each row and their int64 indices, both ``(..., k)``.

    Higher values come first, and then lower indices. NaN ranks as -inf.
    """
    with context_of("values", values) as context:
        given = Arguments(context, "values", values)
        k = check_integer("k", k, 0, given.vocabulary)
        first = given.output(None, (*given.row_shape, k), given.dtype)
        indices = _rank(given, k, first.target)
        return first.deliver(), indices.deliver()


@planned
def log_probs(
    logits: Array,
    token_ids: Array,
    temperature: float | Array | None = 1.0,
    *,
    enable_pdl: bool | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Array:
    """`log_softmax` at one id for each row, or at ``(..., n)`` ids, as float32 in their shape.

    An id outside the vocabulary gives NaN. `enable_pdl` and `batch_invariant` change nothing.
    """
    with context_of("logits", logits) as context:
        given = Arguments(context, "logits", logits)
        ids = given.small("token_ids", token_ids, INTEGERS)
        if ids.shape != given.row_shape:
            several = ids.shape[-1:] if ids.ndim > len(given.row_shape) else ()
            check_shape("token_ids", ids, (*given.row_shape, *several))
        return _score(given, ids, given.temperature(temperature), out)


@planned
def top_log_probs(logits: Array, n: int, temperature: float | Array = 1.0) -> tuple[Array, Array]:
    """The float32 log-probabilities of each row's first n tokens, and their int64 ids."""
    with context_of("logits", logits) as context:
        given = Arguments(context, "logits", logits)
        temperatures = given.temperature(temperature)
        ids = _rank(given, check_integer("n", n, 0, given.vocabulary), nl.ABSENT)
        return _score(given, ids.target, temperatures, None), ids.deliver()
