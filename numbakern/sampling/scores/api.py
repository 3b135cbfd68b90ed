"""The functions that give log-probabilities of chosen tokens."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOAT32, INT32, INT64, INTEGERS
from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.checks import check_flag, check_integer, check_shape
from numbakern.runtime.host.dispatch import Backends, context_of
from numbakern.runtime.host.output import Output
from numbakern.runtime.host.plans import planned
from numbakern.sampling.adjustments import UNADJUSTED, Adjustments
from numbakern.sampling.api import top_k_indices, weighting_for
from numbakern.sampling.arguments import BACKENDS, Arguments, is_joint
from numbakern.sampling.conversions import take_logarithms
from numbakern.sampling.epilogue import AS_LOG_PROBABILITY, ChosenIds
from numbakern.sampling.penalties.api import Penalties, histories_of, with_patches
from numbakern.sampling.rows import Batch
from numbakern.sampling.scores.scorer import Scores
from numbakern.sampling.scores.summary import SUMMARY_WORDS
from numbakern.sampling.settings import NO_TOKEN, Draws, Filters, Tokens
from numbakern.sampling.steps import MAX_CANDIDATES
from numbakern.sampling.weighting import PROBABILITIES

SCORING = Backends("numbakern.sampling.scores")
_NO_TOKENS = Tokens(nl.ABSENT, nl.ABSENT, False, NO_TOKEN)
_NANOSECONDS_PER_LOGARITHM = 4


class Drawn(NamedTuple):
    """What `sample_with_log_probs` gives. Ids and ranks are int32, and the others float32."""

    #: As `sample` gives them.
    tokens: Array
    #: Of each token, or NaN where that is -1.
    log_probs: Array
    #: Each token's place in the ordering, from 1; or 0 where it is -1.
    ranks: Array
    #: ``(..., n)``: the first n tokens of the ordering.
    top_tokens: Array
    top_log_probs: Array


def new_summaries(given: Arguments) -> Buffer:
    return given.context.temporary((given.row_count, SUMMARY_WORDS), INT64)


def score(
    given: Arguments,
    batch: Batch,
    filters: Filters,
    draws: Draws,
    tokens: Tokens,
    scores: Scores,
    adjustments: Adjustments = UNADJUSTED,
) -> None:
    if outputs := given.row_count if given.rows is nl.IN_ORDER else math.prod(given.output_shape):
        filters, adjustments = given.for_kernel(filters, adjustments)
        arguments = outputs, batch, filters, draws, tokens, adjustments, scores
        SCORING[given.context].score(given.context, *arguments)


def _as_logits(given: Arguments, batch: Batch) -> Batch:
    context = given.context
    logits = context.converted(given.values, FLOAT32)
    context.launch_items(
        take_logarithms, logits.size, _NANOSECONDS_PER_LOGARITHM, logits.size, logits
    )
    return batch._replace(values=logits, stride=given.vocabulary)


@planned
def sample_with_log_probs(
    logits: Array,
    n: int = 0,
    *,
    filtered: bool = False,
    temperature: float | Array = 1.0,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
    filter_order: str = "top_k_first",
    softcap: float | Array = 0.0,
    penalties: Penalties | None = None,
    bitmask: Array | None = None,
    indices: Array | None = None,
    seed: int | Array | None = None,
    offset: int | Array = 0,
    from_probs: bool = False,
    out: Array | None = None,
) -> Drawn:
    """Draw the token that `sample` would, with its log-probability and rank, and the top n.

    Args:
        n: Up to 1,024. `top_log_probs` gives more.
        filtered: Describe the distribution that is drawn from, in which a dropped token has -inf.
            Otherwise it is the softmax of `logits` as given, which no setting changes.
        out: Receives the tokens. It and the other keywords are those of `sample`.
    """
    settings = temperature, top_k, top_p, min_p, is_joint("filter_order", filter_order)
    weighting = weighting_for(from_probs, temperature, softcap, penalties)
    filtered = check_flag("filtered", filtered)
    with context_of("logits", logits) as context:
        given = Arguments(context, "logits", logits)
        n = check_integer("n", n, 0, min(given.vocabulary, MAX_CANDIDATES))
        if indices is not None:
            given.choose_rows("indices", indices, "logits")
        filters, draws = given.filters(*settings), given.draws(seed, offset)
        adjustments, histories = given.adjustments(softcap), histories_of(given, penalties)
        batch, shape = given.batch(bitmask), given.output_shape
        output, tokens = given.tokens(out, shape)
        own, ranks = (given.output(None, shape, dtype) for dtype in (FLOAT32, INT32))
        first, theirs = (given.output(None, (*shape, n), dtype) for dtype in (INT32, FLOAT32))
        scores = Scores(
            is_raw=not filtered,
            log_probs=nl.ABSENT if filtered else own.target,
            kept_log_probs=own.target if filtered else nl.ABSENT,
            ranks=ranks.target,
            n=n,
            top_tokens=first.target,
            top_log_probs=theirs.target,
        )
        if weighting is PROBABILITIES:  # logarithms would round, and could give another token
            given.sample(weighting, batch, filters, draws, tokens)
            scores = scores._replace(given=nl.integers(output.target))
            batch = _as_logits(given, batch)
        adjustments = with_patches(given, histories, adjustments)
        score(given, batch, filters, draws, tokens, scores, adjustments)
        results = tuple(some.deliver() for some in (output, own, ranks, first, theirs))
        return context.allocate(Drawn._make, results)


def _find_log_probs(
    given: Arguments, ids: Buffer, temperature: nl.Setting, output: Output, sums: Output | None
) -> None:
    if given.row_count and (ids.size or sums):
        log_sums = sums.target if sums else nl.ABSENT
        chosen = ChosenIds(nl.integers(ids), ids.size // given.row_count, log_sums)
        arguments = temperature, AS_LOG_PROBABILITY, chosen, nl.floats(output.target)
        BACKENDS[given.context].softmax(given.context, given.batch(), *arguments)


def _or(value: Any, default: float) -> Any:
    return default if value is None else value


@planned
def log_probs(
    logits: Array,
    token_ids: Array,
    temperature: float | Array | None = 1.0,
    *,
    return_lse: bool = False,
    enable_pdl: bool | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
    lse_out: Array | None = None,
    top_k: int | Array | None = None,
    top_p: float | Array | None = None,
    min_p: float | Array | None = None,
    filter_apply_order: str = "top_k_first",
) -> Any:
    """`log_softmax` at one id for each row, or at ``(..., n)`` ids, as float32 in their shape.

    An id outside the vocabulary gives NaN. `enable_pdl` and `batch_invariant` change nothing.

    Args:
        return_lse: Also give each row's log-sum-exp at the temperature. `lse_out` implies it.
        top_k: With this, `top_p` or `min_p`, the one id of each row is scored among what the
            filters of `sample` keep, and has -inf if they drop it. They exclude `return_lse`.
    """
    joint = is_joint("filter_apply_order", filter_apply_order)
    return_lse = check_flag("return_lse", return_lse) or lse_out is not None
    is_filtered = not (top_k is None and top_p is None and min_p is None)
    if is_filtered and return_lse:
        raise ValueError("return_lse or lse_out is given; expected neither with a filter")
    with context_of("logits", logits) as context:
        given = Arguments(context, "logits", logits)
        ids = given.small("token_ids", token_ids, INTEGERS)
        if ids.shape != given.row_shape:
            several = ids.shape[-1:] if ids.ndim > len(given.row_shape) else ()
            check_shape(
                "token_ids",
                ids,
                (*given.row_shape, *((1,) if is_filtered and several else several)),
            )
        filters = given.filters(
            _or(temperature, 1.0), _or(top_k, 0), _or(top_p, 1.0), _or(min_p, 0.0), joint
        )
        output = given.output(out, ids.shape, FLOAT32)
        sums = given.output(lse_out, given.row_shape, FLOAT32, "lse_out") if return_lse else None
        if is_filtered:
            scores = Scores(kept_log_probs=output.target, given=nl.integers(ids), was_drawn=False)
            score(given, given.batch(), filters, given.draws(0, 0), _NO_TOKENS, scores)
        else:
            _find_log_probs(given, ids, filters.temperature, output, sums)
        return (output.deliver(), sums.deliver()) if sums else output.deliver()


@planned
def top_log_probs(logits: Array, n: int, temperature: float | Array = 1.0) -> tuple[Array, Array]:
    """The float32 log-probabilities of each row's first n tokens, and their int64 ids."""
    with context_of("logits", logits) as context:
        given = Arguments(context, "logits", logits)
        temperatures = given.temperature(temperature)
        ids = top_k_indices(given, check_integer("n", n, 0, given.vocabulary), nl.ABSENT)
        output = given.output(None, ids.target.shape, FLOAT32)
        _find_log_probs(given, ids.target, temperatures, output, None)
        return output.deliver(), ids.deliver()
