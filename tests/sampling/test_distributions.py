"""Property tests: what is drawn follows the reference's distribution."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import numbakern as nk
from tests.sampling import reference
from tests.sampling.rows import SEEDS, is_near_a_cut, logit_rows
from tests.sanitized import repeats

pytestmark = pytest.mark.kernels

FILTERS = st.fixed_dictionaries(
    {},
    optional={
        "top_k": st.sampled_from([1, 2, 7, 50, 300, 1024, 1025, 2000]),
        "top_p": st.floats(0.02, 0.98),
        "min_p": st.floats(0.001, 0.9),
        "filter_order": st.sampled_from(["top_k_first", "joint"]),
    },
)


def draw_many(device, row, count, **settings):
    indices = device.xp.zeros(count, np.int32)
    return device.numpy(nk.sample(device.array(row[None]), indices=indices, **settings))


def assert_follows(device, row, count, seed, **settings):
    tokens = draw_many(device, row, repeats(count), seed=seed, **settings)
    assert (
        reference.p_value(tokens, reference.distribution(row, **settings)) > reference.SIGNIFICANCE
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@given(row=logit_rows(), temperature=st.floats(0.2, 3), filters=FILTERS, seed=SEEDS)
def test_tokens_from_logits(device, dtype, row, temperature, filters, seed):
    row, settings = row.astype(dtype), {"temperature": temperature, **filters}
    assume(not is_near_a_cut(row, settings))
    assert_follows(device, row, 10_000, seed, **settings)


@given(row=logit_rows(), scale=st.sampled_from([1e-30, 1, 3e38]), filters=FILTERS, seed=SEEDS)
def test_tokens_from_unnormalized_probabilities(device, row, scale, filters, seed):
    row = (reference.weights_of(row) * scale).astype(np.float32)
    settings = {"from_probs": True, **filters}
    assume(not is_near_a_cut(row, settings))
    assert_follows(device, row, 10_000, seed, **settings)


@pytest.mark.parametrize("vocabulary", [128_512, 262_145, 600_001])  # 1, 2 and 3 strips a segment
@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"top_k": 40, "top_p": 0.8},
        {"top_k": 1000},
        {"top_k": 9000},
        {"top_k": 9000, "top_p": 0.7},
        {"top_p": 0.4},
        {"top_p": 0.02},
        {"min_p": 0.02},
    ],
    ids=str,
)
def test_large_vocabularies(device, vocabulary, filters):
    row = 2 * np.random.default_rng(1).standard_normal(vocabulary, np.float32)
    assert_follows(device, row, 1500, 5, **filters)


def test_a_long_faint_tail_keeps_its_mass(device):
    """Each tail token has chance 1e-8, which a float32 running sum near 1 would drop."""
    row = np.full(50_000, np.log(1e-8), np.float32)
    row[0] = 0
    tokens = draw_many(device, row, 60_000, seed=3)
    assert reference.p_value(tokens, reference.distribution(row)) > reference.SIGNIFICANCE
    assert 10 <= np.count_nonzero(tokens) <= 60


def test_advancing_offsets_are_independent_draws(device):
    row, count = np.log(np.float32([0.5, 0.3, 0.2])), 40_000
    seeds, offsets = device.array(np.full(count, 9)), device.array(np.arange(count))
    tokens = draw_many(device, row, count, seed=seeds, offset=offsets)
    pairs, chances = 3 * tokens[::2] + tokens[1::2], reference.distribution(row)
    assert reference.p_value(pairs, np.outer(chances, chances).ravel()) > reference.SIGNIFICANCE


class TestThatBiasIsCaught:
    """Each sampler here is slightly wrong, and must fail at the property tests' sample size."""

    ROW = np.random.default_rng(2).standard_normal(200).astype(np.float32) * 2

    def fits(self, tokens, **settings):
        chances = reference.distribution(self.ROW, **settings)
        return reference.p_value(tokens, chances) > reference.SIGNIFICANCE

    def test_the_unbiased_sampler_passes(self, device):
        assert self.fits(draw_many(device, self.ROW, 10_000, seed=1))

    def test_a_temperature_a_tenth_too_high(self, device):
        assert not self.fits(draw_many(device, self.ROW, 10_000, seed=1, temperature=1.1))

    def test_one_draw_in_twenty_is_greedy(self, device):
        tokens = draw_many(device, self.ROW, 10_000, seed=1)
        tokens[::20] = self.ROW.argmax()
        assert not self.fits(tokens)

    def test_the_last_two_percent_of_the_mass_is_lost(self, device):
        assert not self.fits(draw_many(device, self.ROW, 10_000, seed=1, top_p=0.98))

    @pytest.mark.parametrize("error", [-1, 1])
    def test_top_k_is_off_by_one(self, device, error):
        assert not self.fits(draw_many(device, self.ROW, 10_000, seed=1, top_k=7 + error), top_k=7)
