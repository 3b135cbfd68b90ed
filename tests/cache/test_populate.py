"""What the cache keeps, what it counts and how large it is."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from tests.cache import reference
from tests.cache.caches import numbered

pytestmark = pytest.mark.kernels
policies = pytest.mark.parametrize("policy", ["lru", "lfu"])


def counts(cache):
    stats = cache.stats()
    return stats.hits, stats.misses, stats.rows_fetched


@policies
@given(
    seed=st.integers(0, 1000), skew=st.sampled_from([1.01, 1.3]), longest=st.sampled_from([9, 150])
)
def test_one_set_behaves_as_a_plain_model(device, policy, seed, skew, longest):
    rng, model = np.random.default_rng(seed), reference.ONE_SET[policy]()
    cache = numbered(device, 300, load_factor=0, policy=policy)
    calls = [
        (rng.random() < 0.8, (rng.zipf(skew, rng.integers(longest)) * 7 % 300).tolist())
        for _ in range(25)
    ]
    for is_lookup, keys in calls:
        model.request(keys, counts=is_lookup)
        if is_lookup:
            assert cache.lookup(keys, [0, len(keys)]).tolist() == [[sum(keys)]]
        else:
            cache.prefetch(keys, [0, len(keys)])
        assert counts(cache) == (model.hits, model.misses, model.rows_fetched)


@policies
def test_a_crowded_set_admits_what_the_model_does(device, policy):
    """A GPU first thins out a set's misses, if they are over 256."""
    rng, model = np.random.default_rng(0), reference.ONE_SET[policy]()
    cache = numbered(device, 5000, load_factor=0, policy=policy)
    for distinct in (256, 257, 258, 2000, 20, 900, 900):
        keys = rng.choice(5000, distinct, replace=False)
        keys = np.append(keys, keys[rng.zipf(1.3, 500) % distinct]).tolist()
        model.request(keys)
        assert cache.lookup(keys, [0, len(keys)]).tolist() == [[sum(keys)]]
        assert set(cache.hot_rows()[0].tolist()) == set(model.keys)


def test_more_misses_than_ways(device):
    cache, keys = (
        numbered(device, 5000, load_factor=0),
        np.random.default_rng(0).permutation(20_000) % 5000,
    )
    assert cache.lookup(device.array(keys), range(20_001)).ravel().tolist() == keys.tolist()
    cache.lookup(range(32), [0, 32])
    assert counts(cache) == (32, 20_000, 32)


def test_lfu_keeps_popular_rows_through_a_scan(device):
    hits = {}
    for policy in ("lru", "lfu"):
        cache = numbered(device, 400, load_factor=0, policy=policy)
        for _ in range(20):
            cache.prefetch(range(24), [0, 24])
        for start in range(100, 400, 50):
            cache.prefetch(range(start, start + 50), [0, 50])
        cache.lookup(range(24), [0, 24])
        hits[policy] = cache.stats().hits
    assert hits == {"lru": 0, "lfu": 24}


def test_lfu_follows_a_change_in_popularity(device):
    cache = numbered(device, 64, load_factor=0, policy="lfu")
    cache.prefetch(device.array(np.arange(64_000) % 32), [0, 64_000])
    for _ in range(30):  # without aging, it would take 2,000
        cache.prefetch(range(32, 64), [0, 32])
    cache.lookup(range(32, 64), [0, 32])
    assert cache.stats().hits == 32


def test_a_cache_as_large_as_its_table_keeps_every_row(device):
    cache = numbered(device, 1001, load_factor=1)
    for _ in range(2):
        cache.lookup(range(1001), [0, 1001])
    assert counts(cache) == (1001, 1001, 1001) and cache.stats().hit_rate == 0.5
    cache.reset()
    assert counts(cache) == (0, 0, 0) and cache.stats().hit_rate == 0
    cache.lookup([5], [0, 1])
    assert counts(cache) == (0, 1, 1)


def test_keys_a_whole_number_of_sets_apart_spread_out(device):
    cache, keys = numbered(device, 64_000, load_factor=0.05), range(0, 64_000, 100)  # 100 sets
    cache.prefetch(keys, [0, len(keys)])
    assert counts(cache) == (0, 0, len(keys))


@policies
def test_both_devices_keep_the_same_rows(cuda, policy):
    table = nk.EmbeddingTable.from_float(np.zeros((50_000, 4)), "int8")
    on_cpu, on_gpu = (
        nk.EmbeddingCache([table], device=name, load_factor=0.05, policy=policy)
        for name in ("cpu", "cuda")
    )
    for keys in np.random.default_rng(0).zipf(1.05, (30, 4000)) % 50_000:
        on_cpu.lookup(keys, [0, 4000])
        on_gpu.lookup(cuda.array(keys), [0, 4000])
        assert on_cpu.stats() == on_gpu.stats()


@pytest.mark.parametrize(("policy", "set_bytes"), [("lru", 32 * 24), ("lfu", 32 * 32 + 4)])
def test_a_load_factor_or_a_capacity_gives_whole_sets(policy, set_bytes):
    def nbytes(**options):
        return nk.EmbeddingCache.estimate_nbytes([(1000, 1, "fp32")], policy=policy, **options)

    assert nbytes() == 7 * set_bytes
    assert nbytes(capacity_bytes=3 * set_bytes - 1) == 2 * set_bytes


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (ValueError, "capacity_bytes", 100),
        (ValueError, "load_factor", float("nan")),
        (ValueError, "policy", "fifo"),
        (ValueError, "placement", ["cache", "cache"]),
        (ValueError, "feature_table_map", [0, 1]),
        (ValueError, "on_bad_input", "ignore"),
        (ValueError, "device", "gpu"),
        (TypeError, "load_factor", "half"),
    ],
)
def test_bad_options_are_named(error, name, value):
    table = nk.EmbeddingTable.from_float(np.zeros((3, 4)), "int8")
    with pytest.raises(error, match=name):
        nk.EmbeddingCache([table], **{name: value})
