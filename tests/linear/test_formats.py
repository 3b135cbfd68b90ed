"""What random blocks are unlikely to reach, and the layouts that only our own reference knows."""

import numpy as np
import pytest

import numbakern as nk
from tests.linear import reference

pytestmark = pytest.mark.kernels


def dequantized(device, data, qtype):
    return device.numpy(nk.dequantize(nk.QuantizedMatrix(device.array(data), qtype)))


def test_every_f8_is_read_exactly_and_its_nans_spoil_a_product(device):
    data = np.uint8(np.arange(256)[:, None] + np.zeros(4))
    expected = reference.decode(data, "f8_e4m3")
    assert np.isnan(expected[[0x7F, 0xFF]]).all() and expected[0x7E, 0] == 448
    np.testing.assert_array_equal(dequantized(device, data, "f8_e4m3"), expected)
    w = nk.QuantizedMatrix(device.array(data), "f8_e4m3")
    for tokens in (1, 4):
        found = nk.quantized_linear(device.xp.eye(tokens, 4, dtype=np.float32), w)
        np.testing.assert_array_equal(device.numpy(found), expected.T[:tokens])


def test_every_nvfp4_scale(device):
    data = np.full((256, 36), 0xF1, np.uint8)
    data[:, :4] = np.arange(256)[:, None] + np.arange(4) & 0xFF
    np.testing.assert_array_equal(
        dequantized(device, data, "nvfp4"), reference.decode(data, "nvfp4")
    )


@pytest.mark.parametrize(
    ("qtype", "first_weights"),
    [("q1_0", [-2, -2, 2, -2, -2, 2, 2, 2, 2, -2]), ("q2_0", [-2, 0, 2, 4, 0, -2])],
)
def test_packed_codes_start_at_a_bytes_low_end(device, qtype, first_weights):
    block = np.uint8([[0x00, 0x40, 0b11100100, 0b00000001] + [0] * 14])  # a scale of 2
    assert dequantized(device, block, qtype)[0, : len(first_weights)].tolist() == first_weights
