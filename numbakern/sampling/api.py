"""The fused sampler, and the functions that filter, score or penalize rows.

Settings are as in `sample`. `enable_pdl`, `batch_invariant` and `is_deterministic` are
FlashInfer's, and change nothing.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, INT64, INTEGERS
from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.checks import (
    check_dtype,
    check_flag,
    check_integer,
    check_shape,
    is_scalar,
    parse_dtype,
)
from numbakern.runtime.host.dispatch import context_of
from numbakern.runtime.host.output import Output
from numbakern.runtime.host.plans import planned
from numbakern.sampling.arguments import BACKENDS, LARGEST_FLOAT32, Arguments, is_joint
from numbakern.sampling.epilogue import AS_LOG_PROBABILITY, AS_PROBABILITY, ChosenIds
from numbakern.sampling.penalties import LONGEST_HISTORY, Ids, Penalties
from numbakern.sampling.settings import NO_TOKEN, Tokens
from numbakern.sampling.weighting import LOGITS, PROBABILITIES

_WHOLE_ROWS = ChosenIds(nl.IN_ORDER, 0)
_SMALLEST_FLOAT32 = float(np.finfo(np.float32).tiny)


@planned
def sample(
    logits: Array,
    *,
    temperature: float | Array = 1.0,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
    filter_order: str = "top_k_first",
    bitmask: Array | None = None,
    indices: Array | None = None,
    seed: int | Array | None = None,
    offset: int | Array = 0,
    from_probs: bool = False,
    out: Array | None = None,
) -> Array:
    """Draw one token id from each row of `logits`, which has shape ``(..., V)``.

    Tokens are ordered by higher value, then lower index, and every filter keeps a prefix of that
    order. The first four settings are scalars, or have an entry for each row.

    Args:
        temperature: Divides the logits. Below 1e-5, the row is greedy.
        top_k: Keeps the first k tokens. It is off at 0 or below.
        top_p: Keeps the shortest prefix with at least this share of the probability.
        min_p: Keeps tokens with at least this share of the largest probability.
        filter_order: With "top_k_first", top-p measures what top-k keeps; with "joint", the row.
        bitmask: int32 grammar bits, ``(..., words)``. Token t is allowed if bit ``t % 32`` of word
            ``t // 32`` is set.
        indices: The row of a 2-D `logits` that each output is drawn from.
        seed: One for the call, or one for each output, which makes a token independent of its
            place in the batch. None takes fresh entropy.
        offset: The step, for the call or each output. A fixed seed needs it to advance.
        from_probs: The rows hold probabilities, which need not sum to 1. They take no temperature.
        out: Receives the result.

    Returns:
        int32 ids, in the leading shape of `logits` or the shape of `indices`. A row with nothing
        to draw, or an index out of range, gives -1.

    Example:
        >>> sample(np.array([[0.0, 9.0, 1.0]]), temperature=0.8, top_p=0.9, seed=7)
        array([1], dtype=int32)
    """
    settings = temperature, top_k, top_p, min_p, is_joint("filter_order", filter_order)
    weighting = PROBABILITIES if check_flag("from_probs", from_probs) else LOGITS
    if weighting is PROBABILITIES:
        _check_no_temperature(temperature)
    with context_of("logits", logits) as context:
        given = Arguments(context, "logits", logits)
        if indices is not None:
            given.choose_rows("indices", indices, "logits")
        filters, draws = given.filters(*settings), given.draws(seed, offset)
        batch, output = given.batch(bitmask), given.output(out, given.output_shape, INT32)
        tokens = Tokens(output.target, nl.ABSENT, False, NO_TOKEN)
        given.sample(weighting, batch, filters, draws, tokens)
        return output.deliver()


def _check_no_temperature(temperature: Any) -> None:
    if not is_scalar(temperature) or temperature != 1:
        raise ValueError(f"temperature is {temperature!r}; expected 1 with from_probs")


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


def _top_k_indices(given: Arguments, k: int, values: Buffer) -> Output:
    indices = given.output(None, (*given.row_shape, k), INT64)
    if indices.target.size:
        BACKENDS[given.context].top_k(given.context, given.batch(), k, values, indices.target)
    return indices


def _log_probs_at(
    given: Arguments, ids: Buffer, temperature: nl.Setting, out: Array | None
) -> Array:
    output, batch = given.output(out, ids.shape, FLOAT32), given.batch()
    if ids.size:
        chosen = ChosenIds(nl.integers(ids), ids.size // batch.rows)
        target = nl.floats(output.target)
        BACKENDS[given.context].softmax(
            given.context, batch, temperature, AS_LOG_PROBABILITY, chosen, target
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
        indices = _top_k_indices(given, k, first.target)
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
        return _log_probs_at(given, ids, given.temperature(temperature), out)


@planned
def top_log_probs(logits: Array, n: int, temperature: float | Array = 1.0) -> tuple[Array, Array]:
    """The float32 log-probabilities of each row's first n tokens, and their int64 ids."""
    with context_of("logits", logits) as context:
        given = Arguments(context, "logits", logits)
        temperatures = given.temperature(temperature)
        ids = _top_k_indices(given, check_integer("n", n, 0, given.vocabulary), nl.ABSENT)
        return _log_probs_at(given, ids.target, temperatures, None), ids.deliver()


