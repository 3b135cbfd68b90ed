"""`Penalties`, for a draw, and `apply_penalties`, which writes the logits out."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOAT32, FLOAT64, FLOATS, INTEGERS
from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.checks import check_dtype, check_shape
from numbakern.runtime.host.dispatch import Backends, context_of
from numbakern.runtime.host.output import Output
from numbakern.runtime.host.plans import planned
from numbakern.runtime.host.tracing import fixed, pure
from numbakern.sampling.adjustments import Adjustments
from numbakern.sampling.arguments import LARGEST_FLOAT32, Arguments
from numbakern.sampling.penalties import LONGEST_HISTORY, Histories, Ids, widest
from numbakern.sampling.rows import Logits

_BACKENDS = Backends("numbakern.sampling.penalties")
_SMALLEST_FLOAT32 = float(np.finfo(np.float32).tiny)
_NO_IDS = Ids(nl.IN_ORDER, 0, nl.IN_ORDER)
_type_of = pure(lambda value: type(value))


@dataclasses.dataclass(frozen=True, eq=False)
class Penalties:
    """Biases and penalties for `sample`, which adds the biases and then applies the three in turn.

    Id arrays are ``(..., n)``, in which an id outside the vocabulary, such as -1, is padding. The
    lengths and penalties are scalars, or arrays that broadcast to the rows. Arrays are read at each
    call, so a server can keep one `Penalties` and update them in place.

    Args:
        output_ids: The tokens generated so far.
        prompt_ids: The prompt's tokens.
        output_lengths: How many of a row's `output_ids` count. The others are not read.
        prompt_lengths: The same, for `prompt_ids`.
        repetition: Divides a positive logit, and multiplies a negative one, once for each distinct
            token of the prompt or the output. An array's entry that is not above 0 is off.
        frequency: Is subtracted for each time that a token was generated.
        presence: Is subtracted once from each token that was generated.
        bias_ids: The tokens to which `bias_values` are added. Repeats add up.
    """

    output_ids: Array | None = None
    prompt_ids: Array | None = None
    _: dataclasses.KW_ONLY
    output_lengths: int | Array | None = None
    prompt_lengths: int | Array | None = None
    repetition: float | Array = 1.0
    frequency: float | Array = 0.0
    presence: float | Array = 0.0
    bias_ids: Array | None = None
    bias_values: Array | None = None


def _ids(given: Arguments, stem: str, value: Array | None, lengths: Any = None) -> Ids:
    if value is None:
        if lengths is not None:
            raise ValueError(f"{stem}_ids is None; expected ids with {stem}_lengths")
        return _NO_IDS
    array = given.lists(f"{stem}_ids", value, INTEGERS)
    width = array.shape[-1]
    if width > LONGEST_HISTORY:
        raise ValueError(f"{stem}_ids has shape {array.shape}; expected under 2**29 ids in a row")
    if lengths is None:
        return Ids(nl.integers(array), width, nl.integers(LONGEST_HISTORY))
    return Ids(nl.integers(array), width, given.integer(f"{stem}_lengths", lengths, 0))


def _biases(given: Arguments, ids: Array | None, values: Array | None) -> tuple[Ids, Any]:
    if (ids is None) != (values is None):
        missing = "bias_ids" if ids is None else "bias_values"
        raise ValueError(f"{missing} is None; expected bias_ids and bias_values together")
    biased = _ids(given, "bias", ids)
    if values is None:
        return biased, nl.ABSENT
    biases = given.small("bias_values", values, FLOATS)
    check_shape("bias_values", biases, (*given.row_shape, biased.width))
    return biased, biases


def _is_always(setting: nl.Setting, value: float) -> bool:
    return setting.data is nl.ABSENT and bool(setting.scalar == value)


def _histories(given: Arguments, penalties: Penalties) -> Histories | None:
    """None if they are sure to change nothing."""
    generated = _ids(given, "output", penalties.output_ids, penalties.output_lengths)
    prompted = _ids(given, "prompt", penalties.prompt_ids, penalties.prompt_lengths)
    biases = _biases(given, penalties.bias_ids, penalties.bias_values)
    repetition = given.real("repetition", penalties.repetition, _SMALLEST_FLOAT32, LARGEST_FLOAT32)
    frequency = given.real("frequency", penalties.frequency, -LARGEST_FLOAT32, LARGEST_FLOAT32)
    presence = given.real("presence", penalties.presence, -LARGEST_FLOAT32, LARGEST_FLOAT32)
    if _is_always(repetition, 1):
        prompted = _NO_IDS
        if _is_always(frequency, 0) and _is_always(presence, 0):
            generated = _NO_IDS
    histories = Histories(generated, prompted, *biases, repetition, frequency, presence)
    return histories if given.row_count and widest(histories) else None


def _as_argument(value: Any) -> Any:
    """A plan knows the types of a function's arguments, and so must know those of the fields."""
    return None if fixed(_type_of(value)) is type(None) else value


