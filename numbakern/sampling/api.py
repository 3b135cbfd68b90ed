"""The fused sampler, and the functions that filter rows or take their softmax.

Settings are as in `sample`. `enable_pdl`, `batch_invariant` and `is_deterministic` are
FlashInfer's, and change nothing.
"""

from __future__ import annotations

from typing import Any

from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOAT32, FLOATS, INT64
from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.checks import (
    check_flag,
    check_integer,
    is_scalar,
    parse_dtype,
)
from numbakern.runtime.host.dispatch import context_of
from numbakern.runtime.host.output import Output
from numbakern.runtime.host.plans import planned
from numbakern.sampling.arguments import BACKENDS, Arguments, is_joint
from numbakern.sampling.conversions import mirror_indices
from numbakern.sampling.epilogue import AS_LOG_PROBABILITY, AS_PROBABILITY, WHOLE_ROWS, ChosenIds
from numbakern.sampling.penalties.api import Penalties, histories_of, with_patches
from numbakern.sampling.weighting import LOGITS, PROBABILITIES, Weighting

_WHOLE_ROWS = ChosenIds(nl.IN_ORDER, WHOLE_ROWS, nl.ABSENT)
#: FlashInfer's `tie_break` for it.
_HIGHER_INDEX = 2


@planned
def sample(
    logits: Array,
    *,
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
) -> Array:
    """Draw one token id from each row of `logits`, which has shape ``(..., V)``.

    Tokens are ordered by higher value, then lower index, and every filter keeps a prefix of that
    order. The softcap comes first, and then biases, penalties, the mask, the temperature and the
    filters. Numeric settings are scalars, or arrays that broadcast to the rows.

    Args:
        temperature: Divides the logits. Below 1e-5, the row is greedy.
        top_k: Keeps the first k tokens. It is off at 0 or below.
        top_p: Keeps the shortest prefix with at least this share of the probability.
        min_p: Keeps tokens with at least this share of the largest probability.
        filter_order: With "top_k_first", top-p measures what top-k keeps; with "joint", the row.
        softcap: A logit x becomes ``softcap * tanh(x / softcap)``, but -inf stays. It is off at 0.
        penalties: Biases and penalties, which leave `logits` as it is.
        bitmask: int32 grammar bits, ``(..., words)``. Token t is allowed if bit ``t % 32`` of word
            ``t // 32`` is set. It may also be boolean, ``(..., V)``.
        indices: The row of a 2-D `logits` that each output is drawn from.
        seed: One for the call, or one for each output, which makes a token independent of its
            place in the batch. None takes fresh entropy, also as an entry of a list.
        offset: The step, for the call or each output. A fixed seed needs it to advance.
        from_probs: The rows hold probabilities, which need not sum to 1. They take no temperature,
            softcap or penalties.
        out: Receives the result, as int32 or int64.

    Returns:
        int32 ids, in the leading shape of `logits` or the shape of `indices`. A row with nothing
        to draw, or an index out of range, gives -1.

    Example:
        >>> sample(np.array([[0.0, 9.0, 1.0]]), temperature=0.8, top_p=0.9, seed=7)
        array([1], dtype=int32)
    """
    settings = temperature, top_k, top_p, min_p, is_joint("filter_order", filter_order)
    weighting = weighting_for(from_probs, temperature, softcap, penalties)
    with context_of("logits", logits) as context:
        given = Arguments(context, "logits", logits)
        if indices is not None:
            given.choose_rows("indices", indices, "logits")
        filters, draws = given.filters(*settings), given.draws(seed, offset)
        adjustments, histories = given.adjustments(softcap), histories_of(given, penalties)
        batch, (output, tokens) = given.batch(bitmask), given.tokens(out, given.output_shape)
        adjustments = with_patches(given, histories, adjustments)
        given.sample(weighting, batch, filters, draws, tokens, adjustments)
        return output.deliver()


def weighting_for(from_probs: Any, temperature: Any, softcap: Any, penalties: Any) -> Weighting:
    if not check_flag("from_probs", from_probs):
        return LOGITS
    for name, value, neutral in (("temperature", temperature, 1), ("softcap", softcap, 0)):
        if not is_scalar(value) or value != neutral:
            raise ValueError(f"{name} is {value!r}; expected {neutral} with from_probs")
    if penalties is not None:
        raise ValueError("penalties is given; expected None with from_probs")
    return PROBABILITIES


