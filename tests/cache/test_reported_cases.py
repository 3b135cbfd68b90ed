"""Failures that users of other embedding libraries reported."""

import pytest

import numbakern as nk
from tests.cache.caches import numbered, tens
from tests.cache.reference import ROW_TYPES

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("placement", ["cache", "device"])
@pytest.mark.parametrize("dim", [1, 3, 5])
def test_narrow_tables_are_served(device, dim, placement):
    cache = tens(device, dim=dim, placement=placement)
    assert cache.lookup([1, 2], [0, 2]).tolist() == [[110] * dim]


def test_no_pooling_gives_a_row_for_each_index(device):
    rows = tens(device).lookup([1, 2, 0], [0, 2, 3], mode="none")
    assert rows.tolist() == [[10] * 4, [100] * 4, [1] * 4]


def test_bad_offsets_have_one_answer(device):
    request = [0, 1, 2], [0, 2, 1, 2]
    with pytest.raises(ValueError, match=r"offsets\[2\] is 1"):
        tens(device).lookup(*request)
    assert tens(device, dim=1, on_bad_input="skip").lookup(*request).tolist() == [[11], [0], [100]]


def test_empty_bags_and_batches(device):
    cache = tens(device, dim=1)
    assert cache.lookup([1, 2], [0, 0, 2, 2], mode="mean").tolist() == [[0], [55], [0]]
    assert cache.lookup([], [0, 0, 0]).tolist() == [[0], [0]]
    assert cache.lookup([], [0]).shape == (0, 1)


@pytest.mark.parametrize("row_type", ROW_TYPES)
def test_a_pruned_index_adds_nothing_but_counts_in_a_mean(device, row_type):
    cache = tens(device, row_type)
    assert cache.lookup([1, -1, 0, 0], [0, 3, 4]).tolist() == [[11] * 4, [1] * 4]
    assert cache.lookup([1, -1, 0], [0, 3], mode="mean").tolist() == [pytest.approx([11 / 3] * 4)]
    assert cache.lookup([1, -1], [0, 2], mode="none").tolist() == [[10] * 4, [0] * 4]


def test_an_update_reaches_the_cache_and_outlasts_an_eviction(device):
    cache = numbered(device, 64, load_factor=0)
    assert cache.lookup([1], [0, 1]).item() == 1
    cache.update(0, [1], [[20]])
    assert cache.lookup([1], [0, 1]).item() == 20 and cache.stats().hits == 1
    cache.prefetch(range(32, 64), [0, 32])
    assert cache.lookup([1], [0, 1]).item() == 20 and cache.stats().hits == 1


@pytest.mark.parametrize("policy", ["lru", "lfu"])
def test_a_later_prefetch_cannot_spoil_an_earlier_batch(device, policy):
    cache, batches = numbered(device, 64, load_factor=0, policy=policy), (range(32), range(32, 64))
    for batch in batches:
        cache.prefetch(batch, [0, 32])
    assert [cache.lookup(batch, [0, 32]).item() for batch in batches] == [496, 1520]


def test_a_resident_table_starts_warm(device):
    cache = numbered(device, 1000, placement="device")
    assert cache.lookup(range(1000), [0, 1000]).item() == 499_500
    assert cache.stats() == nk.cache.CacheStats(0, 0, 0, 0) and cache.nbytes == 0


@pytest.mark.parametrize(
    ("policy", "fbgemm_metadata"), [("lru", 360_000_000), ("lfu", 680_000_008)]
)
def test_memory_is_known_in_advance(device, policy, fbgemm_metadata):
    cache = numbered(device, 1000, policy=policy)
    estimate = nk.EmbeddingCache.estimate_nbytes
    arrays = cache._storage._rows, *cache._storage._metadata.values()
    assert cache.nbytes == estimate([(1000, 1, "fp32")], policy=policy)
    assert cache.nbytes == sum(array.nbytes for array in arrays)
    metadata = estimate([(10**6, 128, "int8")] * 50, policy=policy) - 1_440_000_000
    assert 0 < metadata <= fbgemm_metadata / 2
