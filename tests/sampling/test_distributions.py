"""Property tests: what is drawn follows the reference's distribution."""

import hypothesis
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import numbakern as nk
from tests.sampling import reference
from tests.sampling.paths import FORMS, PATHS, Example, example_of, mistaken
from tests.sampling.rows import DTYPES, SEEDS, is_near_a_cut, logit_rows
from tests.sanitized import repeats

pytestmark = pytest.mark.kernels

DRAWS = 5000
#: Enough to show a bias that adds or drops tokens.
FEW_DRAWS = 1000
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


def share_of_examples(share):
    """Of the profile's number, for a property that has many parameters."""
    return hypothesis.settings(max_examples=max(int(share * hypothesis.settings().max_examples), 1))


def tokens_of(device, example, count, seed):
    mask = {} if example.allowed is None else {"bitmask": device.array(example.bitmask()[None])}
    return draw_many(device, example.row, count, seed=seed, **example.settings, **mask)


def follows(tokens, chances):
    return reference.p_value(tokens, chances) > reference.SIGNIFICANCE


def assert_follows(device, example, seed):
    assert follows(tokens_of(device, example, repeats(DRAWS), seed), example.chances())


def with_a_favourite(tokens, chances, every):
    """Some draws become the likeliest token, or its neighbour if no other can be drawn."""
    biased = tokens.copy()
    biased[::every] = (chances.argmax() + (chances.max() == 1)) % len(chances)
    return biased


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("path", PATHS)
class TestEveryPath:
    @share_of_examples(0.1)
    @given(dtype=st.sampled_from(DTYPES), row_seed=SEEDS, seed=SEEDS)
    def test_tokens_follow_the_reference(self, device, path, form, dtype, row_seed, seed):
        assert_follows(device, example_of(path, form, dtype, row_seed), seed)

    def test_planted_biases_are_caught(self, device, path, form):
        example = example_of(path, form, np.float32, 0)
        tokens, chances = tokens_of(device, example, FEW_DRAWS, 1), example.chances()
        assert follows(tokens, chances)
        assert not follows(with_a_favourite(tokens, chances, 5), chances)
        for fault, wrong in mistaken(example, path).items():
            count = DRAWS if fault == "too cold" else FEW_DRAWS
            assert not follows(tokens_of(device, wrong, count, 1), chances), fault


@pytest.mark.parametrize("dtype", DTYPES)
@share_of_examples(0.5)
@given(row=logit_rows(), temperature=st.floats(0.2, 3), filters=FILTERS, seed=SEEDS)
def test_any_logits_even_flat_or_of_one_token(device, dtype, row, temperature, filters, seed):
    row, settings = row.astype(dtype), {"temperature": temperature, **filters}
    assume(not is_near_a_cut(row, settings))
    assert_follows(device, Example(row, None, settings), seed)


@share_of_examples(0.5)
@given(row=logit_rows(), scale=st.sampled_from([1e-30, 1, 3e38]), filters=FILTERS, seed=SEEDS)
def test_any_unnormalized_probabilities(device, row, scale, filters, seed):
    row = (reference.weights_of(row) * scale).astype(np.float32)
    settings = {"from_probs": True, **filters}
    assume(not is_near_a_cut(row, settings))
    assert_follows(device, Example(row, None, settings), seed)


def check_a_long_row(device, example):
    """The tokens follow the reference, and would not with either of two planted biases."""
    tokens, chances = tokens_of(device, example, repeats(1500), 5), example.chances()
    assert follows(tokens, chances)
    assert not follows(with_a_favourite(tokens, chances, 3), chances)
    if chances.max() < 1:  # as if the later splits had been left out
        assert not follows(tokens[tokens < np.median(tokens)], chances)


@pytest.mark.parametrize("vocabulary", [128_512, 262_145, 600_001])  # 1, 2 and 3 tiles a split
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
    check_a_long_row(device, Example(row, None, filters))


@pytest.mark.parametrize("form", ["masked", "probabilities"])
@pytest.mark.parametrize(
    "filters",
    [{}, {"top_k": 1}, {"top_k": 900, "top_p": 0.1, "filter_order": "joint"}, {"top_p": 0.4}],
    ids=str,
)
def test_masks_and_probabilities_with_two_tiles_a_split(device, form, filters):
    rng = np.random.default_rng(1)
    row = 2 * rng.standard_normal(262_145, np.float32)
    if form == "masked":
        allowed = (rng.random(len(row)) < 0.7) & (row < row.max())
        check_a_long_row(device, Example(row, allowed, filters))
    else:
        check_a_long_row(device, Example(np.exp(row), None, filters | {"from_probs": True}))


def test_a_long_faint_tail_keeps_its_weight(device):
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


def test_a_few_hundred_draws_are_enough_to_fail():
    assert not follows(np.arange(600) % 500, np.full(1000, 1e-3))


class TestThatBiasIsCaught:
    """Each sampler here is only slightly wrong, so it gets twice the property tests' draws."""

    ROW = np.random.default_rng(2).standard_normal(200).astype(np.float32) * 2

    def fits(self, tokens, **settings):
        return follows(tokens, reference.distribution(self.ROW, **settings))

    def test_the_unbiased_sampler_passes(self, device):
        assert self.fits(draw_many(device, self.ROW, 2 * DRAWS, seed=1))

    def test_a_temperature_a_tenth_too_high(self, device):
        assert not self.fits(draw_many(device, self.ROW, 2 * DRAWS, seed=1, temperature=1.1))

    def test_one_draw_in_twenty_is_greedy(self, device):
        tokens = draw_many(device, self.ROW, 2 * DRAWS, seed=1)
        tokens[::20] = self.ROW.argmax()
        assert not self.fits(tokens)

    def test_the_last_two_percent_of_the_weight_is_lost(self, device):
        assert not self.fits(draw_many(device, self.ROW, 2 * DRAWS, seed=1, top_p=0.98))

    @pytest.mark.parametrize("error", [-1, 1])
    def test_top_k_is_off_by_one(self, device, error):
        assert not self.fits(
            draw_many(device, self.ROW, 2 * DRAWS, seed=1, top_k=7 + error), top_k=7
        )
