import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from numbakern.sampling import Penalties, apply_penalties, sample_with_log_probs
from tests.sampling.reference import penalized
from tests.sampling.rows import DTYPES, SEEDS

pytestmark = pytest.mark.kernels
INF = np.inf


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


@pytest.mark.parametrize("frequency", [0, 0.25])
@pytest.mark.parametrize(
    ("vocabulary", "width"),
    [(50, 400), (128_512, 16), (128_512, 9000), (8_000_000, 300)],  # the last outgrows a block
)
def test_ids_beyond_a_length_do_not_count(device, vocabulary, width, frequency):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((4, vocabulary), np.float32)
    ids = rng.integers(vocabulary, size=(2, 4, width), dtype=np.int32)
    ids[:, 0] %= min(vocabulary, 7000)  # crowded into one block's part
    ids[:, 1, ::2] = ids[0, 1, 1]
    lengths = np.int32([[width + 5, width - 3, -1, 0], [width, 5, 3, 0]])
    settings = {"repetition": 1.5, "frequency": frequency, "presence": 0.5}
    arrays = {
        "output_lengths": device.array(lengths[0]),
        "prompt_lengths": device.array(lengths[1]),
    }
    found = device.numpy(
        apply_penalties(device.array(rows), *device.array(ids), **arrays, **settings)
    )
    for at, row in enumerate(rows):
        lists = [ids[kind, at, : max(lengths[kind, at], 0)] for kind in (0, 1)]
        assert_allclose(found[at], penalized(row, *lists, [], [], **settings), 1e-6, 1e-6)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_lists_of_a_hundred_ids_for_each_thread(device, dtype):
    rng = np.random.default_rng(0)
    row, ids = rng.standard_normal(30_000, "f4"), rng.integers(-9, 30_009, (2, 50_001), dtype)
    biases = rng.integers(-8, 8, ids.shape[1]).astype(np.float32)
    keywords = {"bias_ids": device.array(ids[1]), "bias_values": device.array(biases)}
    found = apply_penalties(device.array(row), device.array(ids[0]), frequency=0.5, **keywords)
    assert_allclose(
        device.numpy(found), penalized(row, ids[0], [], ids[1], biases, 1, 0.5, 0), 0, 1e-5
    )


@pytest.mark.parametrize(
    ("vocabulary", "width"), [(128_512, 12_000), (300_001, 40_000), (2000, 170_000)]
)
def test_long_lists_whether_spread_out_or_crowded(device, vocabulary, width):
    """On a GPU, the second row outgrows a block's memory, and the longest rows' ids are sorted."""
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((4, vocabulary), np.float32)
    ids = rng.integers(-5, vocabulary + 5, (3, 4, width))
    ids[:, 1] = vocabulary - 1 - ids[:, 1] % 9000
    ids[:, 2, ::2], ids[:, 3] = 7, ids[:, 3] + (1 << 32)
    biases = np.float32(rng.integers(-8, 9, (4, width)) / 16)
    settings = {"repetition": 1.5, "frequency": 2.0**-10, "presence": 0.5}
    logits, (generated, prompted, biased) = device.array(rows), device.array(ids)
    keywords = {"bias_ids": biased, "bias_values": device.array(biases), **settings}
    found = apply_penalties(logits, generated, prompted, **keywords)
    expected = [penalized(*each, **settings) for each in zip(rows, *ids, biases, strict=True)]
    assert_allclose(device.numpy(found), expected, 1e-6, 1e-5)

    penalties, listing = Penalties(generated, prompted, **keywords), {"filtered": True, "seed": 0}
    patched = sample_with_log_probs(logits, 1000, penalties=penalties, **listing)
    for ours, plain in zip(patched, sample_with_log_probs(found, 1000, **listing), strict=True):
        assert_array_equal(device.numpy(ours), device.numpy(plain))


@pytest.mark.parametrize("width", [1, 63, 64])
def test_padding_changes_no_bit(device, width):
    """On a GPU, the unpadded lists have a kernel of their own."""
    rng = np.random.default_rng(0)
    rows, ids = rng.standard_normal((5, 40), np.float32), rng.integers(-1, 41, (2, 5, width))
    settings = {"repetition": 1.3, "frequency": 0.1, "presence": 0.7}
    short, padded = (
        device.numpy(apply_penalties(device.array(rows), *device.array(lists), **settings))
        for lists in (ids, np.pad(ids, [(0, 0), (0, 0), (0, 200)], constant_values=-1))
    )
    assert_array_equal(short, padded)
    expected = [penalized(*each, [], [], **settings) for each in zip(rows, *ids, strict=True)]
    assert_allclose(short, expected, 1e-6, 1e-6)


def test_repeated_biases_add_up_whatever_their_size(device):
    lists = [
        [INF, 1],
        [INF, -INF],
        [-INF, -INF],
        [np.nan, 1],
        [1e30, 3e30],
        [1e-30, 2e-30],
        [3, -3],
    ]
    ids = [[token for token, some in enumerate(lists) for _ in some] + [7] * 3000]
    values = [[value for some in lists for value in some] + [0.25] * 3000]
    found = apply_penalties(
        device.xp.zeros((1, 8), np.float32), None, bias_ids=ids, bias_values=values
    )
    assert_allclose(device.numpy(found), [[INF, np.nan, -INF, np.nan, 4e30, 3e-30, 0, 750]], 1e-6)


def test_an_out_that_overlaps_the_logits(device):
    whole = device.xp.arange(5, dtype=np.float32)
    apply_penalties(whole[:4], [1], presence=10, out=whole[1:])
    assert whole.tolist() == [0, 0, -9, 2, 3]


@pytest.mark.parametrize(
    ("error", "name", "arguments"),
    [
        (ValueError, "repetition", {"repetition": 0}),
        (ValueError, "frequency", {"frequency": INF}),
        (ValueError, "presence", {"presence": [1.0] * 3}),
        (ValueError, "prompt_ids", {"prompt_ids": [0, 1]}),
        (ValueError, "prompt_ids", {"prompt_lengths": 1}),
        (ValueError, "output_lengths", {"output_lengths": -1}),
        (TypeError, "output_lengths", {"output_lengths": [0.5, 1]}),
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
