"""Softmax, masking and renormalizing."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from numbakern import sampling
from tests.sampling import reference
from tests.sampling.rows import DTYPES, SHAPED, logit_rows, random_logits, shaped, special_rows

pytestmark = pytest.mark.kernels
TEMPERATURES = st.one_of(st.floats(0.2, 3), st.just(0.0))
KS = st.sampled_from([-1, 0, 1, 2, 7, 50, 300, 1024, 1025, 2000, 2**40])
ROUNDING = {4: 2e-5, 2: 2.0**-8}


def run(device, function, rows, *settings, **keywords):
    return device.numpy(function(device.array(rows), *settings, **keywords))


def assert_shares(found, expected):
    tolerance = ROUNDING[found.itemsize]
    smallest = 1e-7 if found.dtype == np.float16 else 1e-37
    assert_allclose(np.float64(found), expected, rtol=tolerance, atol=smallest)
    assert not np.float64(found)[expected == 0].any()


def assert_top_p(found, row, top_p):
    """A prefix of the ordering is kept, within rounding of the shortest that reaches `top_p`."""
    count = np.count_nonzero(found)
    fewest, most = (
        np.count_nonzero(np.float32(reference.distribution(row, top_p=p, from_probs=True)))
        for p in (top_p - 1e-6, top_p + 1e-6)
    )
    assert fewest <= count <= most or top_p == 1
    assert_shares(found, reference.distribution(row, top_k=count * (top_p < 1), from_probs=True))


@pytest.mark.parametrize("dtype", DTYPES)
@given(row=logit_rows(), temperature=TEMPERATURES)
def test_softmax_and_its_logarithm(device, dtype, row, temperature):
    rows = np.stack([row, row[::-1]]).astype(dtype)
    probs = run(device, sampling.softmax, rows, temperature)
    logs = run(device, sampling.log_softmax, rows, [temperature] * 2)
    assert probs.dtype == logs.dtype == np.float32
    for number, row in enumerate(rows):
        assert_shares(probs[number], reference.distribution(row, temperature))
        assert_allclose(logs[number], reference.log_distribution(row, temperature), 1e-6, 1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@given(row=logit_rows(), k=KS)
def test_masking_and_renormalizing_by_top_k(device, dtype, row, k):
    logits, probs = row.astype(dtype), (7 * reference.weights_of(row)).astype(dtype)
    masked = run(device, sampling.top_k_mask_logits, [logits] * 2, k)
    kept = run(device, sampling.top_k_renorm_probs, [probs] * 2, [k] * 2)
    assert masked.dtype == kept.dtype == dtype
    assert_array_equal(np.float64(masked), [reference.masked(logits, k)] * 2)
    assert_shares(kept, np.stack([reference.distribution(probs, top_k=k, from_probs=True)] * 2))


@pytest.mark.parametrize("dtype", DTYPES)
@given(row=logit_rows(), top_p=st.floats(0, 1, width=32))
def test_renormalizing_by_top_p(device, dtype, row, top_p):
    probs = (7 * reference.weights_of(row)).astype(dtype)
    (found,) = run(device, sampling.top_p_renorm_probs, [probs], top_p)
    assert found.dtype == np.float32
    assert_top_p(found, probs, top_p)


def test_an_exact_hit_keeps_no_further_token(device):
    probs = np.float32([[0.125, 0.5, 0.125, 0.25]] * 4)
    found = run(device, sampling.top_p_renorm_probs, probs, [0.5, 0.75, 0.76, 0])
    assert (found > 0).tolist() == [[0, 1, 0, 0], [0, 1, 0, 1], [1, 1, 0, 1], [0, 1, 0, 0]]


@pytest.mark.parametrize("kind", SHAPED)
@pytest.mark.parametrize("vocabulary", [128_512, 300_001])
def test_long_rows_of_every_shape(device, kind, vocabulary):
    row, ks, ps = shaped(kind, vocabulary), [3, 100, 1000, 5000, 100_000], [0.001, 0.5, 0.9, 0.999]
    probs = np.float32(reference.distribution(row))
    assert_shares(run(device, sampling.softmax, row), reference.distribution(row))
    masked = run(device, sampling.top_k_mask_logits, [row] * len(ks), ks)
    assert_array_equal(masked, [reference.masked(row, k) for k in ks])
    for p, found in zip(ps, run(device, sampling.top_p_renorm_probs, [probs] * 4, ps), strict=True):
        assert_top_p(found, probs, p)


def test_top_p_on_the_largest_vocabulary_is_within_its_tolerance(device):
    found = sampling.top_p_renorm_probs(device.xp.full(2**24, 0.3, np.float32), 0.7)
    count = int(device.xp.count_nonzero(found))
    assert abs(count / 2**24 - 0.7) < 1e-4 and found[count - 1] > 0


def test_special_rows(device):
    rows = special_rows(9001)
    for number, found in enumerate(run(device, sampling.softmax, rows)):
        assert_shares(found, reference.distribution(rows[number]))
    for number, found in enumerate(run(device, sampling.top_p_renorm_probs, rows, 0.6)):
        assert_top_p(found, rows[number], 0.6)
    assert not np.isnan(run(device, sampling.log_softmax, rows)).any()
    for k in (40, 2000):
        masked = run(device, sampling.top_k_mask_logits, rows, k)
        assert_array_equal(masked, [reference.masked(row, k) for row in rows])
        expected = [reference.distribution(row, top_k=k, from_probs=True) for row in rows]
        assert_shares(run(device, sampling.top_k_renorm_probs, rows, k), np.stack(expected))


@pytest.mark.parametrize(
    ("function", "setting"),
    [
        (sampling.softmax, 0.7),
        (sampling.top_k_renorm_probs, 50),
        (sampling.top_k_renorm_probs, 5000),
        (sampling.top_p_renorm_probs, 0.8),
    ],
)
def test_a_row_ignores_its_batch(device, function, setting):
    rows = device.xp.abs(device.array(random_logits(100, 128_512)))
    together = function(rows, setting)
    for part in (slice(7, 8), slice(20, 50)):
        assert (function(rows[part], setting) == together[part]).all()


@pytest.mark.parametrize("dtype", [*DTYPES, np.float64])
def test_dtypes_shapes_and_out(device, dtype):
    rows = random_logits(2, 3, 2048)
    logits, expected = device.array(rows), run(device, sampling.softmax, rows)
    found = device.numpy(sampling.softmax(logits, out_dtype=dtype))
    assert found.dtype == dtype
    assert_array_equal(np.float64(found), np.float64(expected.astype(dtype)))
    assert run(device, sampling.top_k_mask_logits, rows.astype(dtype), 5).dtype == dtype
    assert sampling.top_p_renorm_probs(logits[:0], 0.5).shape == (0, 3, 2048)
    assert sampling.softmax(logits, out=logits) is logits
    assert_array_equal(device.numpy(logits), expected)
    with pytest.raises(TypeError, match="out_dtype is 'int32'"):
        sampling.softmax(logits, out_dtype="int32")
