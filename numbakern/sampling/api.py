"""The public samplers: check, then dispatch."""

from __future__ import annotations

import math
from typing import Any

from numbakern.runtime.checks import check_choice, is_scalar
from numbakern.runtime.dispatch import Backends, place_of
from numbakern.runtime.dtypes import INT32
from numbakern.runtime.place import Array, Output
from numbakern.sampling.arguments import Arguments
from numbakern.sampling.rules import Draws, Filters
from numbakern.sampling.weighting import LOGITS, PROBABILITIES

_BACKENDS = Backends("numbakern.sampling")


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
    check_choice("filter_order", filter_order, ("top_k_first", "joint"))
    if from_probs:
        _check_no_temperature(temperature)
    with place_of("logits", logits) as place:
        given = Arguments(place, "logits", logits, indices)
        filters = Filters(
            given.real("temperature", temperature, math.inf),
            given.top_k(top_k),
            given.real("top_p", top_p, 1),
            given.real("min_p", min_p, 1),
            int(filter_order == "joint"),
        )
        draws = Draws(given.rows, given.seed(seed), given.counter("offset", offset))
        batch = given.batch(bitmask)
        output = Output(place, out, given.output_shape, INT32, INT32, given.arrays)
        if not batch.rows:  # any index is out of range, and a kernel would read row 0's settings
            place.fill_bytes(output.target, 0xFF)
        elif output.target.size:
            weighting = PROBABILITIES if from_probs else LOGITS
            _BACKENDS[place].sample(place, weighting, batch, filters, draws, output.target)
        return output.deliver()


def _check_no_temperature(temperature: Any) -> None:
    if not is_scalar(temperature) or temperature != 1:
        raise ValueError(f"temperature is {temperature!r}; expected 1 with from_probs")
