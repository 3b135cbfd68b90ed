"""Verifying a chain of draft tokens, on both devices.

The method is that of Leviathan et al., "Fast inference from transformers via speculative decoding",
and Chen et al., "Accelerating large language model decoding with speculative sampling", both 2023.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u8
from numbakern.sampling.ordering import cut_above, index_of
from numbakern.sampling.reduce import BROADCAST, SUMS
from numbakern.sampling.rows import Batch, make_read_token, make_row_at, subtract_row
from numbakern.sampling.settings import NO_TOKEN, Draws, uniforms_for
from numbakern.sampling.steps import Steps
from numbakern.sampling.weighting import PROBABILITIES

#: The samplers number their draws from 0. A draft that shared the verifier's uniforms, as it would
#: with the same seed and offset, would bias the result.
_OWN_DRAWS = 1 << 31


class Chains(NamedTuple):
    drafts: Batch  # [chains * length] rows
    targets: Batch  # [chains * (length + 1)] rows
    ids: nl.Integers  # [chains, length]
    length: i64


class Verdicts(NamedTuple):
    tokens: Pointer[i32]  # [chains, length + 1]
    accepted: Pointer[i32]  # [chains], added to
    emitted: Pointer[i32]  # [chains], added to


def make_verify(dtype: np.dtype, steps: Steps) -> Callable[..., Any]:
    """Make ``verify(chains, number, work, draws, verdicts, writes)``, from steps for `RESIDUALS`.

    Of the threads that share a chain, one `writes`.
    """
    reduce_row, draw = steps.reduce_row, steps.draw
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
            draft = read_token(row_at(chains.drafts, at, f32(1)), i32(token))
            target = read_token(row_at(chains.targets, at + number, f32(1)), i32(token))
            if uniforms_for(draws, number, _OWN_DRAWS + step + 1)[0] * draft < target:
                emitted, accepted = emitted + (not has_failed), accepted + 1
            else:
                has_failed = True
        return emitted, accepted, has_failed

    @nl.device_function
    def verify(
        chains: Chains, number: i64, work: Any, draws: Draws, verdicts: Verdicts, writes: bool
    ) -> None:
        emitted, accepted, subtracts = judge(chains, number, draws)
        first = number * chains.length
        target = row_at(chains.targets, first + number + emitted, f32(1))
        draft, token = row_at(chains.drafts, first + emitted, f32(1)), i32(NO_TOKEN)
        while True:
            row = subtract_row(target, draft.values if subtracts else nl.cast(0, u8))
            row_max = reduce_row(row, work, i32(SUMS | BROADCAST))
            if row_max > f32(0) or not subtracts:
                break
            subtracts = False
        if row_max > f32(0):
            uniforms = uniforms_for(draws, number, _OWN_DRAWS)
            token = index_of(draw(row, work, row_max, cut_above(f32(0)), uniforms))
        if writes:
            tokens = verdicts.tokens + (first + number)
            for step in range(chains.length + 1):
                tokens[step] = (
                    nl.read_integer(chains.ids, first + step) if step < emitted else NO_TOKEN
                )
            tokens[emitted] = token
            verdicts.accepted[number] += accepted
            verdicts.emitted[number] += emitted

    return verify
