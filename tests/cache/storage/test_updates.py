"""Updates reach every copy of a row, whatever else is going on."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import numbakern as nk
from tests.cache import reference
from tests.cache.caches import numbered, numbered_table, tens

pytestmark = pytest.mark.kernels
ROWS, DIM = 40, 6
BAGS = st.lists(st.lists(st.integers(-1, ROWS - 1), max_size=25), min_size=3, max_size=3)


@pytest.mark.parametrize("policy", ["lru", "lfu"])
def test_any_calls_match_a_plain_model(device, policy):
    class Machine(RuleBasedStateMachine):
        """Two cached tables share one set, and a third is resident."""

        @initialize(
            row_types=st.lists(st.sampled_from(reference.ROW_TYPES), min_size=3, max_size=3)
        )
        def start(self, row_types):
            self.rng = np.random.default_rng(0)
            self.tables = [self.random_rows(ROWS, row_type) for row_type in row_types]
            self.values = [reference.decode(table) for table in self.tables]
            placement = ["cache", "cache", "device"]
            self.cache = nk.EmbeddingCache(
                self.tables, device=device.name, policy=policy, load_factor=0, placement=placement
            )
            self.model = reference.ONE_SET[policy]()

        def random_rows(self, count, row_type):
            self.drawn = self.rng.standard_normal((count, DIM))
            return nk.EmbeddingTable.from_float(self.drawn, row_type)

        def request(self, bags, counts):
            keys = [table * ROWS + row for table in (0, 1) for row in bags[table] if row >= 0]
            self.model.request(keys, counts)
            indices = np.array([row for bag in bags for row in bag], np.int64)
            return indices, np.cumsum([0, *map(len, bags)])

        @rule(bags=BAGS, mode=st.sampled_from(["sum", "mean", "none"]))
        def lookup(self, bags, mode):
            request = self.request(bags, counts=True)
            found = device.numpy(self.cache.lookup(*map(device.array, request), mode=mode))
            np.testing.assert_allclose(
                found, reference.pool(self.values, *request, mode), atol=1e-4
            )

        @rule(bags=BAGS)
        def prefetch(self, bags):
            self.cache.prefetch(*map(device.array, self.request(bags, counts=False)))

        @rule(number=st.integers(0, 2), rows=st.lists(st.integers(0, ROWS - 1), max_size=20))
        def update(self, number, rows):
            encoded = self.random_rows(len(rows), self.tables[number].row_type)
            self.cache.update(number, device.array(rows, np.int32), device.array(self.drawn))
            for row, values in zip(rows, reference.decode(encoded), strict=True):
                self.values[number][row] = values
            assert (reference.decode(self.tables[number]) == self.values[number]).all()

        @rule()
        def reset(self):
            self.cache.reset()
            self.model = reference.ONE_SET[policy]()

        @invariant()
        def the_counts_agree(self):
            model = self.model
            expected = nk.cache.CacheStats(model.hits, model.misses, model.rows_fetched, 0)
            assert self.cache.stats() == expected

    examples = min(25, settings().max_examples)
    run_state_machine_as_test(Machine, settings=settings(max_examples=examples))


@pytest.mark.parametrize("rows", [100, 100_000], ids=["copied", "pinned in place"])
def test_an_update_reaches_every_cache_of_the_table(device, rows):
    table = numbered_table(rows)
    caches = [
        nk.EmbeddingCache([table, table], device=name, placement=placement)
        for name in ("cpu", device.name)
        for placement in ("cache", ["device", "cache"])
    ]
    request = [5, 6, 5, 7], [0, 2, 4]
    assert [cache.lookup(*request).tolist() for cache in caches] == [[[11, 12]]] * 4
    caches[-1].update(0, [5, 7, 5, 9], [[1], [70], [50], [90]])
    assert [cache.lookup(*request).tolist() for cache in caches] == [[[56, 120]]] * 4
    assert [cache.lookup([9, 9], [0, 1, 2]).tolist() for cache in caches] == [[[90, 90]]] * 4


@pytest.mark.parametrize("rows", [100, 100_000], ids=["copied", "pinned in place"])
@pytest.mark.parametrize("kind", ["in memory", "mapped", "column-major"])
def test_invalidated_rows_are_read_again_by_every_cache(device, tmp_path, rows, kind):
    written = data = numbered_table(rows, 4).data.copy("F" if kind == "column-major" else "C")
    if kind == "mapped":
        np.save(tmp_path / "table.npy", data)
        written, data = (np.load(tmp_path / "table.npy", mmap_mode=mode) for mode in ("r+", "r"))
    table = nk.EmbeddingTable(data, "fp32", 4)
    caches = [
        nk.EmbeddingCache([table, table], device=name, placement=placement, policy=policy)
        for name in ("cpu", device.name)
        for placement, policy in (("cache", "lfu"), (["device", "cache"], "lru"))
    ]

    def served(*indices):
        return [cache.lookup(indices, [0, 2, 4])[0, ::4].tolist() for cache in caches]

    assert served(5, 6, 5, 7) == [[11, 12]] * 4
    written[[5, 7, 9]] = np.float32([[50], [70], [90]]).repeat(4, 1).view(np.uint8)
    caches[-1].invalidate(0, device.array([5, 7, 5, 9]))
    assert [some.tolist() for some in caches[0].hot_rows()] == [[6], []]
    assert served(5, 6, 5, 7) == [[56, 120]] * 4
    assert served(9, -1, 9, -1) == [[90, 90]] * 4


@pytest.mark.parametrize("policy", ["lru", "lfu"])
def test_an_invalidated_row_s_way_is_the_next_to_be_filled(device, policy):
    cache = numbered(device, 100, load_factor=0, policy=policy)
    for keys in (range(32), [20], [20]):
        cache.prefetch(keys, [0, len(keys)])
    cache.invalidate(0, [20])
    cache.invalidate(0, [])
    cache.prefetch([50], [0, 1])
    assert set(cache.hot_rows()[0].tolist()) == {*range(32), 50} - {20}


def test_a_bad_invalidation_changes_nothing(device):
    cache = tens(device)
    cache.prefetch([0], [0, 1])
    with pytest.raises(IndexError, match=r"rows\[1\] is 3; expected a row of table 0"):
        cache.invalidate(0, [0, 3])
    assert cache.hot_rows()[0].tolist() == [0]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((1, [0], [[1] * 4]), ValueError, "table_number is 1"),
        ((0, [0, 3], [[1] * 4] * 2), IndexError, r"rows\[1\] is 3"),
        ((0, [0, -1], [[1] * 4] * 2), IndexError, r"rows\[1\] is -1"),
        ((0, [0.5], [[1] * 4]), TypeError, "rows is a list of float64"),
        ((0, [0], [[1] * 3]), ValueError, r"values has shape \(1, 3\); expected \(1, 4\)"),
        ((0, [0, 1], [[7] * 4, [np.nan] * 4]), ValueError, "values has a number .* in row 1"),
    ],
)
def test_a_bad_update_changes_nothing(device, arguments, error, message):
    cache = tens(device, "int8")
    with pytest.raises(error, match=message):
        cache.update(*arguments)
    assert cache.lookup([0, 1, 2], [0, 3]).tolist() == [[111] * 4]


def test_a_read_only_table_is_not_updated(device):
    table = numbered_table(3)
    table.data.flags.writeable = False
    with pytest.raises(ValueError, match="table 0 is read-only"):
        nk.EmbeddingCache([table], device=device.name).update(0, [0], [[1]])


@pytest.mark.parametrize("policy", ["lru", "lfu"])
def test_threads_on_their_own_streams_see_whole_updates(device, policy):
    """Row r holds ``r + 1000 * version``, and each update moves all rows to the next version."""
    rows, dim = np.arange(500), 16
    cache = nk.EmbeddingCache(
        [numbered_table(500, dim)], device=device.name, policy=policy, on_bad_input="skip"
    )

    def work(worker):
        rng, versions = np.random.default_rng(worker), []
        with device.own_stream():
            for step in range(1, 31):
                indices = rng.integers(0, 500, 200)
                if worker == 0:
                    cache.update(0, rows, (rows + 1000.0 * step)[:, None].repeat(dim, 1))
                elif worker == 1:
                    cache.prefetch(device.array(indices), [0, 200])
                found = device.numpy(cache.lookup(device.array(indices), [0, 200], mode="none"))
                versions += np.unique((found - indices[:, None]) / 1000).tolist()
        return versions

    with ThreadPoolExecutor(4) as pool:
        for versions in pool.map(work, range(4)):
            assert len(versions) == 30 and versions == sorted(map(round, versions))
    assert cache.stats().hits + cache.stats().misses == 4 * 30 * 200
