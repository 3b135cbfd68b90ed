"""What `lookup` returns, which never depends on what is cached."""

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
    ),  # around a quad, a vector, a warp, a tile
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
    # A GPU shares out long bags in another way. Their rows' biases can add up to over 1,000, where
    # float32's last place is 1.2e-4.
    for longest, tolerance in ((70, 1e-4), (3, 1e-4), (70, 1e-4), (300, 5e-4)):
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


def mixed_cache(device, dims, **options):
    """A table of each type, and the values of all."""
    rng = np.random.default_rng(0)
    tables = [
        nk.EmbeddingTable.from_float(rng.standard_normal((50, dim)), row_type)
        for dim, row_type in zip(dims, ROW_TYPES, strict=True)
    ]
    cache = nk.EmbeddingCache(tables, device=device.name, load_factor=0.5, **options)
    return cache, [reference.decode(table) for table in tables]


@pytest.mark.parametrize(
    ("batch", "usual"), [(2, 9), (100, 3), (1200, 1)], ids=["by blocks", "by warps", "by groups"]
)
def test_a_few_bags_are_far_longer_than_the_rest(device, batch, usual):
    """A GPU splits them into pieces of 512 rows."""
    rng, modes = np.random.default_rng(0), ["mean", "sum"] * 3 + ["mean"]
    cache, values = mixed_cache(device, [5, 130, 8, 36, 3, 20, 7], on_bad_input="skip")
    for long_ones in ([4097, 5000, 513], [33, 4608, 1025, 4200], [512, 9000]):
        lengths = rng.integers(0, usual + 1, 7 * batch)
        first = rng.integers(len(lengths) - len(long_ones) + 1)
        lengths[first : first + len(long_ones)] = long_ones
        offsets = np.append(0, lengths.cumsum())
        indices, weights = rng.integers(-1, 50, offsets[-1]), rng.random(offsets[-1], np.float32)
        request = device.array(indices), device.array(offsets)
        found, again = (
            device.numpy(cache.lookup(*request, mode=modes, weights=device.array(weights)))
            for _ in range(2)
        )
        expected = reference.pool(values, indices, offsets, modes, weights)
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=5e-3)
        np.testing.assert_array_equal(found, again)


@pytest.mark.parametrize(
    ("mode", "dims", "dtype"),
    [
        ("sum", [16, 128, 1, 18, 33, 64, 21], np.float32),
        ("mean", [3, 4, 520, 8, 8, 8, 8], np.float16),
        ("none", [20] * 7, np.float32),
    ],
)
def test_many_bags_of_about_one_row(device, mode, dims, dtype):
    rng, (cache, values) = np.random.default_rng(0), mixed_cache(device, dims)
    indices, offsets = random_bags(rng, [50] * 7, 1200, 3)
    found = cache.lookup(device.array(indices), device.array(offsets), mode=mode, dtype=dtype)
    expected = reference.pool(values, indices, offsets, mode)
    np.testing.assert_allclose(device.numpy(found), expected, rtol=np.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize("features", [2, 70, 300])  # in one word, in one launch, and in two
def test_each_feature_has_its_own_mode(device, features):
    rng, cache = np.random.default_rng(0), tens(device, dim=2, feature_table_map=[0] * features)
    values = [np.float32([[1, 1], [10, 10], [100, 100]])] * features
    mixed = ["mean", "sum", *rng.choice(["sum", "mean"], features - 2).tolist()]
    for modes in (mixed, tuple(mixed[::-1]), ["mean"] * features):
        for batch in (1, 2, 3, 1):  # the later calls take a plan
            indices, offsets = random_bags(rng, [3] * features, batch, 5)
            found = cache.lookup(device.array(indices), device.array(offsets), mode=modes)
            expected = reference.pool(values, indices, offsets, modes)
            np.testing.assert_allclose(device.numpy(found), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("mode", "error", "message"),
    [
        (["sum"], ValueError, "mode has 1 entries; expected one for each of 2 features"),
        (["sum", "none"], ValueError, "an entry of mode is 'none'; expected 'sum' or 'mean'"),
        (["sum", 1], TypeError, "an entry of mode is 1"),
    ],
)
def test_a_bad_list_of_modes_is_refused(device, mode, error, message):
    with pytest.raises(error, match=message):
        tens(device, feature_table_map=[0, 0]).lookup([0], [0, 1, 1], mode=mode)


@pytest.mark.parametrize("dim", [1, 32])
def test_every_fp8_code(device, dim):
    table = nk.EmbeddingTable(np.arange(256, dtype=np.uint8).reshape(-1, dim), "fp8", dim)
    cache = nk.EmbeddingCache([table], device=device.name)
    found = cache.lookup(range(table.rows), [0, table.rows], mode="none")
    assert found.tolist() == table.to_float().tolist() == reference.decode(table).tolist()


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
