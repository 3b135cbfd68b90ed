"""Tables and requests that every rank can make for itself, and what one cache gives for them."""

import itertools

import numpy as np

import numbakern as nk
from tests.cache.reference import decode, pool

FEATURE_TABLES = [2, 0, 1, 2, 3]


def whole_tables(dims=(5, 40, 16, 3)):
    rng = np.random.default_rng(0)
    return [
        nk.EmbeddingTable.from_float(rng.standard_normal((rows, dim)), row_type)
        for rows, dim, row_type in zip(
            (300, 41, 90, 2), dims, ("int8", "fp16", "int4", "fp32"), strict=True
        )
    ]


def block(table, start, end):
    return nk.EmbeddingTable(table.data[start:end], table.row_type, table.dim)


def by_rows(tables, rank, ranks):
    """Blocks of uneven sizes. Of the empty ones, some are None and some are tables without rows."""
    rng, blocks = np.random.default_rng(1), []
    for table in tables:
        bounds = [0, *np.sort(rng.integers(0, table.rows + 1, ranks - 1)), table.rows]
        start, end = bounds[rank : rank + 2]
        blocks.append(block(table, start, end) if start < end or rank % 2 else None)
    return blocks


def by_table(tables, rank, ranks):
    """The first of several ranks holds nothing."""
    holders = itertools.cycle(range(min(1, ranks - 1), ranks))
    return [table if next(holders) == rank else None for table in tables]


def draw_request(rng, rows_by_feature, batch, longest):
    """Some bags are empty, and some indices pruned."""
    lengths = rng.integers(0, longest + 1, (len(rows_by_feature), batch))
    lengths *= rng.random(lengths.shape) < 0.8
    indices = rng.integers(-1, np.repeat(rows_by_feature, lengths.sum(axis=1)))
    dtype = rng.choice([np.int32, np.int64])
    return indices.astype(dtype), np.append(0, lengths.cumsum()).astype(dtype)


def expected_result(tables, indices, offsets, mode, weights):
    values = [decode(tables[number]) for number in FEATURE_TABLES]
    if mode == "none" and not len(indices):
        return np.zeros((0, tables[0].dim))
    if len(offsets) == 1:
        return np.zeros((0, sum(some.shape[1] for some in values)))
    if isinstance(mode, str):
        return pool(values, indices, offsets, mode, weights)
    is_mean = np.repeat(np.array(mode) == "mean", [some.shape[1] for some in values])
    return np.where(is_mean, *(pool(values, indices, offsets, m, weights) for m in ("mean", "sum")))


def check_random_requests(cache, tables, rank, to_device, to_numpy, calls=6):
    """Ranks differ in batch, mode and weights within a call, and some only prefetch."""
    rng, rows = np.random.default_rng(rank), [tables[number].rows for number in FEATURE_TABLES]
    modes = ["sum", "mean", ["mean", "sum", "sum", "mean", "sum"], "prefetch"]
    modes += ["none"] * (len({table.dim for table in tables}) == 1)
    for call in range(calls):
        batch, longest = [(3, 4), (37, 2), (2, 150), (0, 0), (1, 1)][(call + 2 * rank) % 5]
        mode = modes[(call + rank) % len(modes)]
        indices, offsets = draw_request(rng, rows, batch, longest)
        weights = rng.standard_normal(len(indices), np.float32) if rng.random() < 0.5 else None
        if mode == "prefetch":
            cache.prefetch(to_device(indices), to_device(offsets))
            continue
        found = cache.lookup(
            to_device(indices),
            to_device(offsets),
            mode=mode,
            weights=None if weights is None else to_device(weights),
        )
        expected = expected_result(tables, indices, offsets, mode, weights)
        np.testing.assert_allclose(to_numpy(found), expected, atol=1e-4, rtol=1e-5)
        assert found.shape == expected.shape
