"""Pinning never gets in the way of the caller's own use of a buffer."""

import numpy as np
import pytest

import numbakern as nk
from tests.api.calls import call_named, converted

ROWS = 8192


def three_tables():
    """End to end in one buffer, as FBGEMM keeps them."""
    values = np.arange(3 * ROWS, dtype=np.float32)[:, None].repeat(64, 1)
    whole = nk.EmbeddingTable.from_float(values, "fp32").data
    return whole, [nk.EmbeddingTable(part, "fp32", 64) for part in np.split(whole, 3)]


@pytest.mark.parametrize("cached", [1, 2, 3])
def test_a_buffer_is_pinned_whole_or_not_at_all(cuda, cached):
    from numbakern.runtime.host.cuda.pinning import is_pinned

    whole, tables = three_tables()
    cache = nk.EmbeddingCache(tables[:cached], device="cuda")
    assert {is_pinned(whole[row].ctypes.data) for row in (0, ROWS, -1)} == {cached > 1}
    on_gpu = cuda.xp.zeros(whole.shape, np.uint8)
    on_gpu.set(whole)
    assert np.array_equal(on_gpu.get(), whole)
    found = cache.lookup([1] * cached, range(cached + 1))[0, ::64]
    assert found.tolist() == [1, ROWS + 1, 2 * ROWS + 1][:cached]


def test_a_buffer_with_an_unpinned_middle_is_not_taken_for_pinned(cuda):
    runtime, (whole, _) = cuda.xp.cuda.runtime, three_tables()
    ends = [part.ctypes.data for part in (whole[:1024], whole[-1024:])]
    for start in ends:
        runtime.hostRegister(start, 1024 * 256, 2)
    try:
        cache = nk.EmbeddingCache([nk.EmbeddingTable(whole, "fp32", 64)], device="cuda")
        assert cache.lookup([ROWS], [0, 1])[0, 0] == ROWS
        function, arguments = call_named("lru_cache_populate_byte", cuda)
        with pytest.raises(ValueError, match="weights is in pageable"):
            function(**converted(arguments, cuda.array) | {"weights": whole.ravel()})
    finally:
        for start in ends:
            runtime.hostUnregister(start)
