"""A draft and its verification may share a seed and an offset."""

import numpy as np
import pytest

import numbakern as nk
from numbakern import sampling
from tests.sanitized import repeats

DRAFT, TARGET = np.float32([0.4, 0.4, 0.1, 0.1]), np.float32([0.1, 0.1, 0.4, 0.4])
DRAFTERS = {
    "unfiltered": sampling.sampling_from_probs,
    "top-p": lambda probs, **seeds: sampling.top_p_sampling_from_probs(probs, 0.999, **seeds),
    "min-p": lambda probs, **seeds: nk.sample(probs, from_probs=True, min_p=0.01, **seeds),
}


@pytest.mark.parametrize("one_seed", [False, True])
@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("gap", [1, 40, 3000], ids=lambda gap: f"tokens {gap} apart")
def test_the_result_follows_the_target(device, drafter, one_seed, gap):
    """Tokens that lie apart are told apart by other uniforms of the draw."""
    count = repeats(40_000 if gap < 1000 else 4000)
    rows = np.zeros((2, 3 * gap + 1), np.float32)
    rows[:, ::gap] = DRAFT, TARGET
    drafts = device.xp.tile(device.array(rows[0]), (count, 1, 1))
    targets = device.xp.tile(device.array(rows[1]), (count, 2, 1))
    seeds = {"seed": 5 if one_seed else device.array(np.arange(count)), "offset": 9}
    ids = DRAFTERS[drafter](drafts[:, 0], **seeds)
    tokens = sampling.chain_speculative_sampling(drafts, ids[:, None], targets, **seeds)[0]
    shares = np.bincount(device.numpy(tokens)[:, 0] // gap, minlength=4) / count
    assert abs(shares - TARGET).max() < 2.2 / count**0.5
