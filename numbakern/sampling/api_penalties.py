"""Logit biases, and penalties on the tokens that a request has already seen."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbakern.runtime.checks import check_shape
from numbakern.runtime.dispatch import place_of
from numbakern.runtime.dtypes import FLOATS, INTEGERS
from numbakern.runtime.operands import ABSENT, IN_ORDER, floats, integers
from numbakern.runtime.place import Array
from numbakern.sampling.arguments import BACKENDS, LARGEST_FLOAT32, Arguments
from numbakern.sampling.penalizing import LONGEST_HISTORY, Ids, Penalties

_SMALLEST_FLOAT32 = float(np.finfo(np.float32).tiny)


def _ids(given: Arguments, name: str, value: Array | None) -> Ids:
    if value is None:
        return Ids(IN_ORDER, 0)
    array = given.lists(name, value, INTEGERS)
    if array.shape[-1] > LONGEST_HISTORY:
        raise ValueError(f"{name} has shape {array.shape}; expected under 2**29 ids in a row")
    return Ids(integers(array), array.shape[-1])


def _biases(given: Arguments, ids: Array | None, values: Array | None) -> tuple[Ids, Any]:
    if (ids is None) != (values is None):
        missing = "bias_ids" if ids is None else "bias_values"
        raise ValueError(f"{missing} is None; expected bias_ids and bias_values together")
    biased = _ids(given, "bias_ids", ids)
    if values is None:
        return biased, ABSENT
    biases = given.small("bias_values", values, FLOATS)
    check_shape("bias_values", biases, (*given.row_shape, biased.width))
    return biased, biases


def _is_in_place(given: Arguments, out: Array | None) -> bool:
    if out is None:
        return False
    place, array = given.place, given.place.view("out", out)
    return place.is_dense(array) and place.address(array) == place.address(given.values)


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
        out: Receives the result, which has the dtype of `logits`. It may be `logits` itself.
    """
    with place_of("logits", logits) as place:
        given = Arguments(place, "logits", logits)
        if _is_in_place(given, out):
            given.arrays.clear()  # the one overlap that the kernel allows
        penalties = Penalties(
            _ids(given, "output_ids", output_ids),
            _ids(given, "prompt_ids", prompt_ids),
            *_biases(given, bias_ids, bias_values),
            given.real("repetition", repetition, _SMALLEST_FLOAT32, LARGEST_FLOAT32),
            given.real("frequency", frequency, -LARGEST_FLOAT32, LARGEST_FLOAT32),
            given.real("presence", presence, -LARGEST_FLOAT32, LARGEST_FLOAT32),
        )
        output = given.output(out, given.values.shape, given.dtype)
        if rows := given.batch().rows:
            if place.address(output.target) != place.address(given.values):
                place.copy(output.target, given.values)
            BACKENDS[place].penalize(
                place, rows, floats(output.target), given.vocabulary, penalties
            )
        return output.deliver()
