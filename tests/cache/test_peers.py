"""Tables and results beside torch's and FBGEMM's CPU code, where those are installed."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.runtime import lang as nl
from tests.cache.fbgemm_module import fbgemm_module
from tests.cache.hard_rows import assert_within_half_a_step, hard_rows
from tests.cache.reference import ROW_TYPES

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("row_type", "name", "tolerance"),
    [("int8", "byte", 5e-3), ("int4", "4bit", 0), ("int2", "2bit", 0)],
)
def test_torch_s_prepacked_bags(device, row_type, name, tolerance):
    def op(action):
        return getattr(torch.ops.quantized, f"embedding_bag_{name}_{action}")

    packed = op("prepack")(torch.randn(9000, 24, generator=torch.Generator().manual_seed(0)))
    table = nk.EmbeddingTable.from_torch_prepacked(packed, row_type)
    np.testing.assert_allclose(table.to_float(), op("unpack")(packed), atol=tolerance + 1e-6)
    found = nk.EmbeddingCache([table], device=device.name).lookup([8999, 3, 4], [0, 2, 3])
    expected = op("rowwise_offsets")(packed, torch.tensor([8999, 3, 4]), torch.tensor([0, 2]))
    np.testing.assert_allclose(device.numpy(found), expected, atol=2 * tolerance + 1e-6)


@pytest.mark.parametrize("dim", [1, 6, 23, 24, 128])  # the scale lies at every alignment
def test_torch_s_8_bit_rows_are_served_exactly_and_in_place(device, dim):
    ops, generator = torch.ops.quantized, torch.Generator().manual_seed(0)
    packed = ops.embedding_bag_byte_prepack(torch.randn(300, dim, generator=generator) + 1)
    table = nk.EmbeddingTable.from_torch_prepacked(packed, "int8_f32")
    assert table.data.ctypes.data == packed.data_ptr() and table.dim == dim
    cache, indices = nk.EmbeddingCache([table], device=device.name), torch.arange(300)
    rows = ops.embedding_bag_byte_rowwise_offsets(packed, indices, indices).numpy()
    np.testing.assert_array_equal(table.to_float(), rows)
    rounding = 0 if nl.FUSES else 1e-6
    found = cache.lookup(range(300), [0, 300], mode="none")
    np.testing.assert_allclose(device.numpy(found), rows, rtol=0, atol=rounding)
    sums = ops.embedding_bag_byte_rowwise_offsets(packed, indices, torch.tensor([0, 70]))
    found = cache.lookup(range(300), [0, 70, 300])
    is_in_order = device.name == "cpu" and nl.FUSES
    np.testing.assert_allclose(device.numpy(found), sums, rtol=0 if is_in_order else 1e-5)


def test_fp8_rows_are_those_that_fbgemm_writes():
    pytest.importorskip("fbgemm_gpu")
    values = torch.tensor(hard_rows()).float().clamp(-480, 480)
    expected = torch.ops.fbgemm.FloatToHFP8Quantized(values, 4, 7, 480.0)
    table = nk.EmbeddingTable.from_float(values, "fp8", row_alignment=1)
    np.testing.assert_array_equal(table.data, expected)


def test_torch_s_small_and_offset_8_bit_rows_are_within_half_a_step():
    packed = torch.ops.quantized.embedding_bag_byte_prepack(torch.tensor(hard_rows()).float())
    values = torch.ops.quantized.embedding_bag_byte_unpack(packed).numpy()
    table = nk.EmbeddingTable.from_torch_prepacked(packed, "int8")
    rounding = np.spacing(np.abs(values).max(axis=1, keepdims=True))  # of torch's own decoding
    assert_within_half_a_step(table, values, rounding)


def test_torch_s_ordinary_8_bit_rows_keep_their_codes():
    values = torch.randn(500, 24, generator=torch.Generator().manual_seed(0))
    packed = torch.ops.quantized.embedding_bag_byte_prepack(values)
    table = nk.EmbeddingTable.from_torch_prepacked(packed, "int8", row_alignment=1)
    np.testing.assert_array_equal(table.data[:, 4:], packed[:, :24])


@pytest.mark.parametrize("bits", [4, 2])
def test_torch_s_narrow_rows_are_exact_whatever_their_values(bits):
    prepack = getattr(torch.ops.quantized, f"embedding_bag_{bits}bit_prepack")
    unpack = getattr(torch.ops.quantized, f"embedding_bag_{bits}bit_unpack")
    packed = prepack(torch.tensor(hard_rows()).float())
    table = nk.EmbeddingTable.from_torch_prepacked(packed, f"int{bits}")
    np.testing.assert_array_equal(table.to_float(), unpack(packed))


@pytest.mark.parametrize(("mode", "is_weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_pooling_matches_fbgemm_s_cpu_module(device, mode, is_weighted):
    pytest.importorskip("fbgemm_gpu")
    rng, features = np.random.default_rng(0), [0, 1, 2, 2, 3, 4, 5]
    tables = [
        nk.EmbeddingTable.from_float(rng.standard_normal((500, 16 + 8 * number)), row_type)
        for number, row_type in enumerate(ROW_TYPES[:-1])  # the last is torch's
    ]
    offsets = np.append(0, rng.integers(0, 30, len(features) * 20).cumsum())
    indices = rng.integers(0, 500, offsets[-1])
    weights = rng.standard_normal(len(indices), np.float32) if is_weighted else None
    expected = fbgemm_module(tables, mode, features)(
        torch.from_numpy(indices).int(),
        torch.from_numpy(offsets).int(),
        torch.from_numpy(weights) if is_weighted else None,
    )
    found = nk.EmbeddingCache(tables, device=device.name, feature_table_map=features).lookup(
        device.array(indices),
        device.array(offsets),
        mode=mode,
        weights=device.array(weights) if is_weighted else None,
    )
    np.testing.assert_allclose(device.numpy(found), expected, atol=1e-4)


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("placement", ["cache", "device"])
def test_pruning_matches_fbgemm_s_cpu_module(device, mode, placement):
    pytest.importorskip("fbgemm_gpu")
    rng, features = np.random.default_rng(0), [0, 1, 2]
    tables = [
        nk.EmbeddingTable.from_float(rng.standard_normal((rows, 16)), row_type)
        for rows, row_type in ((100, "int8"), (500, "fp8"), (300, "fp16"))
    ]
    # Its CPU kernel for FP8 gives zeros once it meets a pruned index.
    maps = [rng.integers(-100, 100, 500).clip(-1), None, rng.permutation(500).clip(199) - 200]
    offsets = np.append(0, rng.integers(0, 30, len(features) * 20).cumsum())
    indices = rng.integers(0, 500, offsets[-1])
    expected = fbgemm_module(tables, mode, features, maps)(
        torch.from_numpy(indices).int(), torch.from_numpy(offsets).int()
    )
    cache = nk.EmbeddingCache(tables, device=device.name, placement=placement, index_remapping=maps)
    found = cache.lookup(device.array(indices), device.array(offsets), mode=mode)
    np.testing.assert_allclose(device.numpy(found), expected, atol=1e-4)
