"""What the cache keeps, what it counts and how large it is."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from tests.cache import reference

pytestmark = pytest.mark.kernels


def numbered(device, rows, **options):
    """A cache of one table whose row r holds r."""
    table = nk.EmbeddingTable.from_float(np.arange(rows, dtype=np.float32)[:, None], "fp32")
    return nk.EmbeddingCache([table], device=device.name, **options)


def counts(cache):
    stats = cache.stats()
    return stats.hits, stats.misses, stats.rows_fetched


@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 79), max_size=60)), max_size=25))
def test_one_set_behaves_as_a_plain_lru(device, calls):
    cache, model = numbered(device, 80, load_factor=0), reference.OneSetLru()
    for is_lookup, keys in calls:
        model.request(keys, counts=is_lookup)
        if is_lookup:
            assert cache.lookup(keys, [0, len(keys)]).tolist() == [[sum(keys)]]
        else:
            cache.prefetch(keys, [0, len(keys)])
        assert counts(cache) == (model.hits, model.misses, model.rows_fetched)


def test_more_misses_than_ways(device):
    cache, keys = (
        numbered(device, 5000, load_factor=0),
        np.random.default_rng(0).permutation(20_000) % 5000,
    )
    assert cache.lookup(device.array(keys), range(20_001)).ravel().tolist() == keys.tolist()
    cache.lookup(range(32), [0, 32])
    assert counts(cache) == (32, 20_000, 32)


def test_a_later_prefetch_cannot_spoil_an_earlier_batch(device):
    cache = numbered(device, 64, load_factor=0)
    cache.prefetch(range(32), [0, 32])
    cache.prefetch(range(32, 64), [0, 32])
    assert [cache.lookup(range(start, start + 32), [0, 32]).item() for start in (0, 32)] == [
        496,
        1520,
    ]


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


def test_a_resident_table_neither_hits_nor_misses(device):
    cache = numbered(device, 1000, placement="device")
    assert cache.lookup(range(1000), [0, 1000]).item() == 499_500
    assert counts(cache) == (0, 0, 0) and cache.nbytes == 0


def test_both_devices_keep_the_same_rows(cuda):
    table = nk.EmbeddingTable.from_float(np.zeros((50_000, 4)), "int8")
    on_cpu, on_gpu = (
        nk.EmbeddingCache([table], device=name, load_factor=0.05) for name in ("cpu", "cuda")
    )
    for keys in np.random.default_rng(0).zipf(1.05, (30, 4000)) % 50_000:
        on_cpu.lookup(keys, [0, 4000])
        on_gpu.lookup(cuda.array(keys), [0, 4000])
        assert on_cpu.stats() == on_gpu.stats()


def test_sizes_are_known_in_advance(device):
    set_bytes = 32 * (16 + 8)
    assert (
        numbered(device, 1000).nbytes
        == nk.EmbeddingCache.estimate_nbytes([(1000, 1, "fp32")])
        == 7 * set_bytes
    )
    assert numbered(device, 1000, capacity_bytes=3 * set_bytes - 1).nbytes == 2 * set_bytes
    assert (
        nk.EmbeddingCache.estimate_nbytes([(10**6, 128, "int8")] * 50) == 1_440_000_000 + 80_000_000
    )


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
