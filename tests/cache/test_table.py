import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from tests.cache import reference
from tests.cache.hard_rows import INTEGER_TYPES, assert_within_half_a_step, hard_rows

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(
    ("row_type", "codes", "values"),
    [
        ("int8", "00 01 02 ff", [-1, -0.5, 0, 126.5]),
        ("int4", "21 f3", [-0.5, 0, 0.5, 6.5]),
        ("int2", "e4", [-1, -0.5, 0, 0.5]),
    ],
)
def test_known_rows(row_type, codes, values):
    data = np.frombuffer(bytes.fromhex("00 38 00 bc " + codes), np.uint8)[None]
    assert nk.EmbeddingTable(data, row_type, 4).to_float().tolist() == [values]


@pytest.mark.parametrize(
    ("row_type", "values", "row"),
    [
        ("int8", [-1, -0.5, 0, 126.5], "00 38 00 bc 00 01 02 ff"),
        ("int4", [-1, -0.5, 0, 6.5], "00 38 00 bc 10 f2"),
        ("int2", [-1, -0.5, 0, 0.5], "00 38 00 bc e4"),
        ("int4", [2, 2, 2], "00 3c 00 40 00 00"),
    ],
)
def test_known_encodings(row_type, values, row):
    table = nk.EmbeddingTable.from_float(np.float32([values]), row_type, row_alignment=1)
    assert table.data.tobytes().hex(" ") == row


@pytest.mark.parametrize(
    ("row_type", "steps"),
    [
        ("fp32", 2**24),
        ("fp16", 2**10),
        ("int8", 255),
        ("int4", 15),
        ("int2", 3),
        ("fp8", 32),
        ("int8_f32", 255),
    ],
)
@pytest.mark.parametrize("dim", [1, 7, 128])
def test_a_round_trip_is_within_half_a_step(device, row_type, steps, dim):
    values = np.random.default_rng(0).uniform(-1, 1, (3000, dim)).astype(np.float32)
    table = nk.EmbeddingTable.from_float(device.array(values), row_type)
    assert (table.rows, table.dim, table.row_type, table.data.shape[1] % 16) == (
        3000,
        dim,
        row_type,
        0,
    )
    np.testing.assert_allclose(table.to_float(), reference.decode(table), atol=1e-7)
    assert np.abs(table.to_float() - values).max() <= 1 / steps + (
        1.5e-3 if "int" in row_type else 0
    )


@pytest.mark.parametrize("row_type", INTEGER_TYPES)
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_small_offset_and_constant_rows_are_within_half_a_step(row_type, dtype):
    values = hard_rows().astype(dtype)
    assert_within_half_a_step(nk.EmbeddingTable.from_float(values, row_type), values)


@pytest.mark.parametrize("row_type", INTEGER_TYPES)
@given(row=st.lists(st.floats(-65504, 65504), min_size=1, max_size=9), shrink=st.integers(0, 40))
def test_any_row_is_within_half_a_step(row_type, row, shrink):
    values = np.array([row, np.ldexp(row, -shrink), row[0] + np.ldexp(row, -shrink)])
    values = values.clip(-65504, 65504)
    assert_within_half_a_step(nk.EmbeddingTable.from_float(values, row_type), values)


@pytest.mark.parametrize("row_type", INTEGER_TYPES)
def test_updated_rows_are_within_half_a_step(device, row_type):
    values = hard_rows().astype(np.float32)
    table = nk.EmbeddingTable.from_float(np.zeros_like(values), row_type)
    cache, rows = nk.EmbeddingCache([table], device=device.name), np.arange(len(values))
    cache.update(0, rows, values)
    assert_within_half_a_step(table, values)
    found = cache.lookup(device.array(rows), device.array([0, len(rows)]), mode="none")
    np.testing.assert_array_equal(device.numpy(found), table.to_float())


def test_int8_rows_of_small_values_keep_their_precision():
    values = 1e-5 * np.random.default_rng(0).standard_normal((200, 64), np.float32)
    found = nk.EmbeddingTable.from_float(values, "int8").to_float()
    assert np.linalg.norm(found - values) < 0.01 * np.linalg.norm(values)


@pytest.mark.parametrize("row_type", reference.ROW_TYPES)
@pytest.mark.parametrize("value", [1e39, -1e39, 1e308])
def test_float64_beyond_a_type_is_refused(row_type, value):
    limit = "480" if row_type == "fp8" else "float32's" if "32" in row_type else "float16's"
    with pytest.raises(ValueError, match=f"{row_type} cannot hold in row 1.*{limit}"):
        nk.EmbeddingTable.from_float(np.array([[0, 1], [value, 1]]), row_type)


@pytest.mark.parametrize(("row_type", "dtype"), [("fp32", np.float32), ("fp16", np.float16)])
def test_float_rows_round_once_and_keep_special_values(row_type, dtype):
    values = np.array([[1 + 2**-11 + 2**-40, np.inf, -np.inf, np.nan]])
    found = nk.EmbeddingTable.from_float(values, row_type).to_float()
    np.testing.assert_array_equal(found, values.astype(dtype))


@pytest.mark.parametrize(
    ("row_type", "value"),
    [
        ("int8", np.nan),
        ("int4", np.inf),
        ("int8", -1e6),
        ("fp16", 1e6),
        ("fp8", 496),
        ("fp8", np.nan),
        ("fp8", -np.inf),
        ("int8_f32", np.nan),
        ("int8_f32", -np.inf),
    ],
)
@pytest.mark.parametrize("column", [0, 5, 33])  # in a vector, and after the last
def test_values_that_a_type_cannot_hold_are_refused(row_type, value, column):
    values = np.ones((3000, 35), np.float32)
    values[[1001, 2999], column] = value
    with pytest.raises(ValueError, match="in row 1001;"):
        nk.EmbeddingTable.from_float(values, row_type)


