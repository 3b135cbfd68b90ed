"""FlashInfer's sampler for diffusion language models, which want each row's distribution too."""

from __future__ import annotations

from typing import Any

from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import BFLOAT16, FLOAT32, FLOATS, INT32, INT64, INTEGERS, UINT64
from numbakern.runtime.host.buffer import Array
from numbakern.runtime.host.checks import check_ndim, is_scalar
from numbakern.runtime.host.dispatch import context_of
from numbakern.runtime.host.output import Output
from numbakern.runtime.host.plans import planned
from numbakern.sampling.arguments import Arguments
from numbakern.sampling.scores.api import SCORING, new_summaries, score
from numbakern.sampling.scores.entropy import Described
from numbakern.sampling.scores.scorer import Scores
from numbakern.sampling.settings import NO_TOKEN, Draws, Tokens


def _temperatures(given: Arguments, value: Any) -> nl.Setting:
    if value is None or is_scalar(value):
        return given.temperature(value)
    array, rows = given.small("temperature", value, FLOATS), given.row_count
    if array.size == rows:
        return nl.setting(array)
    if array.ndim > 1 or not array.size or rows % array.size:
        raise ValueError(
            f"temperature has shape {array.shape}; expected a length that divides {rows}"
        )
    shape = array.size, rows // array.size
    return nl.setting(given.spread("temperature", array.reshape(array.size, 1), shape))


def _draws(given: Arguments, seed: Any) -> Draws:
    if seed is None or is_scalar(seed):
        return given.draws(seed, 0)
    array = given.small("seed", seed, (*INTEGERS, UINT64))
    if not array.size:
        raise ValueError(f"seed has shape {array.shape}; expected an entry")
    return Draws(nl.IN_ORDER, nl.integers(array)._replace(step=0), nl.integers(0))


def _outputs(given: Arguments, out: Any) -> list[Output]:
    if out is not None:
        given.context.forgo_plan()
        if not isinstance(out, (tuple, list)) or len(out) != 4:
            raise TypeError(f"out is of type {type(out).__name__}; expected a tuple of four arrays")
    rows = given.row_shape
    forms: Any = (rows, INT64), (rows, INT64), (rows, FLOAT32), (given.values.shape, BFLOAT16)
    return [
        given.output(None if out is None else out[at], shape, dtype, f"out[{at}]")
        for at, (shape, dtype) in enumerate(forms)
    ]


@planned
def softcap_sampling_from_logits(
    logits: Array,
    temperature: float | Array,
    seed: int | Array | None,
    softcap: float | Array,
    *,
    out: tuple[Array, Array, Array, Array] | None = None,
) -> tuple[Array, Array, Array, Array]:
    """Draw from the softmax of ``softcap * tanh(logits / softcap) / temperature``, and describe it.

    Args:
        logits: ``(R, V)``.
        temperature: A scalar, or ``(N,)`` for N equal blocks of rows. A greedy row is one-hot.
        seed: A scalar, or an array whose first entry is read.
        out: Receives the four results.

    Returns:
        Each row's int64 first token and drawn token, which are -1 if it has nothing to draw; its
        float32 entropy in nats; and its bfloat16 probabilities, ``(R, V)``.
    """
    with context_of("logits", logits) as context:
        given = Arguments(context, "logits", logits)
        check_ndim("logits", given.values, 2)
        filters = given.filters()._replace(temperature=_temperatures(given, temperature))
        draws, adjustments = _draws(given, seed), given.adjustments(softcap)
        argmax, drawn, entropy, probs = _outputs(given, out)
        if given.row_count:
            first, summaries = context.temporary(given.row_shape, INT32), new_summaries(given)
            tokens = Tokens(drawn.target, nl.ABSENT, True, NO_TOKEN)
            scores = Scores(n=1, top_tokens=first, summaries=summaries)
            score(given, given.batch(), filters, draws, tokens, scores, adjustments)
            described = Described(nl.floats(probs.target), entropy.target, argmax.target, first)
            SCORING[context].find_entropy(context, given.logits(), summaries, described)
        return argmax.deliver(), drawn.deliver(), entropy.deliver(), probs.deliver()
