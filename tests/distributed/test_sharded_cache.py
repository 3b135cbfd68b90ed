"""A sharded cache gives what one cache would. Ranks are threads here, so that there can be many."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import numbakern as nk
from numbakern.distributed import ShardedEmbeddingCache, api, collectives, route, serve
from tests.cache.caches import numbered_table
from tests.distributed import workloads
from tests.distributed.workloads import FEATURE_TABLES, block, by_rows, by_table, whole_tables
from tests.runtime.subprocesses import run_code


class ThreadGroup(collectives.Group):
    def __init__(self, group):
        self.rank, self._values, self._barrier = group
        self.size, self.bytes_sent = len(self._values), 0

    def check_device(self, device):
        pass

    def gather(self, value):
        self._values[self.rank] = value
        self._barrier.wait()
        values = list(self._values)
        self._barrier.wait()
        return values

    def all_to_all(self, context, source, sent, received):
        outgoing = np.split(context.download(source)[:-1], sent.cumsum()[:-1])
        incoming = [parts[self.rank] for parts in self.gather(outgoing)]
        assert list(map(len, incoming)) == received.tolist()
        return context.upload(np.concatenate([*incoming, np.zeros(1, source.dtype)]))


@pytest.fixture
def on_ranks(device, monkeypatch):
    """Call ``work(rank, make)`` on each rank, where `make` is its `ShardedEmbeddingCache`."""
    monkeypatch.setattr(api, "Group", ThreadGroup)

    def run(ranks, work):
        shared = [None] * ranks, threading.Barrier(ranks, timeout=600)

        def as_rank(rank):
            options = {"group": (rank, *shared), "device": device.name}
            try:
                return work(rank, functools.partial(ShardedEmbeddingCache, **options))
            except threading.BrokenBarrierError:
                return None  # another rank has the error to show
            except BaseException:
                shared[1].abort()
                raise

        with ThreadPoolExecutor(ranks) as threads:
            results = list(threads.map(as_rank, range(ranks)))
        assert not shared[1].broken
        return results

    return run


def third_of(table, rank):
    return block(table, rank * table.rows // 3, (rank + 1) * table.rows // 3)


@pytest.mark.parametrize(
    ("ranks", "share_out", "dims"),
    [
        (1, by_rows, (5, 40, 16, 3)),
        (2, by_rows, (33,) * 4),
        (5, by_rows, (5, 40, 16, 3)),
        (4, by_table, (8,) * 4),
        (35, by_rows, (2,) * 4),  # more than a warp has lanes
    ],
)
def test_ranks_get_what_the_whole_tables_give(
    on_ranks, device, monkeypatch, ranks, share_out, dims
):
    monkeypatch.setattr(route, "_TASK_POSITIONS", 64)
    monkeypatch.setattr(serve, "_CHUNK_WORDS", 50)
    tables, placement = whole_tables(dims), ["cache", "device", "cache", "cache"]

    def work(rank, make):
        local = share_out(tables, rank, ranks)
        cache = make(local, feature_table_map=FEATURE_TABLES, placement=placement, policy="lfu")
        calls = 1 if ranks > 32 else 6
        workloads.check_random_requests(cache, tables, rank, device.array, device.numpy, calls)

    on_ranks(ranks, work)


def test_blocks_may_have_more_rows_than_32_bits_count(on_ranks, device):
    """All rows of a block lie at one address, so only the rows fetched tell them apart."""
    rows = 2**33 + 5

    def work(rank, make):
        data = np.lib.stride_tricks.as_strided(numbered_table(2).data[rank:], (rows, 16), (0, 1))
        cache = make([nk.EmbeddingTable(data, "fp32", 1)], capacity_bytes=1 << 16)
        indices = [rows - 1, rows, rows + 2**32, rows + 2**33, 2 * rows - 1]
        return cache.lookup(indices, [0, 1, 5]).tolist(), cache.stats().rows_fetched

    if device.name != "cpu":
        pytest.skip("a GPU would need a real copy of the table")
    assert on_ranks(2, work) == [([[0], [4]], 1), ([[0], [4]], 4)]


@pytest.mark.parametrize("mode", ["mean", "none"])
def test_bad_input_is_skipped_and_counted_as_by_one_cache(on_ranks, device, mode):
    table = numbered_table(30, 2)
    indices = [3, 30, 29, -2, -1, 2**40, 11, 7]
    requests = [(indices, [0, 3, 8]), (indices, [2, 6, 4, 99, 5]), (indices, [-1])]

    def serve_with(cache, request):
        return cache.lookup(*request, mode=mode).tolist(), cache.stats().bad_inputs

    def work(rank, make):
        return serve_with(make([third_of(table, rank)], on_bad_input="skip"), requests[rank])

    expected = [serve_with(nk.EmbeddingCache([table], on_bad_input="skip"), r) for r in requests]
    assert on_ranks(3, work) == expected and all(count for _, count in expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": [1, 30]}, IndexError, r"indices\[1\] is 30; .* table 0, which has 30"),
        ({"offsets": [0, 3]}, ValueError, r"offsets\[1\] is 3"),
        ({"offsets": []}, ValueError, "offsets has 0 entries"),
        ({"indices": "12"}, TypeError, "indices is of type str"),
        ({"weights": [1.0]}, ValueError, "weights has shape"),
        ({"mode": "max"}, ValueError, "mode is 'max'"),
        ({"out": 5}, TypeError, "out is of type int"),
    ],
)
def test_one_ranks_mistake_is_raised_on_all_and_changes_nothing(on_ranks, change, error, message):
    def work(rank, make):
        cache = make([third_of(numbered_table(30), rank)])
        request = {"indices": [1, 29], "offsets": [0, 2]}
        with pytest.raises(error, match=f"^{'on rank 1, ' * (rank != 1)}{message}"):
            cache.lookup(**request | (change if rank == 1 else {}))
        return cache.stats().misses, cache.lookup(**request).tolist()

    assert on_ranks(3, work) == [(0, [[30]])] * 3


@pytest.mark.parametrize(
    ("tables", "options", "error", "message"),
    [
        ([None], {}, ValueError, "length of local_tables is 2 on rank 0 and 1 on rank 1"),
        ([None, None], {}, ValueError, "table 1 is None on every rank"),
        ([numbered_table(2, 3)] * 2, {}, ValueError, r"table 0 is \(1, 'fp32'\) on rank 0 and \(3"),
        ([None, "table"], {}, TypeError, "local_tables holds a str"),
        (None, {"feature_table_map": [1, 0]}, ValueError, r"feature_table_map is \[0, 1\] on rank"),
        (None, {"placement": ["cache"]}, ValueError, "placement has 1 entries"),
        (None, {"capacity_bytes": 1}, ValueError, "capacity_bytes is 1"),
        (None, {"colour": 1}, TypeError, "colour"),
    ],
)
def test_ranks_that_disagree_all_refuse_to_start(on_ranks, tables, options, error, message):
    def work(rank, make):
        local = (tables or [None, numbered_table(4)]) if rank else [numbered_table(4), None]
        with pytest.raises(error, match=message):
            make(local, **options if rank else {})

    on_ranks(2, work)


def test_caches_that_are_called_out_of_order_give_no_result(on_ranks):
    def work(rank, make):
        caches = [make([numbered_table(4)]) for _ in range(2)]
        with pytest.raises(RuntimeError, match=f"rank {1 - rank} is calling another sharded cache"):
            caches[rank].lookup([1], [0, 1])

    on_ranks(2, work)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_partial_sums_are_added_before_they_are_narrowed(on_ranks, device, dtype):
    def work(rank, make):
        table = nk.EmbeddingTable.from_float(np.float32([[(100_001, -100_000)[rank]] * 2]), "fp32")
        cache, out = make([table]), device.array(np.zeros((1, 4), dtype))[:, ::2]
        assert cache.lookup([0, 1], [0, 2], dtype=dtype, out=out) is out
        return device.numpy(out).tolist()

    assert on_ranks(2, work) == [[[1, 1]]] * 2


def test_each_rank_counts_and_updates_its_own_rows(on_ranks):
    def work(rank, make):
        cache = make([numbered_table(5) if rank else None, numbered_table(10)], load_factor=1)
        cache.prefetch([10], [0, 0, 1])
        assert cache.lookup([2, 3, 10, 12], [0, 1, 4]).tolist() == [[2, 5]]
        stats = cache.stats()
        with pytest.raises(
            IndexError, match=rf"rows\[0\] is {10 - 10 * rank}; .* rank {rank} holds"
        ):
            cache.update(1, [10 - 10 * rank], [[0.0]])
        cache.update(1, [(3, 12)[rank]], [[100.0]])
        assert cache.lookup([2, 3, 10, 12], [0, 1, 4]).tolist() == [[2, 200]]
        cache.reset()
        assert cache.stats().hits == 0
        return cache.local_rows(0), cache.local_rows(1), stats.hits, stats.misses, cache.nbytes > 0

    assert on_ranks(2, work) == [
        (range(0), range(10), 0, 2, True),
        (range(5), range(10, 20), 2, 4, True),
    ]


def test_a_read_only_table_is_named_by_its_number_among_all(on_ranks):
    def work(rank, make):
        table = numbered_table(4)
        table.data.flags.writeable = False
        cache = make([None, table] if rank else [table, None])
        with pytest.raises(ValueError, match=f"table {rank} is read-only"):
            cache.update(rank, [0], [[1.0]])

    on_ranks(2, work)


def test_pruning_maps_are_those_of_the_whole_tables(on_ranks):
    def work(rank, make):
        tables = [third_of(numbered_table(9), rank)] * 2
        with pytest.raises(ValueError, match=r"index_remapping\[1\]\[0\] is 9; .* which has 9"):
            make(tables, index_remapping=[None, [9 if rank else 8]])
        cache = make(tables, index_remapping=[None, [8, -1, 0, 4, *[-1] * 10, 5]])
        with pytest.raises(
            IndexError, match="is 15; expected -1 or a row of table 1, which has 15"
        ):
            cache.lookup([15], [0, 0, 1])
        return cache.lookup([8, 0, 1, 3, -1, 14], [0, 1, 6], mode="mean").tolist()

    np.testing.assert_allclose(on_ranks(3, work), [[[8, (8 + 4 + 5) / 5]]] * 3, rtol=1e-6)


def test_hot_rows_warm_a_cache_that_is_shared_out_otherwise(on_ranks):
    def work(rank, make):
        table = numbered_table(30)
        old = make([None if rank else table, third_of(table, rank)], load_factor=1)
        old.lookup([4, 2, 13, 25], [0, 1, 4])
        own = third_of(numbered_table(30), rank)
        new = make([own, table if rank == 2 else None], load_factor=1)
        new.warm([[4], [25, 13, 2]])
        hot = [sorted(rows.tolist()) for cache in (old, new) for rows in cache.hot_rows()]
        if rank == 0:
            own.data[4] = own.data[7]
            new.invalidate(0, [4])
        assert new.lookup([4, 2, 13, 25], [0, 1, 4]).tolist() == [[7, 40]]
        return hot

    assert on_ranks(3, work) == [
        [[4], [2], [4], []],
        [[], [13], [], []],
        [[], [25], [], [2, 13, 25]],
    ]


def test_importing_the_package_imports_no_torch():
    printed = run_code("""
        import sys, numbakern as nk
        print(nk.distributed.ShardedEmbeddingCache.__name__, "torch" in sys.modules)
    """)
    assert printed == "ShardedEmbeddingCache False"