@pytest.mark.parametrize("row_type", reference.ROW_TYPES)
@pytest.mark.parametrize(("dim", "alignment"), [(1, 8), (5, 16), (33, 16), (16, 256)])
def test_padding_is_zero_and_changes_no_value(row_type, dim, alignment):
    values = np.random.default_rng(0).standard_normal((40, dim), np.float32)
    np.full(40 * 256 + 256, 255, np.uint8)  # which the table's memory is likely to reuse
    padded, bare = (
        nk.EmbeddingTable.from_float(values, row_type, row_alignment=size).data
        for size in (alignment, 1)
    )
    np.testing.assert_array_equal(padded, np.pad(bare, ((0, 0), (0, -bare.shape[1] % alignment))))


def test_known_fp8_values():
    data = np.frombuffer(bytes.fromhex("38 c0 01 7f"), np.uint8)[None]
    assert nk.EmbeddingTable(data, "fp8", 4).to_float().tolist() == [[1, -2, 2**-9, 480]]


def test_fp8_rounds_to_the_nearest_and_ties_to_even():
    codes = np.arange(256, dtype=np.uint8).reshape(2, 128)
    values = reference.decode(nk.EmbeddingTable(codes, "fp8", 128))
    below, middles = codes[:, :-1], (values[:, :-1] + values[:, 1:]) / 2
    for source, expected in (
        (values, codes),
        (middles * (1 - 1e-12), below),
        (middles, below + below % 2),
        (middles * (1 + 1e-12), below + 1),
    ):
        table = nk.EmbeddingTable.from_float(source, "fp8", row_alignment=1)
        np.testing.assert_array_equal(table.data, expected)


@pytest.mark.parametrize("row_type", [*INTEGER_TYPES, "int8_f32"])
def test_float32_gets_the_codes_that_float64_does(row_type):
    """Many of these values are midway between two codes, or within a rounding of it."""
    rng, top = np.random.default_rng(0), 2 ** int(row_type[3]) - 1
    steps = rng.integers(0, top, (4000, 50)) + 0.5 + rng.choice([0, 1e-5, -1e-5, 0.3], (4000, 50))
    steps[:, :2] = 0, top
    values = np.float32(steps * np.float16(rng.uniform(0, 0.1, (4000, 1))) - 1)
    narrow, wide = (nk.EmbeddingTable.from_float(values.astype(t), row_type) for t in "fd")
    np.testing.assert_array_equal(narrow.data, wide.data)


@pytest.mark.parametrize("magnitude", [1e-42, 1e-20, 1, 1e33])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_int8_f32_rows_are_within_half_a_step(magnitude, dtype):
    values = (hard_rows() * magnitude).astype(dtype)
    table = nk.EmbeddingTable.from_float(values, "int8_f32", row_alignment=1)
    steps = table.data[:, -8:-4].copy().view(np.float32).astype(float)
    rounding = np.spacing(np.abs(values).max(axis=1, keepdims=True).astype(np.float32))
    assert (np.abs(reference.decode(table) - values) <= steps * 0.500001).all()
    assert (steps <= np.ptp(values, axis=1, keepdims=True) / 255 + 2 * rounding).all()


@pytest.mark.parametrize(
    ("data", "row_type", "dim", "error", "message"),
    [
        (np.zeros((2, 7), np.uint8), "int8", 4, ValueError, "7 bytes; expected at least 8"),
        (np.zeros((2, 8), np.int8), "int8", 4, TypeError, "dtype int8"),
        (np.zeros(8, np.uint8), "int8", 4, ValueError, "2-D"),
        (np.zeros((2, 8), np.uint8), "fp4", 4, ValueError, "row_type is 'fp4'"),
        (np.zeros((2, 8), np.uint8), "int8", 0, ValueError, "dim is 0"),
    ],
)
def test_bad_tables_are_refused(data, row_type, dim, error, message):
    with pytest.raises(error, match=message):
        nk.EmbeddingTable(data, row_type, dim)


def test_a_known_prepacked_row():
    packed = np.frombuffer(bytes.fromhex("10 f2 00 38 00 bc"), np.uint8)[None]
    table = nk.EmbeddingTable.from_torch_prepacked(packed, "int4")
    assert table.to_float().tolist() == [[-1, -0.5, 0, 6.5]]


@pytest.mark.parametrize(
    ("packed", "row_type", "message"),
    [
        (np.zeros((2, 8), np.uint8), "int8", "packed has rows of 8 bytes"),
        (np.zeros((2, 12), np.uint8), "fp16", "row_type is 'fp16'"),
        (np.float32([[0, 1, 0], [0, 1, 1e6]]).view(np.uint8), "int8", "cannot hold in row 1"),
    ],
)
def test_bad_prepacked_rows_are_refused(packed, row_type, message):
    with pytest.raises(ValueError, match=message):
        nk.EmbeddingTable.from_torch_prepacked(packed, row_type)


@pytest.mark.parametrize("row_type", reference.ROW_TYPES)
def test_a_table_without_rows(device, row_type):
    table = nk.EmbeddingTable.from_float(np.zeros((0, 3)), row_type)
    assert table.to_float().shape == (0, 3)
    for placement in ("cache", "device"):
        cache = nk.EmbeddingCache([table], device=device.name, placement=placement)
        assert cache.lookup([-1], [0, 1]).tolist() == [[0] * 3]
