"""Pruning maps, and carrying a cache's rows over to another."""

import pickle

import numpy as np
import pytest

import numbakern as nk
from tests.cache import reference
from tests.cache.caches import numbered, numbered_table, tens

pytestmark = pytest.mark.kernels
policies = pytest.mark.parametrize("policy", ["lru", "lfu"])
PRUNING = [2, -1, 0, -1, 1]


@pytest.mark.parametrize("placement", ["cache", "device"])
def test_a_pruned_index_adds_nothing_but_counts_in_a_mean(device, placement):
    remapping = device.array(PRUNING, np.int32)
    cache = tens(device, dim=1, placement=placement, index_remapping=[remapping])
    remapping[:] = 10**9  # the cache has its own
    for some in (cache, pickle.loads(pickle.dumps(cache))):
        assert some.lookup([0, 1, 4], [0, 3]).tolist() == [[110]]
        assert some.lookup([0, 1, 4, -1], [0, 4], mode="mean").tolist() == [[27.5]]
        assert some.lookup([3, 2], [0, 2], mode="none").tolist() == [[0], [1]]
        assert some.stats().bad_inputs == 0


def test_features_of_pruned_and_whole_tables(device):
    rng, features = np.random.default_rng(0), [1, 0, 2, 1]
    tables = [numbered_table(rows, 3) for rows in (900, 50, 2000)]
    maps = [None, rng.integers(-1, 50, 900), rng.integers(-1, 2000, 900)]
    cache = nk.EmbeddingCache(
        tables, device=device.name, feature_table_map=features, index_remapping=maps
    )
    values = [
        table.to_float() if rows is None else table.to_float()[rows] * (rows >= 0)[:, None]
        for table, rows in zip(tables, maps, strict=True)
    ]
    for batch in (1, 70, 3, 20):
        offsets = np.append(0, rng.integers(0, 20, 4 * batch).cumsum())
        indices = rng.integers(-1, 900, offsets[-1])
        found = cache.lookup(device.array(indices), device.array(offsets))
        expected = reference.pool([values[number] for number in features], indices, offsets)
        assert found.tolist() == expected.tolist()


def test_indices_are_checked_against_the_map_s_length(device):
    with pytest.raises(IndexError, match=r"indices\[1\] is 5; .* which has 5 before pruning"):
        tens(device, index_remapping=[PRUNING]).lookup([4, 5], [0, 2])
    cache = tens(device, dim=1, index_remapping=[[1]], on_bad_input="skip")
    assert cache.lookup([0, 1, 2], [0, 3]).tolist() == [[10]] and cache.stats().bad_inputs == 2


def test_other_methods_name_stored_rows(device):
    cache = tens(device, dim=1, index_remapping=[PRUNING])
    cache.prefetch([0, 1], [0, 2])
    cache.warm([[1]])
    assert cache.hot_rows()[0].tolist() == [1, 2]
    cache.update(0, [2], [[7]])
    assert cache.lookup([0], [0, 1]).tolist() == [[7]]


@pytest.mark.parametrize(
    ("lists", "error", "message"),
    [
        ([[0, 3]], (ValueError, IndexError), r"\[0\]\[1\] is 3; .*a row of table 0, which has 3"),
        ([[0, -2]], (ValueError, IndexError), r"\[0\]\[1\] is -2"),
        ([[0], [0]], ValueError, "has 2 entries; expected one for each of 1 tables"),
        ([[[0]]], ValueError, "expected a 1-D array"),
        ([[0.5]], TypeError, "expected integers"),
        (7, TypeError, "expected a list of an array, or None, for each table"),
    ],
)
def test_bad_lists_are_refused(device, lists, error, message):
    with pytest.raises(error, match=f"index_remapping.*{message}"):
        tens(device, index_remapping=lists)
    cache = tens(device)
    with pytest.raises(error, match=f"rows.*{message}"):
        cache.warm(lists)
    assert cache.stats().rows_fetched == 0


@policies
def test_a_warmed_cache_holds_what_the_old_one_did(device, policy):
    tables = [numbered_table(rows) for rows in (3000, 7, 0, 5000)]
    options = {"placement": ["cache", "device", "cache", "cache"], "policy": policy}
    old, new = (
        nk.EmbeddingCache(tables, device=device.name, feature_table_map=[3, 1, 0, 2, 0], **options)
        for _ in range(2)
    )
    assert [rows.tolist() for rows in old.hot_rows()] == [[]] * 4
    for indices in np.random.default_rng(0).integers(0, 3000, (4, 900)):
        old.prefetch(device.array(indices), [0, 400, 400, 700, 700, 900])
    hot = old.hot_rows()
    new.warm([device.array(hot[0]), [6], None, hot[3]])
    assert [sorted(rows) for rows in new.hot_rows()] == [sorted(rows) for rows in hot]
    count, before = sum(map(len, hot)), old.stats()
    assert count > 1500 and new.stats() == nk.cache.CacheStats(0, 0, count, 0)
    request = device.array(np.append(hot[3], hot[0])), [0, *[len(hot[3])] * 2, *[count] * 3]
    assert new.lookup(*request).tolist() == old.lookup(*request).tolist()
    assert new.stats().hits == old.stats().hits - before.hits == count


@pytest.mark.parametrize(("policy", "order"), [("lru", [9, 3, 5, 7]), ("lfu", [5, 9, 3, 7])])
def test_the_hottest_rows_come_first(device, policy, order):
    cache = numbered(device, 1000, policy=policy)
    for keys in ([7, 5, 5, 5], [5, 3], [9]):
        cache.prefetch(keys, [0, len(keys)])
    assert cache.hot_rows()[0].tolist() == order


@policies
def test_a_smaller_cache_keeps_the_early_rows(device, policy):
    cache, rows = numbered(device, 1000, load_factor=0, policy=policy), range(999, 871, -1)
    cache.warm([rows])
    assert set(cache.hot_rows()[0].tolist()) == set(rows[:32])


def test_warming_fetches_only_rows_that_stay(device):
    cache = numbered(device, 10_000, load_factor=0.05)
    cache.warm([np.random.default_rng(0).integers(0, 10_000, 9000)])
    assert cache.stats().rows_fetched == len(cache.hot_rows()[0]) == 512


def test_a_cache_without_cached_tables_has_no_hot_rows(device):
    cache = tens(device, placement="device")
    cache.warm([[1]])
    assert [rows.tolist() for rows in cache.hot_rows()] == [[]]
