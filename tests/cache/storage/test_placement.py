"""Pinned tables, and memory-mapped ones, of which only the requested rows are read."""

import mmap
import sys
import tempfile
import threading
import weakref

import numpy as np
import pytest

import numbakern as nk
from numbakern.cache.pages import is_mapped
from tests.cache import reference
from tests.cache.caches import numbered_table
from tests.cache.fbgemm_model import State
from tests.devices import resident_bytes

pytestmark = pytest.mark.kernels
sparse_files = pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and /proc")


def mapped(table, path):
    np.save(path, table.data)
    return nk.EmbeddingTable(np.load(path, mmap_mode="r"), table.row_type, table.dim)


def sparse_zeros(size, folder):
    # The file has no name: left behind, its whole length would go into any copy of the folder.
    with tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(size)
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)


@pytest.mark.parametrize("policy", ["lru", "lfu"])
@pytest.mark.parametrize("load_factor", [0, 0.5])
def test_mapped_and_other_tables_together(device, tmp_path, policy, load_factor):
    rng = np.random.default_rng(0)
    tables = [
        nk.EmbeddingTable.from_float(rng.standard_normal((900, dim)), row_type, row_alignment=1)
        for dim, row_type in ((27, "int8"), (8, "fp32"), (5, "int4"), (3, "fp16"))
    ]
    values = [reference.decode(table) for table in tables]
    for number in (0, 2, 3):
        tables[number] = mapped(tables[number], tmp_path / f"{number}.npy")
    options = {
        "policy": policy,
        "load_factor": load_factor,
        "placement": ["cache"] * 3 + ["device"],
    }
    cache = nk.EmbeddingCache(tables, device=device.name, **options)
    offsets = np.arange(0, 2001, 25)
    for indices in rng.integers(-1, 900, (3, 2000)).repeat(2, axis=0):
        found = device.numpy(cache.lookup(device.array(indices), device.array(offsets)))
        np.testing.assert_allclose(found, reference.pool(values, indices, offsets), atol=1e-4)


@sparse_files
@pytest.mark.parametrize("policy", ["lru", "lfu"])
def test_a_table_of_more_than_four_billion_rows_is_not_loaded(device, tmp_path, policy):
    rows = [0, 5, 2**31 + 5, 2**32 + 5, 2**33 - 1]
    data = sparse_zeros(16 * 2**33, tmp_path).reshape(-1, 16)
    options = {"device": device.name, "policy": policy, "capacity_bytes": 10_000}
    small = nk.EmbeddingCache([numbered_table(1, 4)], **options)
    small.update(0, [0], small.lookup([0], [0, 1]))  # loads the kernels
    before = resident_bytes()
    cache = nk.EmbeddingCache([nk.EmbeddingTable(data, "fp32", 4)], **options)
    for step in (1, 2):
        values = np.arange(20.0).reshape(5, 4) * step
        cache.update(0, rows, values)
        assert cache.lookup(rows, [0, 5], mode="none").tolist() == values.tolist()
    assert cache.stats() == nk.cache.CacheStats(5, 5, 5, 0)
    assert resident_bytes() - before < 2**30


@sparse_files
def test_fbgemm_s_ops_reach_rows_past_4_gib(device, tmp_path):
    if device.name == "cpu":
        weights = sparse_zeros(4400 * 10**6, tmp_path)
    else:
        weights = device.xp.zeros(4400 * 10**6, np.uint8)
    weights[-4400:] = 7
    state = State.of([(10**6, 1100, 0)], sets=1, weights=np.zeros(1)).converted(device.array)
    state.weights = weights
    state.populate("lru", [10**6 - 1], 1)
    assert state.cached[0].tolist() == [7] * 4400


@sparse_files
def test_a_file_that_torch_mapped_is_told_from_memory(tmp_path):
    torch = pytest.importorskip("torch")
    path = tmp_path / "a table"
    path.write_bytes(bytes(1 << 20))
    in_file = torch.from_file(str(path), size=1 << 20, dtype=torch.uint8)

    def found_in(tensor):
        return is_mapped(nk.EmbeddingTable(tensor.reshape(-1, 16)[3:], "fp32", 4).data)

    assert found_in(in_file)
    assert not found_in(in_file.clone())
    assert not found_in(in_file.clone().share_memory_())


def test_a_mapped_table_is_refused_in_a_graph(cuda, tmp_path):
    table, request = mapped(numbered_table(9), tmp_path / "table.npy"), cuda.array([0, 2])
    cache = nk.EmbeddingCache([table], device="cuda", on_bad_input="skip")
    with cuda.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            with pytest.raises(ValueError, match="memory-mapped during graph capture"):
                cache.lookup(request, request)
        finally:
            stream.end_capture()


def test_a_table_is_pinned_in_place_while_any_cache_uses_it(cuda):
    from numbakern.runtime.host.cuda.pinning import is_pinned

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
