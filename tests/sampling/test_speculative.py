"""Speculative sampling: its counters, and that its tokens follow the target."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from numbakern.sampling import chain_speculative_sampling
from tests.sampling import reference
from tests.sampling.rows import DTYPES, SEEDS, special_rows

pytestmark = pytest.mark.kernels


def one_hot(device, *chains):
    return device.array(np.eye(4, dtype=np.float32)[list(chains)])


def random_rows(rng, count, vocabulary, dtype):
    """Sixty-fourths, which every dtype holds exactly, so that a row sums to 1."""
    chances = rng.dirichlet(np.full(vocabulary, 0.3))
    return (rng.multinomial(64, chances, count) / 64).astype(dtype)


def verify_many(device, rng, drafts, targets, count, ids=None):
    if ids is None:
        ids = np.stack([rng.choice(len(row), count, p=np.float64(row)) for row in drafts], 1)
    tiled = (device.array(np.repeat(rows[None], count, 0)) for rows in (drafts, targets))
    draft, target = tiled
    results = chain_speculative_sampling(draft, device.array(ids), target, generator=rng)
    return ids, *map(device.numpy, results)


@pytest.mark.parametrize("dtype", DTYPES)
@given(seed=SEEDS, length=st.integers(1, 3), vocabulary=st.sampled_from([2, 5, 33, 1027]))
def test_every_position_follows_the_target(device, dtype, seed, length, vocabulary):
    rng = np.random.default_rng(seed)
    rows = random_rows(rng, 2 * length + 1, vocabulary, dtype)
    drafts, targets = rows[:length], rows[length:]
    ids, tokens, accepted, emitted = verify_many(device, rng, drafts, targets, 3000)
    steps = np.arange(length + 1)
    assert ((tokens >= 0) == (steps <= emitted[:, None])).all() and (accepted >= emitted).all()
    assert (tokens[:, :-1] == ids)[steps[:-1] < emitted[:, None]].all()
    for step, target in enumerate(np.float64(targets)):
        if (reached := emitted >= step).any():
            assert reference.p_value(tokens[reached, step], target) > reference.SIGNIFICANCE
    chances = np.minimum(np.float64(drafts), np.float64(targets[:-1])).sum(1)
    assert abs(accepted.mean() - chances.sum()) <= 5 * np.sqrt(length / 4 / 3000)


def test_a_draft_that_lies_about_its_distribution_is_caught(device):
    rng, rows = np.random.default_rng(0), np.float32([[0.5, 0.5], [0.4, 0.6], [1, 0]])
    tokens = verify_many(device, rng, rows[:1], rows[1:], 3000, np.zeros((3000, 1), int))[1]
    assert reference.p_value(tokens[:, 0], np.float64(rows[1])) < reference.SIGNIFICANCE


def test_counters_are_added_to(device):
    drafts, ids = [[0, 1, 2]] * 3, [[0, 1, 2], [0, 1, 2], [0, 4, 2]]
    targets = one_hot(device, [0, 1, 2, 3], [0, 3, 2, 0], [0, 2, 2, 0])
    counts = device.xp.full((3, 2), 10, np.int32)
    accepted, emitted = counts[:, 0], device.xp.full(3, 20, np.int32)
    results = chain_speculative_sampling(one_hot(device, *drafts), ids, targets, accepted, emitted)
    assert results[0].tolist() == [[0, 1, 2, 3], [0, 3, -1, -1], [0, 2, -1, -1]]
    assert results[1] is accepted and results[2] is emitted
    assert (counts.T.tolist(), emitted.tolist()) == ([[13, 12, 11], [10] * 3], [23, 21, 21])


@pytest.mark.parametrize("vocabulary", [4, 128_512, 300_001])
def test_an_empty_residual_falls_back_to_the_target(device, vocabulary):
    draft = device.xp.ones((1, 1, vocabulary), np.float16)
    target = device.xp.zeros((1, 2, vocabulary), np.float32)
    target[0, 0, -1] = 0.5
    assert chain_speculative_sampling(draft, [[0]], target)[0].tolist() == [[vocabulary - 1, -1]]
    target[0, 0, 2], target[0, 0, -1] = 1.5, 1
    assert chain_speculative_sampling(draft, [[0]], target)[0].tolist() == [[2, -1]]


def test_special_rows(device):
    targets = special_rows(9001)
    drafts, ids = np.roll(targets, 5, 0)[:, None], np.arange(len(targets))[:, None]
    arrays = map(device.array, (drafts, ids, np.stack([targets] * 2, 1)))
    tokens = chain_speculative_sampling(*arrays, seed=0)[0].tolist()
    for row, (token, _) in zip(targets, tokens, strict=True):
        assert token >= 0 and row[token] > 0 if (row > 0).any() else token == -1


def test_a_seeded_chain_ignores_its_slot(device):
    rows = np.random.default_rng(0).random((80, 5, 40_000), np.float32)
    arrays = [device.array(part) for part in (rows[:, :2], np.ones((80, 2), int), rows[:, 2:])]
    together = chain_speculative_sampling(*arrays, seed=list(range(80)))[0]
    apart = chain_speculative_sampling(*(a[70:74] for a in arrays), seed=[70, 71, 72, 73])[0]
    assert apart.tolist() == together[70:74].tolist()


def test_shapes(device):
    targets = one_hot(device, [2], [1])
    assert chain_speculative_sampling(targets[:, :0], [[], []], targets)[0].tolist() == [[2], [1]]
    nobody = targets[:0, :0], device.xp.zeros((0, 0), int), targets[:0]
    assert [a.shape for a in chain_speculative_sampling(*nobody)] == [(0, 1), (0,), (0,)]
    with pytest.raises(ValueError, match=r"target_probs has shape .*; expected \(2, 2, 4\)"):
        chain_speculative_sampling(targets, [[0], [0]], targets)
    with pytest.raises(TypeError, match="maybe_output_accepted_token_num has dtype int64"):
        chain_speculative_sampling(targets[:, :0], [[], []], targets, device.array([0, 0]))
