"""FlashInfer's samplers, with its names, argument order and defaults.

They all run the kernel of `sample`, whose settings, `indices` and `out` they share. Otherwise:

- Ids are int32, or of the dtype of an `indices` array. A row with nothing to draw gives id 0, and
  with `return_valid` the result is ``(ids, valid)``, where such a row is False.
- `seed` and `offset` are scalars, or arrays with one entry or one for each output. Without a seed,
  both come from `generator`, which is NumPy's or torch's; torch input defaults to torch's own.
- `check_nan` raises `ValueError` if the input holds a NaN, and waits for the GPU to find out.
- `return_logprob` adds each token's float32 log-probability in its whole row, at the temperature,
  and `return_kept_logprob` that among what the filters keep. An array for either implies its flag.
- `deterministic`, `batch_invariant` and `top_k_max` change nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import BOOL, FLOAT32, INT32
from numbakern.runtime.host.buffer import Array
from numbakern.runtime.host.checks import check_flag, is_list
from numbakern.runtime.host.dispatch import context_of
from numbakern.runtime.host.plans import planned
from numbakern.sampling.arguments import BACKENDS, Arguments, Settings, is_joint
from numbakern.sampling.generators import draws_for
from numbakern.sampling.scores.api import score
from numbakern.sampling.scores.scorer import Scores
from numbakern.sampling.weighting import LOGITS, PROBABILITIES

#: A kind of log-probability: its field of `Scores`, its keywords' stem, and their two values.
_LogProbs = tuple[str, str, Any, Any]


def _refuse_nan(given: Arguments, name: str) -> None:
    context = given.context
    if context.is_capturing:
        raise ValueError("check_nan is True during graph capture, where it cannot wait")
    values, found = context.dense(given.values, given.values.dtype), context.empty((1,), INT32)
    context.fill_bytes(found, 0)
    BACKENDS[context].find_nan(context, nl.floats(values), values.size, found)
    if context.download(found)[0]:
        raise ValueError(f"{name} holds NaN; expected none with check_nan")


def _settings(
    temperature: Any = None,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    order: Any = "top_k_first",
) -> Settings:
    joint = is_joint("filter_apply_order", order)
    return 1.0 if temperature is None else temperature, top_k, top_p, min_p, joint


def _sample(
    name: str,
    rows: Array,
    settings: Settings,
    indices: Array | None,
    randomness: tuple[Any, Any, Any],
    check_nan: bool,
    return_valid: bool,
    out: Array | None,
    log_probs: Sequence[_LogProbs] = (),
) -> Any:
    weighting = LOGITS if name == "logits" else PROBABILITIES
    check_nan = check_flag("check_nan", check_nan)
    return_valid = check_flag("return_valid", return_valid)
    with context_of(name, rows) as context:
        given, dtype = Arguments(context, name, rows), INT32
        if indices is not None:
            chosen = given.choose_rows("indices", indices, name)
            dtype = INT32 if is_list(indices) else chosen.dtype
        filters, draws = given.filters(*settings), draws_for(given, rows, *randomness)
        shape, batch = given.output_shape, given.batch()
        output, tokens = given.tokens(out, shape, dtype)
        valid = given.output(None, shape, BOOL) if return_valid else None
        scored = {
            field: given.output(array, shape, FLOAT32, f"{stem}_out")
            for field, stem, flag, array in log_probs
            if check_flag(f"return_{stem}", flag) or array is not None
        }
        if check_nan:
            _refuse_nan(given, name)
        tokens = tokens._replace(valid=valid.target if valid else nl.ABSENT, missing=0)
        if scored:
            targets: dict[str, Any] = {field: some.target for field, some in scored.items()}
            score(given, batch, filters, draws(), tokens, Scores(**targets))
        else:
            given.sample(weighting, batch, filters, draws(), tokens)
        others = [valid] if valid else scored.values()
        return (
            (output.deliver(), *(some.deliver() for some in others)) if others else output.deliver()
        )


@planned
def sampling_from_logits(
    logits: Array,
    indices: Array | None = None,
    deterministic: bool = True,
    generator: Any = None,
    check_nan: bool = False,
    seed: int | Array | None = None,
    offset: int | Array | None = None,
    *,
    temperature: float | Array | None = None,
    batch_invariant: bool = False,
    return_logprob: bool = False,
    out: Array | None = None,
    logprob_out: Array | None = None,
) -> Any:
    """Draw from the softmax of each row."""
    settings = _settings(temperature)
    randomness = generator, seed, offset
    log_probs = [("log_probs", "logprob", return_logprob, logprob_out)]
    return _sample(
        "logits", logits, settings, indices, randomness, check_nan, False, out, log_probs
    )


@planned
def sampling_from_probs(
    probs: Array,
    indices: Array | None = None,
    deterministic: bool = True,
    generator: Any = None,
    check_nan: bool = False,
    seed: int | Array | None = None,
    offset: int | Array | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Any:
    """Draw from each row in proportion to its entries, which need not sum to 1."""
    settings = _settings()
    randomness = generator, seed, offset
    return _sample("probs", probs, settings, indices, randomness, check_nan, return_valid, out)


@planned
def top_k_sampling_from_probs(
    probs: Array,
    top_k: int | Array,
    indices: Array | None = None,
    deterministic: bool = True,
    generator: Any = None,
    check_nan: bool = False,
    seed: int | Array | None = None,
    offset: int | Array | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Any:
    """Draw among the k likeliest tokens. Ties go to the lower index."""
    settings = _settings(top_k=top_k)
    randomness = generator, seed, offset
    return _sample("probs", probs, settings, indices, randomness, check_nan, return_valid, out)


@planned
def top_p_sampling_from_probs(
    probs: Array,
    top_p: float | Array,
    indices: Array | None = None,
    deterministic: bool = True,
    generator: Any = None,
    check_nan: bool = False,
    seed: int | Array | None = None,
    offset: int | Array | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Any:
    """Draw among the fewest likeliest tokens that hold `top_p` of the row's total."""
    settings = _settings(top_p=top_p)
    randomness = generator, seed, offset
    return _sample("probs", probs, settings, indices, randomness, check_nan, return_valid, out)


