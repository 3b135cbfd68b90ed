"""`sample_with_log_probs`, and FlashInfer's keywords for log-probabilities."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import numbakern as nk
from numbakern import sampling
from tests.sampling import reference
from tests.sampling.paths import FORMS, PATHS, example_of
from tests.sampling.rows import DTYPES, EVERY_PATH, SEEDS, random_logits, special_rows

pytestmark = pytest.mark.kernels
INF, NAN = np.inf, np.nan


def logarithm(chances):
    with np.errstate(divide="ignore"):
        return np.log(chances)


def check(device, drawn, row, log_probs, tolerance=3e-4):
    """Each output describes `row`, whose tokens have `log_probs`."""
    tokens, own, ranks, first, theirs = map(device.numpy, drawn)
    order = reference.order_of(row)
    assert np.isfinite(own).all()
    assert_allclose(own, log_probs[tokens], 1e-5, tolerance)
    assert_array_equal(ranks, np.argsort(order)[tokens] + 1)
    assert_array_equal(first, np.broadcast_to(order[: first.shape[-1]], first.shape))
    assert_allclose(theirs, log_probs[first], 1e-5, tolerance)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("path", PATHS)
@settings(max_examples=2)
@given(dtype=st.sampled_from(DTYPES), seed=SEEDS, n=st.sampled_from([5, 0, 31]))
def test_every_path_gives_the_token_of_sample_and_its_scores(device, path, form, dtype, seed, n):
    example = example_of(path, form, dtype, seed)
    row, keywords = np.float64(example.row), {"indices": [0] * 12, "seed": seed, **example.settings}
    if example.allowed is not None:
        keywords["bitmask"] = device.array(example.bitmask()[None])
    logits = device.array(example.row[None])
    raw = logarithm(row / row.sum()) if form == "probabilities" else reference.log_distribution(row)
    for filtered, values, expected in [
        (False, row, raw),
        (True, example.masked_row(), logarithm(example.chances())),
    ]:
        drawn = sampling.sample_with_log_probs(logits, n, filtered=filtered, **keywords)
        assert drawn.tokens.tolist() == nk.sample(logits, **keywords).tolist()
        check(device, drawn, values, expected)


@pytest.mark.parametrize("filters", EVERY_PATH, ids=str)
@pytest.mark.parametrize(("vocabulary", "n"), [(128_512, 5), (128_512, 0), (262_200, 1024)])
def test_a_long_row_that_threads_or_blocks_share(device, filters, vocabulary, n):
    row = random_logits(vocabulary)
    logits, raw = device.array(row[None]), reference.log_distribution(row)
    token = nk.sample(logits, seed=n, **filters).tolist()
    for filtered, expected in [
        (False, raw),
        (True, logarithm(reference.distribution(row, **filters))),
    ]:
        drawn = sampling.sample_with_log_probs(logits, n, filtered=filtered, seed=n, **filters)
        assert drawn.tokens.tolist() == token
        check(device, drawn, row, expected)


@pytest.mark.parametrize("filters", [{}, {"top_k": 20}, {"min_p": 0.1}], ids=str)
def test_penalties_and_a_softcap_show_only_when_filtered(device, filters):
    row = random_logits(3000)
    ids = reference.order_of(row)[:8:2]
    adjusted = reference.penalized(reference.softcapped(row, 7), ids, [], [], [], 1, 0, 3)
    penalties = sampling.Penalties(device.array(ids[None]), presence=3)
    keywords = {"softcap": 7, "penalties": penalties, "indices": [0] * 9, "seed": 2, **filters}
    logits = device.array(row[None])
    raw = sampling.sample_with_log_probs(logits, 4, **keywords)
    check(device, raw, row, reference.log_distribution(row))
    drawn = sampling.sample_with_log_probs(logits, 4, filtered=True, **keywords)
    check(device, drawn, adjusted, logarithm(reference.distribution(adjusted, **filters)))
    assert raw.tokens.tolist() == drawn.tokens.tolist() == nk.sample(logits, **keywords).tolist()


@pytest.mark.parametrize("filters", [{}, {"top_k": 50}, {"top_p": 0.3}], ids=str)
def test_special_rows(device, filters):
    rows = special_rows(2500)
    logits = device.array(rows)
    drawn = sampling.sample_with_log_probs(logits, 3, seed=1, **filters)
    assert drawn.tokens.tolist() == nk.sample(logits, seed=1, **filters).tolist()
    for at, row in enumerate(rows):
        if drawn.tokens[at] >= 0:
            with np.errstate(over="ignore"):
                expected = np.float32(reference.log_distribution(row))
            check(device, [some[at : at + 1] for some in drawn], row, expected)


def test_rows_with_few_tokens_or_none(device):
    logits = device.array([[0, 1, 2, 3]] * 2, np.float32)
    keywords = {"bitmask": [[0b0100], [0]], "indices": [0, 1, 7], "seed": 0}
    drawn = sampling.sample_with_log_probs(logits, 4, filtered=True, **keywords)
    assert (drawn.tokens.tolist(), drawn.ranks.tolist()) == ([2, -1, -1], [1, 0, 0])
    assert_array_equal(device.numpy(drawn.log_probs), [0, NAN, NAN])
    assert drawn.top_tokens.tolist() == [[2, 0, 1, 3], [0, 1, 2, 3], [0, 1, 2, 3]]
    assert drawn.top_log_probs.tolist() == [[0, -INF, -INF, -INF], [-INF] * 4, [-INF] * 4]
    raw = sampling.sample_with_log_probs(logits, 1, **keywords)
    assert (raw.ranks.tolist(), raw.top_tokens.tolist()) == ([2, 0, 0], [[3], [3], [0]])
    empty = sampling.sample_with_log_probs(
        logits[:0], 1, indices=[0], top_k=device.xp.zeros(0, int)
    )
    assert empty.tokens.tolist() == [-1]


def test_repeated_calls_give_named_results_and_fill_out(device):
    for count in (1, 2, 3, 4, 5, 6):
        logits, out = (
            device.array(random_logits(count, 2, 40)),
            device.xp.zeros((count, 2), np.int64),
        )
        drawn = sampling.sample_with_log_probs(logits, count, temperature=0, out=out)
        assert drawn.tokens is out
        assert drawn.top_tokens.shape == drawn.top_log_probs.shape == (count, 2, count)
        assert out.tolist() == drawn.top_tokens[..., 0].tolist() == logits.argmax(-1).tolist()
    with pytest.raises(ValueError, match="n is 1025; expected an integer from 0 to 1024"):
        sampling.sample_with_log_probs(device.xp.zeros(2000), 1025)


@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1.0), (30, 0.8), (0, 0.6), (0, 1.0)])
def test_flashinfers_samplers_give_log_probs_at_the_temperature(device, top_k, top_p):
    rows, filters = random_logits(6, 1500), {"temperature": 0.7, "top_k": top_k, "top_p": top_p}
    logits, out = device.array(rows), device.xp.zeros(6, np.float32)
    sample = sampling.top_k_top_p_sampling_from_logits
    ids, whole, kept = sample(logits, **filters, seed=3, return_logprob=True, kept_logprob_out=out)
    assert kept is out
    assert ids.tolist() == sample(logits, **filters, seed=3).tolist()
    for row, token, *found in zip(rows, ids.tolist(), whole.tolist(), kept.tolist(), strict=True):
        chances = reference.distribution(row, 0.7), reference.distribution(row, **filters)
        assert_allclose(found, np.log([some[token] for some in chances]), atol=2e-4)
    assert sampling.log_probs(logits, ids, **filters).tolist() == kept.tolist()
    ids, whole = sampling.sampling_from_logits(logits, temperature=0.7, seed=3, logprob_out=out)
    assert whole.tolist() == sampling.log_probs(logits, ids, 0.7).tolist()


@pytest.mark.parametrize("filters", [{"top_k": 2}, {"top_p": 0.75}, {"min_p": 0.5}], ids=str)
def test_log_probs_among_what_a_filter_keeps(device, filters):
    logits = device.array(np.log([[0.1, 0.5, 0.3, 0.1]] * 5))
    found = sampling.log_probs(logits, [1, 2, 0, 4, -1], **filters)
    assert_allclose(device.numpy(found), [*np.log([5 / 8, 3 / 8]), -INF, NAN, NAN], atol=1e-5)
    with pytest.raises(ValueError, match="return_lse"):
        sampling.log_probs(logits, [0] * 5, return_lse=True, **filters)
    with pytest.raises(ValueError, match=r"token_ids has shape \(5, 2\)"):
        sampling.log_probs(logits, [[0, 1]] * 5, **filters)


@pytest.mark.parametrize("width", [0, 2])
def test_the_log_sum_exp(device, width):
    rows = np.float32([*random_logits(2, 1500) + 50, [-INF] * 1500])
    ids, out = device.xp.zeros((3, width), int), device.xp.zeros(3, np.float32)
    found, sums = sampling.log_probs(device.array(rows), ids, 0.5, lse_out=out)
    assert sums is out
    assert found.tolist() == sampling.log_probs(device.array(rows), ids, 0.5).tolist()
    assert_allclose(device.numpy(sums), special.logsumexp(np.float64(rows) / 0.5, 1), 1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_softcap_sampler(device, dtype):
    rows = (4 * random_logits(6, 2077)).astype(dtype)
    rows[1, ::2], rows[3] = -INF, -INF
    logits, temperatures = device.array(rows), np.float32([0.8, 2, 0])
    results = sampling.softcap_sampling_from_logits(logits, device.array(temperatures), 5, 30.0)
    first, drawn, entropy, probs = map(device.numpy, results)
    each = temperatures.repeat(2)
    assert [first.dtype, drawn.dtype, probs.dtype] == [np.int64, np.int64, ml_dtypes.bfloat16]
    assert (
        drawn.tolist() == nk.sample(logits, temperature=each.tolist(), softcap=30, seed=5).tolist()
    )
    chances = np.array(
        [
            reference.distribution(reference.softcapped(row, 30), t)
            for row, t in zip(rows, each, strict=True)
        ]
    )
    assert_array_equal(first, np.where(chances.any(1), chances.argmax(1), -1))
    assert_allclose(np.float64(probs), chances, 2**-8 + 1e-4, 1e-30)
    assert_allclose(entropy, special.entr(chances).sum(1), 1e-4, 1e-5)
    out = tuple(device.xp.zeros_like(result) for result in results)
    again = sampling.softcap_sampling_from_logits(
        logits, each.tolist(), device.array([5, 9]), 30.0, out=out
    )
    assert all(
        a is b and a.tolist() == c.tolist() for a, b, c in zip(again, out, results, strict=True)
    )
    with pytest.raises(ValueError, match="expected a length that divides 6"):
        sampling.softcap_sampling_from_logits(logits, [1.0] * 4, 5, 30.0)
