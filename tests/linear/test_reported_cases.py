"""Small inputs for faults that have been reported against other quantized matrix products."""

import gguf
import numpy as np
import pytest

import numbakern as nk

pytestmark = pytest.mark.kernels

ONE = np.float16(1).tobytes()
Q4_0_ONES = ONE + b"\x99" * 16
Q4_K_TWOS = ONE + ONE + b"\x01" * 8 + b"\x11" * 4 + b"\x33" * 128


@pytest.fixture(params=[1, 2, 8, 20, 40], ids="{} tokens".format)
def results(request, device):
    """The distinct results of equal rows and a constant input, in each product kernel."""

    def multiply(row, qtype, value, rows=1):
        data = np.tile(np.frombuffer(row, np.uint8), (rows, 1))
        w, tokens = nk.QuantizedMatrix(device.array(data), qtype), request.param
        guarded = device.xp.full((tokens + 64, rows), -1, np.float32)
        x = device.xp.full((tokens, w.shape[1]), value, np.float32)
        nk.quantized_linear(x, w, out=guarded[:tokens])
        assert (guarded[tokens:] == -1).all()
        return np.unique(device.numpy(guarded[:tokens])).tolist()

    return multiply


def test_an_activation_sum_beyond_a_half_does_not_overflow(results):
    assert results(Q4_K_TWOS, "q4_k", 4096) == pytest.approx([2097152])
    assert results(ONE + ONE + b"\x11" * 16, "q4_1", 4096) == pytest.approx([262144])


def test_byte_products_do_not_saturate(results):
    assert results(ONE + b"\xff" * 16, "iq4_nl", 1) == pytest.approx([3616])


def test_the_last_of_an_odd_number_of_blocks_counts(results):
    assert results((ONE + b"\x88" * 16) * 3, "iq4_nl", 1) == pytest.approx([96])
    assert results((b"\x80" + b"\x11" * 16) * 3, "mxfp4", 1) == pytest.approx([96])


@pytest.mark.parametrize("rows", [1, 4, 33])
def test_rows_that_do_not_fill_a_tile(results, rows):
    assert results(Q4_0_ONES, "q4_0", 1, rows) == pytest.approx([32])


def test_a_type_without_a_kernel_is_named_when_the_layer_is_built(device):
    with pytest.raises(ValueError, match="Q8_K, which has no kernel"):
        nk.QuantizedMatrix(device.xp.zeros((1, 292), np.uint8), gguf.GGMLQuantizationType.Q8_K)


def test_packed_bytes_are_not_taken_for_weights(device):
    w = nk.QuantizedMatrix(device.xp.zeros((2, 2940), np.uint8), "q6_k")
    assert w.shape == (2, 3584)
    with pytest.raises(ValueError, match=r"x has shape \(2940,\); expected \(\.\.\., 3584\)"):
        nk.quantized_linear(device.xp.zeros(2940, np.float32), w)
