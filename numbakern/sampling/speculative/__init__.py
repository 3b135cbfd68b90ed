"""Verifying a chain of draft tokens, on both devices.

The method is that of Leviathan et al., "Fast inference from transformers via speculative decoding",
and Chen et al., "Accelerating large language model decoding with speculative sampling", both 2023.

Targets that are probabilities are judged here. Logits first go through `judge`. A draft without
probabilities needs only a draw from each row: it is accepted for as long as it equals them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8
from numbakern.sampling.ordering import cut_above, index_of
from numbakern.sampling.reduce import BROADCAST, SUMS
from numbakern.sampling.rows import Batch, Kept, ResidualRow, Row, make_read_token, make_row_at
from numbakern.sampling.scores.summary import ACCEPTED, REJECTED, read_summary
from numbakern.sampling.settings import (
    NO_TOKEN,
    VERIFYING,
    Draws,
    Tokens,
    uniforms_for,
    write_token,
)
from numbakern.sampling.steps import Steps
from numbakern.sampling.weighting import PROBABILITIES


class DraftProbabilities(NamedTuple):
    """values: [chains * length, V], `stride` apart, in float32 or the targets' dtype."""

    values: nl.Floats
    stride: i64


class Chains(NamedTuple):
    drafts: DraftProbabilities
    targets: Batch  # [chains * (length + 1)] rows
    ids: nl.Integers  # [chains, length]
    length: i64
    summaries: Pointer[i64]  # for each target if those are logits, and else null


class Verdicts(NamedTuple):
    tokens: Tokens  # [chains, length + 1]
    accepted: Pointer[i32]  # [chains], added to; or set, for logits
    emitted: Pointer[i32]  # [chains], added to; not for logits


@nl.device_function
def draft_row(drafts: DraftProbabilities, number: i64) -> nl.Floats:
    return nl.floats_from(drafts.values, number * drafts.stride)


@nl.device_function
def chance_to_beat(uniform: f32, draft: nl.Floats, token: i64) -> f32:
    """The token is accepted if its target probability is above this."""
    return uniform * nl.at_least(nl.read_float(draft, token), f32(0))


@nl.device_function
def _residual_row(
    row: Row, scale: f32, softcap: f32, draft: nl.Floats, of_logits: bool, kept: Kept
) -> ResidualRow:
    values, allowed, length, splits, tiles, _, _, patches = row
    return ResidualRow(
        values, allowed, length, splits, tiles, scale, softcap, patches, draft, of_logits, kept
    )


@nl.device_function
def _read_verdicts(chains: Chains, number: i64) -> tuple[i64, i64, bool]:
    """As `judge`, from the summaries. The last target has no draft token, and so no verdict."""
    first, emitted = number * (chains.length + 1), 0
    for step in range(chains.length):  # to the end, so that no load waits for another
        is_accepted = read_summary(chains.summaries, first + step).verdict == ACCEPTED
        emitted += is_accepted & (emitted == step)
    return emitted, emitted, read_summary(chains.summaries, first + emitted).verdict == REJECTED


def make_verify(dtype: np.dtype, steps: Steps, threads: nl.ThreadGroup) -> Callable[..., Any]:
    """Make ``verify(chains, number, work, draws, verdicts)``, from steps for `RESIDUALS`."""
    reduce_row, draw, end_pass = steps.reduce_row, steps.draw, steps.end_pass
    leads, goes_on, thread_rank, thread_count = (
        steps.leads,
        steps.goes_on,
        threads.rank,
        threads.size,
    )
    row_at, read_token = make_row_at(dtype), make_read_token(PROBABILITIES, dtype)

    @nl.device_function
    def judge(chains: Chains, number: i64, draws: Draws) -> tuple[i64, i64, bool]:
        """The tokens before the first to fail, all those that pass, and whether one failed."""
        emitted, accepted, has_failed = 0, 0, False
        for step in range(chains.length):
            at = number * chains.length + step
            token = nl.read_integer(chains.ids, at)
            if not 0 <= token < chains.targets.length:
                break
            target = read_token(row_at(chains.targets, at + number, f32(1)), i32(token))
            uniform = uniforms_for(draws, number, VERIFYING + step + 1)[0]
            if chance_to_beat(uniform, draft_row(chains.drafts, at), token) < target:
                emitted, accepted = emitted + (not has_failed), accepted + 1
            else:
                has_failed = True
        return emitted, accepted, has_failed

    @nl.device_function
    def verify(chains: Chains, number: i64, work: Any, draws: Draws, verdicts: Verdicts) -> None:
        first, of_logits = number * chains.length, nl.address_of(chains.summaries) != 0
        scale, softcap, kept = f32(1), f32(0), Kept(cut_above(f32(0)), f32(1), f32(1))
        token = i32(NO_TOKEN)
        if of_logits:
            emitted, accepted, subtracts = _read_verdicts(chains, number)
            summary = read_summary(chains.summaries, first + number + emitted)
            kept, scale, softcap, token, _ = summary
        else:
            emitted, accepted, subtracts = judge(chains, number, draws)
        target = row_at(chains.targets, first + number + emitted, f32(1))
        draft, no_draft = draft_row(chains.drafts, first + emitted), nl.cast(0, u8)
        needs_draw = subtracts or not of_logits
        while needs_draw:
            subtracted = nl.Floats(draft.data if subtracts else no_draft, draft.code)
            row = _residual_row(target, scale, softcap, subtracted, of_logits, kept)
            row_max, token = reduce_row(row, work, i32(SUMS | BROADCAST)), i32(NO_TOKEN)
            if row_max > f32(0) and leads():
                uniforms = uniforms_for(draws, number, VERIFYING)
                token = index_of(draw(row, work, row_max, cut_above(f32(0)), uniforms))
            # If the draft leaves nothing, the target itself is drawn from.
            needs_draw, subtracts = subtracts and goes_on(work) and not row_max > f32(0), False
            if needs_draw:
                end_pass(work)
        if not (leads() and goes_on(work)):
            return
        for step in nl.span(thread_rank(), chains.length + 1, thread_count):
            written = token if step == emitted else i32(NO_TOKEN)
            if step < emitted:
                written = i32(nl.read_integer(chains.ids, first + step))
            write_token(verdicts.tokens, first + number + step, written)
        if thread_rank() > 0:
            return
        if of_logits:
            verdicts.accepted[number] = accepted
        else:
            verdicts.accepted[number] += accepted
            verdicts.emitted[number] += emitted

    return verify


@jit.GridStrideKernel
def accept_matches(
    task: i64, count: i64, ids: nl.Integers, length: i64, tokens: Tokens, accepted: Pointer[i32]
) -> None:
    """Cut tokens[count, length + 1] off after the first that differs from ids[count, length].

    A thread owns one chain.
    """
    nl.wait_for_inputs()
    drawn = nl.Integers(tokens.ids, tokens.wide, i32(1), 0)
    for number in nl.my_items(task, count):
        first, matches = number * (length + 1), 0
        for step in range(length):  # to the end, so that no load waits for another
            token = nl.read_integer(drawn, first + step)
            is_match = (token != NO_TOKEN) & (token == nl.read_integer(ids, number * length + step))
            matches += is_match & (matches == step)
        for step in range(matches + 1, length + 1):
            write_token(tokens, first + step, i32(NO_TOKEN))
        accepted[number] = matches
