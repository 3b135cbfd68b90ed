"""Tables and matrices over memory that is the caller's."""

import copy
import pickle

import numpy as np
import pytest

import numbakern as nk


@pytest.mark.parametrize("placement", ["cache", "device"])
@pytest.mark.parametrize("through_numpy", [False, True])
def test_a_table_follows_a_tensor_to_shared_memory(device, torch, through_numpy, placement):
    whole = torch.arange(800_000.0).reshape(-1, 16)
    rows = whole[10:].view(torch.uint8)
    table = nk.EmbeddingTable(rows.numpy() if through_numpy else rows, "fp32", 16)
    cache = nk.EmbeddingCache([table], device=device.name, placement=placement)
    for row in range(4):  # which makes a plan
        assert cache.lookup([row], [0, 1])[0, 0] == 16 * (row + 10)
    whole.share_memory_()
    in_its_place = [torch.full_like(whole, -1) for _ in range(3)]
    assert cache.lookup([40_000], [0, 1])[0, 0] == 16 * 40_010
    cache.update(0, [5], np.full((1, 16), 7.0))
    assert cache.lookup([5], [0, 1])[0, 0].item() == whole[15, 0] == table.to_float()[5, 0] == 7
    assert all((other == -1).all() for other in in_its_place)


def test_a_matrix_follows_a_tensor_to_shared_memory(torch):
    weights = torch.ones(50_000, 16)
    w = nk.QuantizedMatrix(weights.view(torch.uint8), "f32")
    weights.share_memory_()
    weights[-1] = 3
    assert nk.dequantize(w, [0, 49_999])[:, 0].tolist() == [1, 3]


@pytest.mark.parametrize("layout", ["fortran", "every other byte"])
def test_an_update_reaches_an_array_that_had_to_be_copied(device, tmp_path, layout):
    rows = np.ones((100, 4), np.float32).view(np.uint8)
    np.save(
        tmp_path / "t.npy", np.asfortranarray(rows) if layout == "fortran" else rows.repeat(2, 1)
    )

    def mapped(mode):
        return np.load(tmp_path / "t.npy", mmap_mode=mode)[:, :: 1 if layout == "fortran" else 2]

    cache = nk.EmbeddingCache([nk.EmbeddingTable(mapped("r+"), "fp32", 4)], device=device.name)
    cache.update(0, [3], np.full((1, 4), 7.0))
    assert cache.lookup([3], [0, 1]).tolist() == [[7] * 4]
    assert np.ascontiguousarray(mapped("r")[3]).view(np.float32).tolist() == [7] * 4
    with pytest.raises(ValueError, match="table 0 is read-only"):
        nk.EmbeddingCache([nk.EmbeddingTable(mapped("r"), "fp32", 4)]).update(0, [3], [[1] * 4])


@pytest.mark.parametrize("as_list", [False, True])
def test_an_update_refuses_float64_beyond_the_row_type(device, as_list):
    table = nk.EmbeddingTable.from_float(np.ones((9, 1)), "fp32")
    cache = nk.EmbeddingCache([table], device=device.name)
    with pytest.raises(ValueError, match="fp32 cannot hold in row 1"):
        cache.update(0, [1, 2], [[5.0], [1e39]] if as_list else device.array([[5.0], [1e39]]))
    assert (table.to_float() == 1).all()


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda some: pickle.loads(pickle.dumps(some))]
)
def test_a_cache_pickles_as_its_tables_and_options(device, duplicate):
    table = nk.EmbeddingTable.from_float(np.arange(900.0)[:, None], "fp32")
    options = {"policy": "lfu", "feature_table_map": [0, 0], "on_bad_input": "skip"}
    cache = nk.EmbeddingCache([table], device=device.name, load_factor=0.5, **options)
    request = [5, 7, 900], [0, 1, 3]
    cache.lookup(*request)
    other = duplicate(cache)
    assert (other.device, other.nbytes, other.stats().misses) == (cache.device, cache.nbytes, 0)
    cache.update(0, [5], [[0]])
    assert other.lookup(*request).tolist() == [[5, 7]]
