"""Top-k and log-probabilities."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from numbakern import sampling
from tests.sampling import reference
from tests.sampling.rows import DTYPES, SHAPED, logit_rows, random_logits, shaped, special_rows

pytestmark = pytest.mark.kernels


def assert_top_k(device, rows, k):
    values, indices = map(device.numpy, sampling.top_k(device.array(rows), k))
    assert (values.dtype, indices.dtype) == (rows.dtype, np.int64)
    assert_array_equal(indices, np.stack([reference.order_of(row)[:k] for row in rows]))
    assert values.tobytes() == np.take_along_axis(rows, indices, 1).tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
@given(row=logit_rows(), share=st.floats(0, 1))
def test_top_k(device, dtype, row, share):
    assert_top_k(device, np.stack([row, row[::-1]]).astype(dtype), round(share**3 * len(row)))


@pytest.mark.parametrize("vocabulary", [128_512, 300_001])
@pytest.mark.parametrize("k", [1, 64, 129, 1024, 5000])
def test_top_k_of_long_rows(device, vocabulary, k):
    assert_top_k(device, np.stack([shaped(kind, vocabulary) for kind in SHAPED]), k)


@pytest.mark.parametrize("k", [30, 1000, 1025, 9001])
def test_top_k_of_special_rows(device, k):
    assert_top_k(device, special_rows(9001), k)


@pytest.mark.parametrize("k", [20, 1000])
def test_top_k_with_any_number_of_candidates(device, k):
    """A row this short has too few groups to bound the cut, so all its tokens are sorted."""
    for vocabulary in (31, 32, 33, 257, 1025, 1790, 1800, 2003, 2043, 2044, 2045, 2049):
        assert_top_k(device, random_logits(2, vocabulary), min(k, vocabulary))


def test_k_must_fit_the_row(device):
    values = device.xp.zeros((2, 3, 5), np.float64)
    assert [(a.shape, a.dtype) for a in sampling.top_k(values, 5)] == [
        ((2, 3, 5), np.float64),
        ((2, 3, 5), np.int64),
    ]
    assert sampling.top_k(values[:0], 2)[1].shape == (0, 3, 2)
    with pytest.raises(ValueError, match="k is 6; expected an integer from 0 to 5"):
        sampling.top_k(values, 6)
    with pytest.raises(ValueError, match="n is -1"):
        sampling.top_log_probs(values, -1)


@pytest.mark.parametrize("dtype", DTYPES)
@given(row=logit_rows(), temperature=st.one_of(st.floats(0.2, 3), st.just(0.0)))
def test_log_probs(device, dtype, row, temperature):
    rows, n = np.stack([row, row[::-1]]).astype(dtype), min(len(row), 5)
    logits, ids = device.array(rows), np.random.default_rng(0).integers(len(row), size=(2, 300))
    expected = np.stack([reference.log_distribution(row, temperature) for row in rows])
    found = sampling.log_probs(logits, device.array(ids), temperature)
    assert_allclose(device.numpy(found), np.take_along_axis(expected, ids, 1), 1e-6, 1e-6)
    found, ids = map(device.numpy, sampling.top_log_probs(logits, n, [temperature] * 2))
    assert_array_equal(ids, [reference.order_of(row)[:n] for row in rows])
    assert_allclose(found, np.take_along_axis(expected, ids, 1), 1e-6, 1e-6)


def test_one_id_for_each_row_and_ids_out_of_range(device):
    rows = random_logits(4, 70_000)
    rows[3] = -np.inf
    found = sampling.log_probs(device.array(rows), [69_999, -1, 2**32, 0])
    assert found.dtype == np.float32
    expected = [reference.log_distribution(rows[0])[-1], np.nan, np.nan, -np.inf]
    assert_allclose(device.numpy(found), expected, 1e-6)
    with pytest.raises(ValueError, match=r"token_ids has shape \(3,\); expected \(4,\)"):
        sampling.log_probs(device.array(rows), [0, 1, 2])
