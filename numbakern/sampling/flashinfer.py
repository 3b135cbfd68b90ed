"""FlashInfer's samplers, with its names, argument order and defaults.

They all run the kernel of `sample`, whose settings, `indices` and `out` they share. Otherwise:

- Ids are int32, or of the dtype of an `indices` array. A row with nothing to draw gives id 0, and
  with `return_valid` the result is ``(ids, valid)``, where such a row is False.
- `seed` and `offset` are scalars, or arrays with one entry or one for each output. Without a seed,
  both come from `generator`, which is NumPy's or torch's; torch input defaults to torch's own.
- `check_nan` raises `ValueError` if the input holds a NaN, and waits for the GPU to find out.
- `deterministic`, `batch_invariant` and `top_k_max` change nothing.
"""

from __future__ import annotations

from typing import Any

from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import BOOL, FLOAT32, INT32, INT64, INTEGERS
from numbakern.runtime.host.buffer import Array
from numbakern.runtime.host.checks import check_flag, check_ndim, check_shape, is_list
from numbakern.runtime.host.dispatch import context_of
from numbakern.runtime.host.output import Output
from numbakern.runtime.host.plans import planned
from numbakern.sampling.arguments import BACKENDS, Arguments, Settings, is_joint
from numbakern.sampling.generators import draws_for
from numbakern.sampling.settings import Tokens
from numbakern.sampling.speculative import Chains, Verdicts
from numbakern.sampling.weighting import LOGITS, PROBABILITIES


def _refuse_nan(given: Arguments, name: str) -> None:
    context = given.context
    if context.is_capturing:
        raise ValueError("check_nan is True during graph capture, where it cannot wait")
    found = context.empty((1,), INT32)
    context.fill_bytes(found, 0)
    BACKENDS[context].find_nan(context, nl.floats(given.values), given.values.size, found)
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
        output = given.output(out, given.output_shape, dtype)
        valid = given.output(None, given.output_shape, BOOL) if return_valid else None
        if check_nan:
            _refuse_nan(given, name)
        tokens = Tokens(output.target, valid.target if valid else nl.ABSENT, dtype == INT64, 0)
        given.sample(weighting, given.batch(), filters, draws(), tokens)
        return (output.deliver(), valid.deliver()) if valid else output.deliver()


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
    out: Array | None = None,
) -> Any:
    """Draw from the softmax of each row."""
    settings = _settings(temperature)
    randomness = generator, seed, offset
    return _sample("logits", logits, settings, indices, randomness, check_nan, False, out)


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
    out: Array | None = None,
) -> Any:
    """`top_k_top_p_sampling_from_probs`, on the softmax of each row."""
    settings = _settings(temperature, top_k=top_k, top_p=top_p, order=filter_apply_order)
    randomness = generator, seed, offset
    return _sample("logits", logits, settings, indices, randomness, check_nan, False, out)


@planned
def chain_speculative_sampling(
    draft_probs: Array,
    draft_token_ids: Array,
    target_probs: Array,
    maybe_output_accepted_token_num: Array | None = None,
    maybe_output_emitted_draft_token_num: Array | None = None,
    deterministic: bool = True,
    generator: Any = None,
    seed: int | Array | None = None,
    offset: int | Array | None = None,
) -> tuple[Array, Array, Array]:
    """Accept a prefix of each draft and draw one more token, so that all follow the target.

    Args:
        draft_probs: ``(B, n, V)``, from which the draft was drawn.
        draft_token_ids: ``(B, n)``. An id outside the vocabulary ends the draft.
        target_probs: ``(B, n + 1, V)``.
        maybe_output_accepted_token_num: int32 ``(B,)``, to which `accepted` is added.
        maybe_output_emitted_draft_token_num: The same, for `emitted`.

    Returns:
        int32 `tokens` ``(B, n + 1)``, padded with -1; `accepted`, the draft tokens that pass their
        own test wherever they stand; and `emitted`, those before the first that fails.
    """
    with context_of("draft_probs", draft_probs) as context:
        drafts = Arguments(context, "draft_probs", draft_probs)
        given = Arguments(context, "target_probs", target_probs)
        check_ndim("draft_probs", drafts.values, 3)
        count, length, vocabulary = drafts.values.shape
        check_shape("target_probs", given.values, (count, length + 1, vocabulary))
        ids = given.small("draft_token_ids", draft_token_ids, INTEGERS)
        check_shape("draft_token_ids", ids, (count, length))
        given.output_shape, given.arrays = (count,), [*given.arrays, drafts.values]
        draws = draws_for(given, draft_probs, generator, seed, offset)
        accepted, emitted = (
            Output(context, out, (count,), INT32, INT32, given.arrays, f"maybe_output_{name}_num")
            for name, out in (
                ("accepted_token", maybe_output_accepted_token_num),
                ("emitted_draft_token", maybe_output_emitted_draft_token_num),
            )
        )
        tokens = given.output(None, (count, length + 1), INT32)
        if drafts.values.dtype != given.values.dtype:
            drafts.values, given.values = (
                context.dense(a.values, FLOAT32) for a in (drafts, given)
            )
        accepted.load()
        emitted.load()
        if count:
            chains = Chains(drafts.batch(), given.batch(), nl.integers(ids), length)
            verdicts = Verdicts(tokens.target, accepted.target, emitted.target)
            BACKENDS[context].verify(context, count, chains, draws(), verdicts)
        return tokens.deliver(), accepted.deliver(), emitted.deliver()
