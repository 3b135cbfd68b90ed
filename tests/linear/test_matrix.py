"""Building, moving and decoding matrices."""

import copy
import gc
import weakref

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from tests.linear import reference
from tests.linear.reference import QTYPES, random_weights

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("qtype", QTYPES)
@given(rows=st.integers(1, 40), blocks=st.integers(1, 45), seed=st.integers(0, 1000))
def test_repacking_loses_nothing(device, qtype, rows, blocks, seed):
    columns = blocks * reference.block_weights(qtype)
    data = random_weights(qtype, rows, columns, np.random.default_rng(seed))
    w = nk.QuantizedMatrix(device.array(data), qtype)
    assert (w.shape, w.qtype, w.nbytes) == ((rows, columns), qtype, data.nbytes)
    np.testing.assert_array_equal(device.numpy(w.to_ggml()), data)
    np.testing.assert_array_equal(device.numpy(nk.dequantize(w)), reference.decode(data, qtype))
    np.testing.assert_array_equal(device.numpy(w.to_ggml()), data)


def test_every_half_is_read_and_written_exactly(device):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(16, -1)
    widened = nk.dequantize(nk.QuantizedMatrix(device.array(halves.view(np.uint8)), "f16"))
    np.testing.assert_array_equal(device.numpy(widened), halves.astype(np.float32))
    # Each half, and the floats on and beside each midpoint between two, for both narrow types.
    bits = np.arange(2**20, dtype=np.uint32)[:, None] << 12
    values = (bits + np.uint32([0, 1, 0xFFF])).view(np.float32).reshape(1024, -1)
    w = nk.QuantizedMatrix(device.array(values.view(np.uint8)), "f32")
    for dtype in (np.float16, ml_dtypes.bfloat16):
        with np.errstate(all="ignore"):
            found = device.numpy(nk.dequantize(w, dtype=dtype)).astype(np.float32)
            np.testing.assert_array_equal(found, values.astype(dtype).astype(np.float32))


def test_chosen_rows(device):
    data = random_weights("q4_k", 20, 1280, np.random.default_rng(0))
    w, full = nk.QuantizedMatrix(device.array(data), "q4_k"), reference.decode(data, "q4_k")
    found = device.numpy(nk.dequantize(w, device.array([[19, 0], [20, -1]], np.int32)))
    np.testing.assert_array_equal(found[0], full[[19, 0]])
    assert np.isnan(found[1]).all()
    assert nk.dequantize(w, []).shape == (0, 1280)
    assert nk.dequantize(w, [3], dtype="float64").dtype == np.float64


def test_moving_between_devices(device):
    data = random_weights("q8_0", 21, 96, np.random.default_rng(0))
    on_cpu = nk.QuantizedMatrix(data[::-1], "q8_0")
    moved = on_cpu.to(device.name)
    assert moved.device.startswith(device.name) and moved.to(device.name) is moved
    np.testing.assert_array_equal(
        device.numpy(nk.dequantize(moved)), reference.decode(data[::-1], "q8_0")
    )
    np.testing.assert_array_equal(copy.deepcopy(moved).to("cpu").to_ggml(), data[::-1])


def test_bytes_are_borrowed_until_first_use():
    data = random_weights("q8_0", 4, 32, np.random.default_rng(0)).copy()
    w, alive = nk.QuantizedMatrix(data, "q8_0"), weakref.ref(data)
    data[0, :2] = 0
    del data
    assert alive() is not None
    assert not nk.dequantize(w)[0].any()
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "qtype", ["Q4_K", "q4_K", 12, np.int32(12), gguf.GGMLQuantizationType.Q4_K]
)
def test_spellings_of_a_type(qtype):
    assert nk.QuantizedMatrix(np.zeros((1, 144), np.uint8), qtype).qtype == "q4_k"


@pytest.mark.parametrize(
    ("data", "qtype", "error", "message"),
    [
        (
            np.zeros((1, 144), np.uint8),
            gguf.GGMLQuantizationType.Q8_K,
            ValueError,
            "Q8_K, which has no kernel",
        ),
        (np.zeros((1, 144), np.uint8), "q4_k_m", ValueError, "'q4_k_m'"),
        (np.zeros((1, 144), np.uint8), None, TypeError, "qtype is None"),
        (np.zeros((1, 145), np.uint8), "q4_k", ValueError, "145 bytes; expected a multiple of 144"),
        (np.zeros(144, np.uint8), "q4_k", ValueError, "2-D"),
        (np.zeros((1, 144), np.float32), "q4_k", TypeError, "dtype float32; expected uint8"),
    ],
)
def test_bad_matrices_are_refused(data, qtype, error, message):
    with pytest.raises(error, match=message):
        nk.QuantizedMatrix(data, qtype)
