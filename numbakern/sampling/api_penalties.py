"""Logit biases, and penalties on the tokens that a request has already seen."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOAT32, FLOAT64, FLOATS, INTEGERS
from numbakern.runtime.host.buffer import Array
from numbakern.runtime.host.checks import check_dtype, check_shape
from numbakern.runtime.host.dispatch import context_of
from numbakern.runtime.host.output import Output
from numbakern.runtime.host.plans import planned
from numbakern.sampling.arguments import BACKENDS, LARGEST_FLOAT32, Arguments
from numbakern.sampling.penalizing import LONGEST_HISTORY, Ids, Penalties

_SMALLEST_FLOAT32 = float(np.finfo(np.float32).tiny)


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
