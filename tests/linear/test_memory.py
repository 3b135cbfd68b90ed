"""Very large matrices, and how much memory a matrix and a product take."""

import tracemalloc

import numpy as np
import pytest

import numbakern as nk
from tests.linear import reference
from tests.linear.reference import QTYPES, random_weights


def test_a_matrix_over_2_gib(device):
    rng, rows, columns = np.random.default_rng(0), 233_100, 16384
    distinct = random_weights("q4_k", 3, columns, rng)
    data = device.xp.zeros((rows, distinct.shape[1]), np.uint8)
    assert data.nbytes > 2**31 + distinct.nbytes
    chosen = [0, rows - 2, rows - 1]
    data[chosen] = device.array(distinct)
    w, x = nk.QuantizedMatrix(data, "q4_k"), rng.standard_normal((2, columns), np.float32)
    del data
    for tokens in (1, 2):
        expected, in_halves = np.zeros((tokens, rows)), reference.uses_halves(device, tokens)
        seen = x[:tokens] if in_halves else reference.round_activations(x[:tokens])
        expected[:, chosen] = reference.product(seen, distinct, "q4_k")
        found = device.numpy(nk.quantized_linear(device.array(x[:tokens]), w))
        np.testing.assert_allclose(found, expected, rtol=0, atol=0.3 if in_halves else 1e-3)
    last = device.numpy(nk.dequantize(w, chosen))
    np.testing.assert_array_equal(last, reference.decode(distinct, "q4_k"))


def traced(call):
    """The host memory that a call still holds at its end, and the most that it held."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("qtype", QTYPES)
def test_repacked_weights_stay_within_15_percent_of_their_size(qtype):
    columns = 256 if reference.block_weights(qtype) == 256 else 544
    data = random_weights(qtype, 2001, columns, np.random.default_rng(0))
    nk.dequantize(nk.QuantizedMatrix(data, qtype), [0])  # compiles
    w = nk.QuantizedMatrix(data, qtype)
    held, _ = traced(lambda: nk.dequantize(w, [0]))
    assert w.nbytes <= held < 1.15 * w.nbytes


def test_scratch_stays_under_256_mb_for_a_long_batch():
    w = nk.quantize(np.ones((1, 8192)), "f16")
    x = np.ones((10_000, 8192), np.float16)
    nk.quantized_linear(x[:2], w)
    out = np.zeros((len(x), 1), np.float16)
    _, peak = traced(lambda: nk.quantized_linear(x, w, out=out))
    assert peak < 256e6 and (out == 8192).all()
