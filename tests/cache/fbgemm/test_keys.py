"""`linearize_cache_indices` and `get_unique_indices`."""

import bisect

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from numbakern.cache import get_unique_indices, linearize_cache_indices

pytestmark = pytest.mark.kernels
INTEGERS = st.sampled_from([np.int32, np.int64])


def test_known_keys(device):
    indices = device.array([2, -1, 8, 1, 0, 7])
    keys = linearize_cache_indices([0, -1, 3, 0, 5], indices, [0, 2, 3, 4, 6])
    assert keys.dtype == np.int64 and keys.tolist() == [2, 5, 5, 4, 0, 7]


@given(
    features=st.integers(1, 9) | st.sampled_from([256, 257]),  # the most in shared memory
    batch=st.integers(0, 4),
    count=st.sampled_from([0, 7, 1024, 5000]),
    is_sorted=st.booleans(),
    has_own_batches=st.booleans(),
    base=st.sampled_from([0, 100]),
    dtype=INTEGERS,
    seed=st.integers(0, 1000),
)
def test_positions_go_to_features_by_bisection(
    device, features, batch, count, is_sorted, has_own_batches, base, dtype, seed
):
    rng = np.random.default_rng(seed)
    cumsum = np.append(rng.choice([-1, 0, 50, 2**40], features), 2**41)
    indices, offsets = (
        rng.integers(-2, 50, count),
        rng.integers(-5, count + 5, features * batch + 1),
    )
    offsets = np.sort(offsets) if is_sorted else offsets
    first_bags, options = np.arange(features + 1) * batch, {}
    if has_own_batches:
        first_bags = np.sort(rng.integers(-2, len(offsets) + 2, features + 1))
        options = {"B_offsets": device.array(first_bags, dtype), "max_B": batch}
    boundaries = offsets[first_bags[1:-1].clip(0, len(offsets) - 1)].tolist()
    firsts = cumsum[[bisect.bisect_right(boundaries, at + base) for at in range(count)]]
    keys = linearize_cache_indices(
        device.array(cumsum),
        device.array(indices, dtype),
        device.array(offsets, dtype),
        indices_base_offset=base,
        **options,
    )
    assert keys.tolist() == np.where((firsts < 0) | (indices < 0), 2**41, firsts + indices).tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 3, 6], [1], [0, 1]), "offsets has 2 entries; expected features"),
        (([0], [1], [0, 1]), "cache_hash_size_cumsum has 1 entries"),
        (([0, 3], [1], []), "offsets has 0 entries"),
        (([0, 3], [1], [0, 1], [0, 1]), "max_B is -1"),
        (([0, 3], [1], [0, 1], [0], 1), "B_offsets has 1 entries; expected 2"),
    ],
)
def test_bad_bags_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        linearize_cache_indices(*arguments)


def test_known_unique_keys(device):
    unique, length, counts = get_unique_indices(device.array([5, 3, 5, 20, 3, 5]), 20, True)
    assert (unique[:3].tolist(), length.tolist(), counts[:3].tolist()) == (
        [3, 5, 20],
        [3],
        [2, 3, 1],
    )
    assert length.dtype == counts.dtype == np.int32


@given(
    count=st.sampled_from([0, 1, 33, 512, 513, 40_000]),
    largest=st.sampled_from([0, 1, 600, 1_000_000, 50_000_000, 2**63 - 1]),  # to a bitmap or not
    is_skewed=st.booleans(),
    compute_count=st.booleans(),
    dtype=INTEGERS,
    seed=st.integers(0, 1000),
)
def test_unique_keys_match_numpy(device, count, largest, is_skewed, compute_count, dtype, seed):
    rng, top = np.random.default_rng(seed), min(largest, np.iinfo(dtype).max)
    keys = rng.integers(-1, min(top + 2, np.iinfo(dtype).max), count, dtype, endpoint=True)
    keys = keys[rng.zipf(1.3, count) % max(count, 1)] if is_skewed else keys
    expected, times = np.unique(np.where(keys < 0, top, keys.clip(0, top)), return_counts=True)
    on_device = device.array(keys)
    unique, length, counts = get_unique_indices(on_device, largest, compute_count)
    assert unique.dtype == dtype and unique.shape == keys.shape
    assert unique[: length.item()].tolist() == expected.tolist()
    assert counts[: length.item()].tolist() == times.tolist() if compute_count else counts is None
    assert on_device.tolist() == keys.tolist()
