"""TVM's samplers, whose uniforms come from the caller."""

import numpy as np
import pytest
from hypothesis import given

from numbakern import sampling
from tests.sampling import reference
from tests.sampling.rows import DTYPES, SEEDS, logit_rows, special_rows

pytestmark = pytest.mark.kernels
NAN = np.nan


def both(device, row, uniforms, **settings):
    """Each function's tokens for one row of probabilities."""
    row, rows = np.float32([row]), [0] * len(uniforms)
    uniforms, sums = device.array(uniforms, np.float32), device.array(row.cumsum(1))
    return (
        sampling.multinomial_from_uniform(device.array(row), uniforms, rows, **settings).tolist(),
        sampling.get_sample_index(sums, uniforms, rows).tolist(),
    )


@pytest.mark.parametrize(
    ("row", "uniform", "tokens"),
    [
        ([0.25, 0.25, 0.5], 0.25, (0, 1)),
        ([0.25, 0.25, 0.5], 0.2500005, (0, 1)),
        ([0.25, 0.25, 0.5], 0.250002, (1, 1)),
        ([0, 1e-20, 1], 0, (1, 1)),
        ([0, 0.5, 0.5], -1, (1, 1)),
        ([0.1, 0.1, 0, 0], 0.9, (1, 1)),
        ([0.5, 0.5, 0], NAN, (1, 1)),
        ([4, 4], 0.9, (0, 0)),
        ([0.5, NAN, 0.5], 0.7, (2, 0)),
        ([0, 0, 0], 0.5, (-1, -1)),
        ([NAN, NAN], 0.5, (-1, -1)),
    ],
)
def test_edges(device, row, uniform, tokens):
    assert both(device, row, [uniform]) == ([tokens[0]], [tokens[1]])


@pytest.mark.parametrize("vocabulary", [4096, 2**17, 2**19])
def test_exact_boundaries(device, vocabulary):
    """Every sum here is exact, and so each inequality decides."""
    row = np.tile([0, 2 / vocabulary], vocabulary // 2)
    steps = np.append(np.random.default_rng(0).integers(1, vocabulary // 2, 200), [16, 512, 1024])
    reaching, passing = both(device, row, steps * 2 / vocabulary, eps=0)
    assert (reaching, passing) == ((2 * steps - 1).tolist(), (2 * steps + 1).tolist())


@pytest.mark.parametrize("dtype", DTYPES)
@given(row=logit_rows(), seed=SEEDS)
def test_tokens_invert_the_running_sum(device, dtype, row, seed):
    probs = reference.distribution(row).astype(dtype)
    sums, uniforms = np.float64(probs).cumsum(), np.random.default_rng(seed).random(500, np.float32)
    arguments = device.array(uniforms), device.xp.zeros(500, np.int64)
    tokens = device.numpy(sampling.multinomial_from_uniform(device.array([probs]), *arguments))
    assert np.float64(probs)[tokens].all()
    aims = np.minimum(uniforms - 1e-6, sums[-1])
    assert (np.append(-1, sums)[tokens] < aims + 5e-7).all() and (sums[tokens] > aims - 5e-7).all()
    stored = np.float64(sums.astype(dtype))
    expected = np.minimum(stored.searchsorted(uniforms, "right"), stored.searchsorted(stored[-1]))
    found = sampling.get_sample_index(device.array([sums], dtype), *arguments)
    assert found.tolist() == expected.tolist()


def test_special_rows(device):
    rows = special_rows(9001)
    for function in (sampling.multinomial_from_uniform, sampling.get_sample_index):
        tokens = function(device.array(rows), [0.5] * len(rows)).tolist()
        for row, token in zip(rows, tokens, strict=True):
            assert token == -1 or row[token] > 0
            assert token >= 0 or function is sampling.get_sample_index or not (row > 0).any()


@pytest.mark.parametrize("function", [sampling.multinomial_from_uniform, sampling.get_sample_index])
def test_shapes_and_dtypes(device, function):
    rows, uniforms = device.array([[1, 1], [0, 1]], np.float32), device.xp.full((3, 1), 0.5)
    tokens = function(rows, uniforms, device.array([[1], [2], [0]]))
    assert (tokens.tolist(), tokens.dtype) == ([[1], [-1], [0]], np.int64)
    tokens = function(rows, uniforms[:2, 0], dtype="int32")
    assert (tokens.tolist(), tokens.dtype) == ([0, 1], np.int32)
    assert function(rows[:0], [0.5], [0]).tolist() == [-1]
    assert function(rows[:0], uniforms[:0]).shape == (0, 1)
    with pytest.raises(ValueError, match=r"uniform_sample has shape \(3, 1\); expected \(2,\)"):
        function(rows, uniforms)
    with pytest.raises(ValueError, match=r"sample_indices has shape \(3, 2\)"):
        function(rows, uniforms, [[0, 0]] * 3)
    with pytest.raises(TypeError, match="dtype is 'float32'"):
        function(rows, uniforms[:2], dtype="float32")
