"""`sample` with a softcap, biases and penalties."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import numbakern as nk
from numbakern.sampling import Penalties, apply_penalties, sample_with_log_probs
from tests.sampling import reference
from tests.sampling.rows import DTYPES, EVERY_PATH, SEEDS, random_logits
from tests.sanitized import repeats

pytestmark = pytest.mark.kernels
INF = np.inf


def random_penalties(rng, rows, width):
    """Of the likeliest tokens, on which they show. The last row's are off."""
    count, vocabulary = rows.shape
    likeliest = np.argsort(-np.float32(rows))[:, : 2 * width]
    ids = [np.stack([rng.choice(some, width) for some in likeliest]) for _ in range(3)]
    ids[1][:, ::3], ids[2][-1] = rng.integers(-2, vocabulary + 2, ids[1][:, ::3].shape), -1
    is_on = np.arange(count) < count - 1
    return {
        "output_ids": ids[0],
        "prompt_ids": ids[1].astype(np.int32),
        "output_lengths": rng.integers(width // 2, width + 1, count),
        "repetition": np.float32(1 + is_on * 0.5),
        "frequency": np.float32(is_on * 0.25),
        "presence": np.float32(is_on * -0.5),
        "bias_ids": ids[2],
        "bias_values": rng.integers(-8, 8, (count, width)) / 4,
    }


@pytest.mark.parametrize("filters", [*EVERY_PATH, {"temperature": 0}], ids=str)
@settings(max_examples=4)
@given(
    seed=SEEDS,
    dtype=st.sampled_from(DTYPES),
    vocabulary=st.sampled_from([4099, 33, 20_000, 262_200]),
    width=st.sampled_from([700, 5]),
    words=st.sampled_from([None, 90, 9000]),
)
def test_the_token_is_that_of_the_penalized_logits(
    device, filters, seed, dtype, vocabulary, width, words
):
    rng = np.random.default_rng(seed)
    rows = (2 * rng.standard_normal((4, vocabulary))).astype(dtype)
    arrays = {
        name: device.array(value) for name, value in random_penalties(rng, rows, width).items()
    }
    mask = words and device.array(rng.integers(-(2**31), 2**31, (4, words), np.int32))
    keywords = {"bitmask": mask, "indices": [0, 1, 2, 3] * 4, "seed": seed, **filters}
    logits = device.array(rows)
    found = nk.sample(logits, penalties=Penalties(**arrays), **keywords)
    assert found.tolist() == nk.sample(apply_penalties(logits, **arrays), **keywords).tolist()
    assert device.numpy(logits).tobytes() == rows.tobytes()


@pytest.mark.parametrize("filters", [{}, {"top_k": 40, "top_p": 0.9}, {"top_p": 0.7}], ids=str)
def test_the_steps_come_in_order(device, filters):
    rng, row = np.random.default_rng(3), 3 * random_logits(1500)
    first = reference.order_of(row)[:60]
    lists = [rng.choice(first, 30) for _ in range(3)] + [rng.uniform(-2, 3, 30)]
    amounts, allowed = (
        {"repetition": 1.3, "frequency": 0.4, "presence": 0.2},
        rng.random(1500) < 0.8,
    )
    arrays = [device.array(some[None]) for some in lists]
    penalties = Penalties(*arrays[:2], bias_ids=arrays[2], bias_values=arrays[3], **amounts)
    keywords = {
        "bitmask": device.array(allowed[None]),
        "indices": device.xp.zeros(repeats(5000), int),
    }
    tokens = nk.sample(
        device.array(row[None]),
        softcap=9,
        penalties=penalties,
        temperature=0.7,
        seed=1,
        **keywords,
        **filters,
    )

    def fit(values):
        chances = reference.distribution(np.where(allowed, values, -INF), 0.7, **filters)
        return reference.p_value(device.numpy(tokens), chances)

    assert (
        fit(reference.penalized(reference.softcapped(row, 9), *lists, **amounts))
        > reference.SIGNIFICANCE
    )
    assert (
        fit(reference.softcapped(reference.penalized(row, *lists, **amounts), 9))
        < reference.SIGNIFICANCE
    )


@pytest.mark.parametrize("cap", [1e-3, 5, 30, 1e6, INF])
def test_the_softcap_is_accurate_at_every_size(device, cap):
    sizes = np.geomspace(1e-4, 100, 500, dtype=np.float32)
    row = np.concatenate([sizes, -sizes, [0]], dtype=np.float32)
    rows = device.array(np.stack([row, np.zeros_like(row)], 1))  # each beside a logit of 0
    drawn = sample_with_log_probs(rows, 2, filtered=True, softcap=cap, temperature=1e-4, seed=0)
    gaps = np.diff(np.float64(device.numpy(drawn.top_log_probs)))[:, 0] * -1e-4
    assert_allclose(gaps, np.abs(reference.softcapped(row, cap if cap < INF else 0)), 2e-6)


def test_a_softcap_leaves_forbidden_tokens_out_and_bounds_infinite_ones(device):
    logits = device.array([[-INF, np.nan, INF, 1e30, -1e30]] * 2, np.float32)
    tokens = nk.sample(logits, softcap=[0.5, -1], indices=[[0] * 500, [1] * 500], seed=0)
    assert [set(some) for some in tokens.tolist()] == [{2, 3, 4}, {2}]


def test_repeated_calls_follow_their_penalties(device):
    """Each kind of call recurs, and so gets a plan."""
    for count in (2, 3, 5, 2, 4, 3):
        logits, ids = (
            device.array([[3, 2, 1]] * count, np.float32),
            device.array([[0, 1, 0]] * count),
        )
        for penalties, token in [
            (Penalties(ids, presence=5.0), 2),
            (Penalties(ids, presence=0.0), 0),
            (Penalties(None, ids, presence=5.0), 0),
            (Penalties(ids, presence=5.0, output_lengths=1), 1),
            (Penalties(ids, presence=5, output_lengths=device.xp.zeros(count, int)), 0),
            (Penalties(ids[:, :count], ids, repetition=device.xp.full(count, 9.0)), 2),
            (Penalties(), 0),
        ]:
            for _ in range(4):
                assert (
                    nk.sample(logits, temperature=0, penalties=penalties).tolist()
                    == [token] * count
                )


@pytest.mark.parametrize(
    "keywords", [{"softcap": 3}, {"penalties": Penalties()}], ids=["softcap", "penalties"]
)
def test_probabilities_take_no_adjustments(device, keywords):
    with pytest.raises(ValueError, match=f"^{next(iter(keywords))} .* with from_probs"):
        nk.sample(device.xp.ones((1, 3)), from_probs=True, **keywords)
