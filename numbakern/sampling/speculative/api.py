"""The functions that verify drafts: ours from logits, and FlashInfer's from probabilities."""

from __future__ import annotations

from typing import Any

from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOAT32, INT32, INTEGERS
from numbakern.runtime.host.buffer import Array
from numbakern.runtime.host.checks import check_ndim, check_shape
from numbakern.runtime.host.dispatch import Backends, context_of
from numbakern.runtime.host.plans import planned
from numbakern.sampling.arguments import Arguments, is_joint
from numbakern.sampling.generators import draws_for
from numbakern.sampling.scores.api import new_summaries
from numbakern.sampling.speculative import Chains, DraftProbabilities, Verdicts, accept_matches
from numbakern.sampling.weighting import LOGITS

_BACKENDS = Backends("numbakern.sampling.speculative")


def _probabilities(drafts: Arguments, targets: Arguments) -> DraftProbabilities:
    if drafts.values.dtype != targets.values.dtype:
        drafts.use(drafts.values, FLOAT32)
    targets.arrays += drafts.arrays
    return DraftProbabilities(nl.floats(drafts.values), drafts.stride)


@planned
def verify_drafts(
    logits: Array,
    draft_ids: Array,
    draft_probs: Array | None = None,
    *,
    temperature: float | Array = 1.0,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
    filter_order: str = "top_k_first",
    softcap: float | Array = 0.0,
    bitmask: Array | None = None,
    seed: int | Array | None = None,
    offset: int | Array = 0,
    out: Array | None = None,
) -> tuple[Array, Array]:
    """Accept a prefix of each draft and draw one more token, so that all follow `sample`.

    The settings, `seed` and `offset` are those of `sample`, for each of the B requests.

    Args:
        logits: ``(B, n + 1, V)``, before each draft token and after the last.
        draft_ids: ``(B, n)``. An id outside the vocabulary, such as -1, ends the draft.
        draft_probs: ``(B, n, V)``, from which the draft was drawn. Without it, each draft token
            had probability 1.
        bitmask: As in `sample`, for each row of `logits` or for each request.
        out: Receives the tokens, as int32 or int64.

    Returns:
        int32 `tokens`, ``(B, n + 1)``, padded with -1; and `accepted`, ``(B,)``, which counts the
        draft tokens among them. The token after those is -1 if its row has nothing to draw.
    """
    settings = temperature, top_k, top_p, min_p, is_joint("filter_order", filter_order)
    with context_of("logits", logits) as context:
        given = Arguments(context, "logits", logits)
        if given.values.ndim != 3 or not given.row_shape[1]:
            raise ValueError(f"logits has shape {given.values.shape}; expected (B, n + 1, V)")
        count, positions = given.row_shape
        given.output_shape = given.setting_shape = (count,)
        ids, length = given.small("draft_ids", draft_ids, INTEGERS), positions - 1
        check_shape("draft_ids", ids, (count, length))
        if draft_probs is not None:
            check_shape(
                "draft_probs",
                context.view("draft_probs", draft_probs),
                (*ids.shape, given.vocabulary),
            )
            drafts = _probabilities(Arguments(context, "draft_probs", draft_probs), given)
        filters, draws = given.filters(*settings), given.draws(seed, offset)
        chained = nl.integers(ids)
        adjustments = given.adjustments(softcap)._replace(draft_ids=chained, positions=positions)
        batch, (output, tokens) = given.batch(bitmask), given.tokens(out, given.row_shape)
        accepted = given.output(None, (count,), INT32)
        if count and draft_probs is None:
            given.sample(LOGITS, batch, filters, draws, tokens, adjustments)
            arguments = count, chained, length, tokens, accepted.target
            context.launch_items(accept_matches, count, positions, *arguments)
        elif count:
            backend, summaries = _BACKENDS[context], new_summaries(given)
            backend.judge(context, batch, filters, draws, adjustments, drafts, summaries)
            chains = Chains(drafts, batch, chained, length, summaries)
            verdicts = Verdicts(tokens, accepted.target, nl.ABSENT)
            backend.verify(context, count, chains, draws, verdicts)
        return output.deliver(), accepted.deliver()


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
        given.output_shape, probabilities = (count,), _probabilities(drafts, given)
        draws = draws_for(given, draft_probs, generator, seed, offset)
        accepted, emitted = (
            given.output(out, (count,), INT32, f"maybe_output_{name}_num")
            for name, out in (
                ("accepted_token", maybe_output_accepted_token_num),
                ("emitted_draft_token", maybe_output_emitted_draft_token_num),
            )
        )
        output, tokens = given.tokens(None, (count, length + 1))
        accepted.load()
        emitted.load()
        if count:
            chains = Chains(probabilities, given.batch(), nl.integers(ids), length, nl.ABSENT)
            verdicts = Verdicts(tokens, accepted.target, emitted.target)
            _BACKENDS[context].verify(context, count, chains, draws(), verdicts)
        return output.deliver(), accepted.deliver(), emitted.deliver()
