import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from numbakern.sampling import apply_penalties
from tests.sampling.rows import DTYPES, SEEDS

pytestmark = pytest.mark.kernels
INF = np.inf


def penalized(row, output_ids, prompt_ids, bias_ids, bias_values, repetition, frequency, presence):
    row = np.array(row, np.float64)
    for token, bias in zip(bias_ids, bias_values, strict=True):
        if 0 <= token < len(row):
            row[token] += bias
    for token in {*output_ids, *prompt_ids} & {*range(len(row))}:
        row[token] = row[token] / repetition if row[token] > 0 else row[token] * repetition
        if count := np.count_nonzero(output_ids == token):
            row[token] -= frequency * count + presence
    return row


@pytest.mark.parametrize("dtype", [*DTYPES, np.float64])
@given(
    seed=SEEDS,
    vocabulary=st.sampled_from([1, 7, 4096, 4097, 9000]),
    lengths=st.tuples(*[st.sampled_from([0, 1, 20, 700])] * 3),
    in_place=st.booleans(),
)
def test_penalties(device, dtype, seed, vocabulary, lengths, in_place):
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((3, vocabulary)).astype(dtype)
    ids = [rng.integers(-2, vocabulary + 2, (3, length)) for length in lengths]
    values = [*ids, rng.standard_normal((3, lengths[2])), *rng.uniform(0.5, 2, (3, 3))]
    names = [
        "output_ids",
        "prompt_ids",
        "bias_ids",
        "bias_values",
        "repetition",
        "frequency",
        "presence",
    ]
    logits, arguments = device.array(rows), dict(zip(names, map(device.array, values), strict=True))
    found = apply_penalties(logits, **arguments, out=logits if in_place else None)
    assert found.dtype == (dtype if in_place or dtype == np.float64 else np.float32)
    assert (found is logits) == in_place
    expected = [penalized(*each) for each in zip(rows, *values, strict=True)]
    tolerance = 2.0**-8 if rows.itemsize == 2 else 1e-6
    assert_allclose(np.float64(device.numpy(found)), expected, tolerance, 1e-4)
    if not in_place:
        assert device.numpy(logits).tobytes() == rows.tobytes()


def test_the_steps_come_in_order(device):
    logits = device.array([[4, -1, 4, -INF, np.nan, 4]], np.float32)
    settings = {"repetition": 2, "frequency": 0.25, "presence": 1}
    biases = {"bias_ids": [[1, 5, 2, 1]], "bias_values": [[2, -INF, 0, 3]]}
    found = apply_penalties(logits, [[0, 0, 1, 3, 4, -1]], [[0, 2, 2]], **settings, **biases)
    assert_array_equal(device.numpy(found), [[0.5, 0.75, 2, -INF, np.nan, -INF]])


def test_a_repetition_that_is_not_positive_is_off_in_an_array(device):
    found = apply_penalties(device.xp.ones((3, 1)), [[0]] * 3, repetition=[0, -1, np.nan])
    assert found.tolist() == [[1]] * 3


def test_an_out_that_overlaps_the_logits(device):
    whole = device.xp.arange(5, dtype=np.float32)
    apply_penalties(whole[:4], [1], presence=10, out=whole[1:])
    assert whole.tolist() == [0, 0, -9, 2, 3]


@pytest.mark.parametrize(
    ("error", "name", "arguments"),
    [
        (ValueError, "repetition", {"repetition": 0}),
        (ValueError, "frequency", {"frequency": INF}),
        (ValueError, "presence", {"presence": [1.0]}),
        (ValueError, "prompt_ids", {"prompt_ids": [0, 1]}),
        (TypeError, "prompt_ids", {"prompt_ids": [[0.5], [1.5]]}),
        (ValueError, "bias_values", {"bias_ids": [[0], [0]]}),
        (ValueError, "bias_values", {"bias_ids": [[0], [0]], "bias_values": [[1, 1], [1, 1]]}),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(device, error, name, arguments):
    logits = device.xp.ones((2, 3), np.float32)
    with pytest.raises(error, match=f"^{name} "):
        apply_penalties(logits, [[0], [0]], **{"presence": 1, **arguments}, out=logits)
    assert logits.tolist() == [[1] * 3] * 2
