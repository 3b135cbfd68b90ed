"""What `lookup` returns, which never depends on what is cached."""

import threading
import weakref

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from tests.cache import reference
from tests.cache.caches import tens
from tests.cache.reference import ROW_TYPES

pytestmark = pytest.mark.kernels


def random_bags(rng, rows_by_feature, batch, longest):
    lengths = rng.integers(0, longest + 1, (len(rows_by_feature), batch))
    indices = [
        rng.integers(-1, rows, sum(some))
        for rows, some in zip(rows_by_feature, lengths, strict=True)
    ]
    return np.concatenate(indices), np.append(0, lengths.cumsum())


TABLES = st.tuples(
    st.sampled_from([1, 40, 700]),
    st.sampled_from(
        [1, 3, 4, 13, 16, 33, 128, 130, 1030]
    ),  # around a quad, a vector, a warp, a span
    st.sampled_from(ROW_TYPES),
    st.sampled_from([1, 16]),
    st.sampled_from(["cache", "cache", "device"]),
)


@pytest.mark.parametrize("mode", ["sum", "mean", "none"])
@given(
    shapes=st.lists(TABLES, min_size=1, max_size=4),
    load_factor=st.sampled_from([0, 0.2, 1]),
    policy=st.sampled_from(["lru", "lfu"]),
    is_weighted=st.booleans(),
    index_dtype=st.sampled_from([np.int32, np.int64]),
    seed=st.integers(0, 1000),
)
def test_any_mix_of_tables_matches_plain_pooling(
    device, mode, shapes, load_factor, policy, is_weighted, index_dtype, seed
):
    rng, tables = np.random.default_rng(seed), []
    for rows, dim, row_type, alignment, _ in shapes:
        values = rng.standard_normal((rows, shapes[0][1] if mode == "none" else dim))
        tables.append(nk.EmbeddingTable.from_float(values, row_type, row_alignment=alignment))
    features = [*rng.permutation(len(tables)).tolist(), 0]
    options = {"placement": [shape[-1] for shape in shapes], "feature_table_map": features}
    cache = nk.EmbeddingCache(
        tables, device=device.name, load_factor=load_factor, policy=policy, **options
    )
    values = [reference.decode(tables[number]) for number in features]
    # A GPU shares out long bags in another way, and their sums round more often.
    for longest, tolerance in ((70, 1e-4), (3, 1e-4), (70, 1e-4), (300, 2e-4)):
        indices, offsets = random_bags(
            rng, [len(table) for table in values], int(rng.integers(1, 9)), longest
        )
        weights = rng.standard_normal(len(indices), np.float32) if is_weighted else None
        found = cache.lookup(
            device.array(indices, index_dtype),
            device.array(offsets, index_dtype),
            mode=mode,
            weights=None if weights is None else device.array(weights),
        )
        expected = reference.pool(values, indices, offsets, mode, weights)
        np.testing.assert_allclose(device.numpy(found), expected, rtol=1e-5, atol=tolerance)


@pytest.mark.parametrize("row_type", ROW_TYPES)
def test_a_skipped_index_adds_nothing_whatever_its_weight(device, row_type):
    weights = [np.nan, 2, np.inf]
    found = tens(device, row_type).lookup([-1, 1, -1], [0, 3], weights=weights)
    assert found.tolist() == [[20] * 4]


@pytest.mark.parametrize("load_factor", [0.001, 0.3])
def test_a_large_request_with_heavy_duplicates(device, load_factor):
    """A GPU pins tables this large in place. The request spans many blocks and tasks."""
    rng = np.random.default_rng(0)
    tables = [
        nk.EmbeddingTable.from_float(rng.standard_normal((30_000, 64)), "int8") for _ in range(2)
    ]
    caches = [
        nk.EmbeddingCache(tables, device=device.name, load_factor=load_factor) for _ in range(2)
    ]
    values, offsets = [reference.decode(table) for table in tables], np.arange(0, 300_001, 100)
    for cache in (*caches, caches[0]):
        indices = rng.zipf(1.1, 300_000) * 7919 % 30_000
        found = device.numpy(cache.lookup(device.array(indices), device.array(offsets)))
        np.testing.assert_allclose(
            found, reference.pool(values, indices, offsets), rtol=1e-5, atol=1e-4
        )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_result_dtypes_and_out(device, dtype):
    out = device.array(np.zeros((1, 4), dtype))
    assert tens(device).lookup([1, 2], [0, 2], weights=[2, 1], dtype=dtype, out=out) is out
    assert device.numpy(out).astype(float).tolist() == [[120] * 4]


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


def test_skipping_repairs_a_request_and_counts_its_faults(device):
    cache = tens(device, dim=1, on_bad_input="skip")
    assert cache.lookup([0, 1, 2], [0, 2, 1, 2]).tolist() == [[11], [0], [100]]
    assert cache.stats().bad_inputs == 2
    assert cache.lookup([3, 1, -7], [0, 3]).tolist() == [[10]]
    assert cache.stats().bad_inputs == 4


@given(seed=st.integers(0, 1000), bags=st.sampled_from([2, 10, 3000]))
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
    assert cache.lookup(device.array(indices), device.array(offsets)).tolist() == expected.tolist()


def test_a_table_is_pinned_in_place_while_any_cache_uses_it(cuda):
    from numbakern.runtime.cuda.driver import is_pinned

    table = nk.EmbeddingTable.from_float(np.ones((100_000, 4)), "fp32")
    caches = [nk.EmbeddingCache([table], device="cuda") for _ in range(2)]
    caches.pop()
    start, middle = (table.data[row].ctypes.data for row in (0, 50_000))
    assert is_pinned(start) and is_pinned(middle)
    assert caches[0].lookup([99_999], [0, 1]).tolist() == [[1] * 4]
    last = weakref.ref(caches[0])
    stranger = threading.Thread(target=caches.clear)  # it has no CUDA context
    stranger.start()
    stranger.join()
    assert last() is None
    assert not is_pinned(middle)
    assert not is_pinned(start)


def test_a_table_that_is_already_pinned_is_read_where_it_is(cuda):
    data = nk.cache.pinned_empty((3, 4), np.float32)
    cache = nk.EmbeddingCache([nk.EmbeddingTable(data.view(np.uint8), "fp32", 4)], device="cuda")
    data[:] = 7  # a copy would not see this
    assert cache.lookup([2], [0, 1]).tolist() == [[7] * 4]


def test_a_part_of_a_pinned_table_keeps_it_pinned(cuda):
    whole = nk.EmbeddingTable.from_float(np.ones((100_000, 4)), "fp32")
    part = nk.EmbeddingTable(whole.data[50_000:], "fp32", 4)
    caches = [nk.EmbeddingCache([table], device="cuda") for table in (whole, part)]
    del caches[0]
    assert caches[0].lookup([49_999], [0, 1]).tolist() == [[1] * 4]