def _ids(given: Arguments, name: str, value: Array | None) -> Ids:
    if value is None:
        return Ids(nl.IN_ORDER, 0)
    array = given.lists(name, value, INTEGERS)
    if array.shape[-1] > LONGEST_HISTORY:
        raise ValueError(f"{name} has shape {array.shape}; expected under 2**29 ids in a row")
    return Ids(nl.integers(array), array.shape[-1])


def _biases(given: Arguments, ids: Array | None, values: Array | None) -> tuple[Ids, Any]:
    if (ids is None) != (values is None):
        missing = "bias_ids" if ids is None else "bias_values"
        raise ValueError(f"{missing} is None; expected bias_ids and bias_values together")
    biased = _ids(given, "bias_ids", ids)
    if values is None:
        return biased, nl.ABSENT
    biases = given.small("bias_values", values, FLOATS)
    check_shape("bias_values", biases, (*given.row_shape, biased.width))
    return biased, biases


def _output(given: Arguments, out: Array | None) -> tuple[Output, bool]:
    """Also tells whether `out` is the logits themselves: the one overlap that the kernel allows."""
    context, values = given.context, given.values
    dtype, is_in_place = FLOAT64 if given.dtype == FLOAT64 else FLOAT32, False
    if out is not None:
        buffer = context.view("out", out)
        dtype = check_dtype("out", buffer.dtype, FLOATS)
        is_alike = buffer.dtype == values.dtype and buffer.is_dense() and not values.is_new
        is_in_place = is_alike and bool(buffer.address == values.address)
    computed = dtype if dtype == values.dtype else FLOAT32
    others = given.arrays[1:] if is_in_place else given.arrays
    output = Output(context, out, values.shape, dtype, computed, others)
    return output, is_in_place and not output.target.is_new


@planned
def apply_penalties(
    logits: Array,
    output_ids: Array | None,
    prompt_ids: Array | None = None,
    *,
    repetition: float | Array = 1.0,
    frequency: float | Array = 0.0,
    presence: float | Array = 0.0,
    bias_ids: Array | None = None,
    bias_values: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Add the biases to `logits`, ``(..., V)``, and then apply the three penalties in turn.

    Id arrays are ``(..., n)``, in which an id outside the vocabulary, such as -1, is padding. The
    penalties are scalars, or have an entry for each row.

    Args:
        output_ids: The tokens generated so far.
        prompt_ids: The prompt's tokens.
        repetition: Divides a positive logit, and multiplies a negative one, once for each distinct
            token of the prompt or the output. An array's entry that is not above 0 is off.
        frequency: Is subtracted for each time that a token was generated.
        presence: Is subtracted once from each token that was generated.
        bias_ids: The tokens to which `bias_values` are added. Repeats add up.
        out: Receives the result, in its own float dtype. It may be `logits` itself.

    Returns:
        float32, since 16 bits would round a mild penalty away; or float64 for such logits.
    """
    with context_of("logits", logits) as context:
        given = Arguments(context, "logits", logits)
        penalties = Penalties(
            _ids(given, "output_ids", output_ids),
            _ids(given, "prompt_ids", prompt_ids),
            *_biases(given, bias_ids, bias_values),
            given.real("repetition", repetition, _SMALLEST_FLOAT32, LARGEST_FLOAT32),
            given.real("frequency", frequency, -LARGEST_FLOAT32, LARGEST_FLOAT32),
            given.real("presence", presence, -LARGEST_FLOAT32, LARGEST_FLOAT32),
        )
        output, is_in_place = _output(given, out)
        if rows := given.batch().rows:
            if not is_in_place:
                context.copy(output.target, given.values)
            BACKENDS[context].penalize(
                context, rows, nl.floats(output.target), given.vocabulary, penalties
            )
        return output.deliver()
