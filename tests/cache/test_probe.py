"""How a lookup refuses or repairs bad indices and offsets."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from tests.cache import reference
from tests.cache.caches import tens

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(
    ("indices", "offsets", "error", "message"),
    [
        ([0, 3, 9], [0, 3], IndexError, r"indices\[1\] is 3; .* table 0, which has 3"),
        ([0, -2], [0, 2], IndexError, r"indices\[1\] is -2"),
        ([0, 2**40], [0, 2], IndexError, r"indices\[1\] is 1099511627776"),
        ([2**64 - 1], [0, 1], ValueError, "indices holds too large a number"),  # not -1
        ([0, 1, 2], [0, 2, 1, 3], ValueError, r"offsets\[2\] is 1"),
        ([0, 1, 2], [0, 2], ValueError, r"offsets\[1\] is 2"),
        ([0, 1, 2], [1, 3], ValueError, r"offsets\[0\] is 1"),
        ([0, 1, 2], [0], ValueError, r"offsets\[0\] is 0"),
        ([0], [], ValueError, "offsets has 0 entries"),
        ([[0]], [0, 1], ValueError, "indices has shape"),
        ([0.5], [0, 1], TypeError, "indices is a list of float64"),
    ],
)
def test_a_bad_request_raises_and_changes_nothing(device, indices, offsets, error, message):
    cache = tens(device)
    for call in (cache.lookup, cache.prefetch):
        with pytest.raises(error, match=message):
            call(indices, offsets)
    assert cache.stats() == nk.cache.CacheStats(0, 0, 0, 0)
    assert cache.lookup([0], [0, 1]).tolist() == [[1] * 4] and cache.stats().misses == 1


@pytest.mark.parametrize("placement", ["cache", "device"])
def test_skipping_repairs_a_request_and_counts_its_faults(device, placement):
    cache = tens(device, dim=1, on_bad_input="skip", placement=placement)
    assert cache.lookup([0, 1, 2], [0, 2, 1, 2]).tolist() == [[11], [0], [100]]
    assert cache.stats().bad_inputs == 2
    assert cache.lookup([3, 1, -7], [0, 3]).tolist() == [[10]]
    assert cache.stats().bad_inputs == 4
    assert cache.lookup([9, 1, 2], [1, 3], mode="none").tolist() == [[0], [10], [100]]
    assert cache.stats().bad_inputs == 5


@given(seed=st.integers(0, 1000), bags=st.sampled_from([2, 10, 3000, 17_000]))
def test_wild_offsets_act_as_their_running_maximum(device, seed, bags):
    rng, table = (
        np.random.default_rng(seed),
        nk.EmbeddingTable.from_float(np.float32([[1], [10]]), "fp32"),
    )
    cache = nk.EmbeddingCache(
        [table], device=device.name, feature_table_map=[0, 0], on_bad_input="skip"
    )
    indices, offsets = (
        rng.integers(0, 2, 500),
        np.linspace(0, 500, bags + 1).astype(int) + rng.integers(-60, 60, bags + 1),
    )
    repaired = np.maximum.accumulate(np.append(offsets[:-1].clip(0, 500), 500))
    expected = reference.pool([table.to_float()] * 2, indices, repaired)
    for some in (offsets, repaired):
        assert cache.lookup(device.array(indices), device.array(some)).tolist() == expected.tolist()