def histories_of(given: Arguments, penalties: Penalties | None) -> Histories | None:
    if penalties is None:
        return None
    if not isinstance(penalties, Penalties):
        raise TypeError(f"penalties is of type {type(penalties).__name__}; expected Penalties")
    names = (field.name for field in dataclasses.fields(Penalties))
    fields = {name: _as_argument(getattr(penalties, name)) for name in names}
    return _histories(given, Penalties(**fields))


def with_patches(
    given: Arguments, histories: Histories | None, adjustments: Adjustments
) -> Adjustments:
    """The patches are the call's scratch."""
    if histories is None:
        return adjustments
    context = given.context
    return _BACKENDS[context].with_patches(context, given.logits(), histories, adjustments)


def _is_in_place(given: Arguments, out: Array, buffer: Buffer) -> bool:
    """Whether `out` is the logits themselves: the one overlap that the kernel allows."""
    values, (extent, *others) = given.values, given.arrays
    if values.is_new or buffer.dtype != values.dtype or buffer.address != values.address:
        return False
    is_apart = given.row_count == 1 or given.stride >= given.vocabulary
    return (
        bool(is_apart)
        and (buffer.shape, buffer.strides) == (values.shape, values.strides)
        and given.context.is_writable(out, buffer)
        and not any(extent.overlaps(other) for other in others)
    )


@planned
def apply_penalties(
    logits: Array,
    output_ids: Array | None,
    prompt_ids: Array | None = None,
    *,
    output_lengths: int | Array | None = None,
    prompt_lengths: int | Array | None = None,
    repetition: float | Array = 1.0,
    frequency: float | Array = 0.0,
    presence: float | Array = 0.0,
    bias_ids: Array | None = None,
    bias_values: Array | None = None,
    out: Array | None = None,
) -> Array:
    """`logits`, ``(..., V)``, after the biases and penalties. The arguments are `Penalties`'.

    `out` receives the result, in its own float dtype. If it is `logits` itself, only the tokens
    that change are touched.

    Returns:
        float32, since 16 bits would round a mild penalty away; or float64 for such logits.
    """
    penalties = Penalties(
        output_ids,
        prompt_ids,
        output_lengths=output_lengths,
        prompt_lengths=prompt_lengths,
        repetition=repetition,
        frequency=frequency,
        presence=presence,
        bias_ids=bias_ids,
        bias_values=bias_values,
    )
    with context_of("logits", logits) as context:
        given, backend = Arguments(context, "logits", logits), _BACKENDS[context]
        histories = _histories(given, penalties)
        dtype = FLOAT64 if given.dtype == FLOAT64 else FLOAT32
        if out is not None:
            buffer = context.view("out", out)
            dtype = check_dtype("out", buffer.dtype, FLOATS)
            if _is_in_place(given, out, buffer):
                if histories:
                    backend.penalize(context, given.logits(), histories)
                context.note_written(out)
                return out
        computed = dtype if dtype == given.values.dtype else FLOAT32
        output = Output(context, out, given.values.shape, dtype, computed, given.arrays)
        if given.row_count:
            context.copy(output.target, given.values)
        if histories:
            rows, vocabulary = given.row_count, given.vocabulary
            target = Logits(nl.floats(output.target), rows, vocabulary, vocabulary)
            backend.penalize(context, target, histories)
        return output.deliver()