def _softmax(logits: Array, temperature: Any, form: int, dtype: Any, out: Array | None) -> Array:
    dtype = FLOAT32 if dtype is None else parse_dtype("out_dtype", dtype, FLOATS)
    with context_of("logits", logits) as context:
        given = Arguments(context, "logits", logits)
        temperatures, batch = given.temperature(temperature), given.batch()
        output = given.output(out, given.values.shape, dtype)
        if batch.rows:
            target = nl.floats(output.target)
            BACKENDS[context].softmax(context, batch, temperatures, form, _WHOLE_ROWS, target)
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
    return _softmax(logits, temperature, AS_PROBABILITY, out_dtype, out)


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
    return _softmax(logits, temperature, AS_LOG_PROBABILITY, out_dtype, out)


def _mask_or_renormalize(
    name: str, rows: Array, dtype: Any, out: Array | None, **settings: Any
) -> Array:
    with context_of(name, rows) as context:
        given = Arguments(context, name, rows)
        filters, batch = given.filters(**settings), given.batch()
        output = given.output(out, given.values.shape, given.dtype if dtype is None else dtype)
        if batch.rows:
            weighting = LOGITS if name == "logits" else PROBABILITIES
            BACKENDS[context].mask_or_renormalize(
                context, weighting, batch, filters, nl.floats(output.target)
            )
        return output.deliver()


@planned
def top_k_mask_logits(logits: Array, top_k: int | Array, *, out: Array | None = None) -> Array:
    """Each row with -inf for NaN and for all but its first k tokens, in the input's dtype."""
    return _mask_or_renormalize("logits", logits, None, out, top_k=top_k)


@planned
def top_k_renorm_probs(
    probs: Array, top_k: int | Array, is_deterministic: bool = False, *, out: Array | None = None
) -> Array:
    """Each row's first k tokens scaled to sum to 1, and zeros elsewhere, in the input's dtype."""
    return _mask_or_renormalize("probs", probs, None, out, top_k=top_k)


@planned
def top_p_renorm_probs(
    probs: Array, top_p: float | Array, is_deterministic: bool = False, *, out: Array | None = None
) -> Array:
    """What top-p keeps of each row scaled to sum to 1, and zeros elsewhere, in float32."""
    return _mask_or_renormalize("probs", probs, FLOAT32, out, top_p=top_p)


top_k_renorm_prob, top_p_renorm_prob = top_k_renorm_probs, top_p_renorm_probs


def top_k_indices(given: Arguments, k: int, values: Buffer) -> Output:
    indices = given.output(None, (*given.row_shape, k), INT64)
    if indices.target.size:
        BACKENDS[given.context].top_k(given.context, given.batch(), k, values, indices.target)
    return indices


def _reverse_rows(given: Arguments) -> None:
    rows, last = given.values, given.vocabulary - 1
    strides = (*rows.byte_strides()[:-1], -rows.itemsize)
    view = Buffer(rows.address + last * rows.itemsize, rows.shape, rows.dtype, rows.array, strides)
    given.use(given.context.converted(view, rows.dtype), rows.dtype)


@planned
def top_k(
    values: Array,
    k: int,
    sorted: bool = False,
    deterministic: bool = False,
    tie_break: int = 0,
    dsa_graph_safe: bool = False,
) -> tuple[Array, Array]:
    """The first k entries of each row and their int64 indices, both ``(..., k)``.

    Higher values come first, and then lower indices; or with ``tie_break=2``, which copies the
    rows, higher indices. NaN ranks as -inf. FlashInfer's other keywords change nothing.
    """
    is_reversed = check_integer("tie_break", tie_break, 0, _HIGHER_INDEX) == _HIGHER_INDEX
    with context_of("values", values) as context:
        given = Arguments(context, "values", values)
        k = check_integer("k", k, 0, given.vocabulary)
        first = given.output(None, (*given.row_shape, k), given.dtype)
        if is_reversed and first.target.size:
            _reverse_rows(given)
        indices = top_k_indices(given, k, first.target)
        if is_reversed and (count := indices.target.size):
            context.launch_items(
                mirror_indices, count, 1, count, indices.target, given.vocabulary - 1
            )
        return first.deliver(), indices.deliver()