@planned
def min_p_sampling_from_probs(
    probs: Array,
    min_p: float | Array,
    indices: Array | None = None,
    deterministic: bool = True,
    generator: Any = None,
    check_nan: bool = False,
    seed: int | Array | None = None,
    offset: int | Array | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Any:
    """Draw among the tokens that are at least `min_p` times as likely as the likeliest."""
    settings = _settings(min_p=min_p)
    randomness = generator, seed, offset
    return _sample("probs", probs, settings, indices, randomness, check_nan, return_valid, out)


@planned
def top_k_top_p_sampling_from_probs(
    probs: Array,
    top_k: int | Array,
    top_p: float | Array,
    indices: Array | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Any = None,
    check_nan: bool = False,
    seed: int | Array | None = None,
    offset: int | Array | None = None,
    return_valid: bool = False,
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Any:
    """Draw under both filters. Top-p measures what top-k keeps, or with "joint" the row."""
    settings = _settings(top_k=top_k, top_p=top_p, order=filter_apply_order)
    randomness = generator, seed, offset
    return _sample("probs", probs, settings, indices, randomness, check_nan, return_valid, out)


@planned
def top_k_top_p_sampling_from_logits(
    logits: Array,
    top_k: int | Array,
    top_p: float | Array,
    indices: Array | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Any = None,
    check_nan: bool = False,
    seed: int | Array | None = None,
    offset: int | Array | None = None,
    top_k_max: int | None = None,
    *,
    temperature: float | Array | None = None,
    batch_invariant: bool = False,
    return_logprob: bool = False,
    return_kept_logprob: bool = False,
    out: Array | None = None,
    logprob_out: Array | None = None,
    kept_logprob_out: Array | None = None,
) -> Any:
    """`top_k_top_p_sampling_from_probs`, on the softmax of each row."""
    settings = _settings(temperature, top_k=top_k, top_p=top_p, order=filter_apply_order)
    randomness = generator, seed, offset
    log_probs = [
        ("log_probs", "logprob", return_logprob, logprob_out),
        ("kept_log_probs", "kept_logprob", return_kept_logprob, kept_logprob_out),
    ]
    return _sample(
        "logits", logits, settings, indices, randomness, check_nan, False, out, log_probs
    )
