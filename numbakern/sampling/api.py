"""The fused sampler."""

from __future__ import annotations

from typing import Any

from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import INT32
from numbakern.runtime.host.buffer import Array
from numbakern.runtime.host.checks import check_flag, is_scalar
from numbakern.runtime.host.dispatch import context_of
from numbakern.runtime.host.plans import planned
from numbakern.sampling.arguments import Arguments, is_joint
from numbakern.sampling.passes import NO_TOKEN
from numbakern.sampling.plan import Tokens
from numbakern.sampling.weighting import LOGITS, PROBABILITIES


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
        top_p: Keeps the shortest prefix with at least this share of the mass.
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
