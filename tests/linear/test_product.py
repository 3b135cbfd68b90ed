import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from numbakern.linear import api
from tests.linear import reference
from tests.linear.reference import QTYPES, QUANTIZED, random_weights, relative_error

pytestmark = pytest.mark.kernels


def layer(device, qtype, rows=37, columns=512):
    rng = np.random.default_rng(0)
    data = random_weights(qtype, rows, columns, rng)
    return nk.QuantizedMatrix(device.array(data), qtype), data, rng


@pytest.mark.parametrize("precise", [False, True])
@pytest.mark.parametrize("qtype", QTYPES)
@given(
    rows=st.sampled_from([1, 4, 7, 8, 16, 17, 33, 150]),  # around both devices' tiles
    blocks=st.integers(1, 70),
    tokens=st.sampled_from([1, 2, 4, 5, 9]),  # around a set
    seed=st.integers(0, 1000),
)
def test_any_shape_matches_a_float64_product(device, qtype, precise, rows, blocks, tokens, seed):
    rng, block = np.random.default_rng(seed), reference.block_weights(qtype)
    columns = blocks * (block if block > 1 else 1 + seed % 31)
    data, x = (
        random_weights(qtype, rows, columns, rng),
        rng.standard_normal((tokens, columns), np.float32),
    )
    guarded = device.xp.full(tokens * rows + 64, 77, np.float32)
    out = guarded[32:-32].reshape(tokens, rows)
    nk.quantized_linear(
        device.array(x), nk.QuantizedMatrix(device.array(data), qtype), precise=precise, out=out
    )
    seen = x if precise or qtype not in QUANTIZED else reference.round_activations(x)
    # Against the size of the terms, since a lone result can cancel to nearly nothing.
    size = np.sqrt(
        np.square(seen, dtype=float) @ np.square(reference.decode(data, qtype), dtype=float).T
    )
    assert (np.abs(device.numpy(out) - reference.product(seen, data, qtype)) <= 1e-5 * size).all()
    assert (guarded[:32] == 77).all() and (guarded[-32:] == 77).all()


@pytest.mark.parametrize("qtype", QUANTIZED)
def test_accuracy_on_long_rows(device, qtype):
    w, data, rng = layer(device, qtype, 300, 16384)
    x = rng.standard_normal((3, 16384), np.float32)
    exact = reference.product(x, data, qtype)
    assert relative_error(device.numpy(nk.quantized_linear(device.array(x), w)), exact) < 0.0062
    assert (
        relative_error(device.numpy(nk.quantized_linear(device.array(x), w, precise=True)), exact)
        < 1e-5
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_the_result_is_the_float32_result_rounded_to_the_dtype_of_x(device, dtype):
    w, _, rng = layer(device, "q4_k")
    x, bias = rng.standard_normal((2, 3, 512)).astype(dtype), rng.standard_normal(37).astype(dtype)
    wide = device.numpy(nk.quantized_linear(device.array(x, np.float32), w)) + bias.astype(
        np.float32
    )
    found = device.numpy(nk.quantized_linear(device.array(x), w, device.array(bias)))
    assert found.dtype == dtype
    np.testing.assert_array_equal(found.astype(float), wide.astype(dtype).astype(float))


def test_a_token_gets_the_same_result_in_any_batch(device, monkeypatch):
    w, _, rng = layer(device, "q8_0", 100, 2080)
    x = device.array(rng.standard_normal((11, 2080), np.float32))
    together = nk.quantized_linear(x, w).tolist()
    assert [nk.quantized_linear(token, w).tolist() for token in x] == together
    monkeypatch.setattr(api, "_MOST_SCRATCH_BYTES", 1)  # one set of tokens at a time
    assert nk.quantized_linear(x, w).tolist() == together


def test_sums_beyond_a_half_do_not_overflow(device):
    twos = np.frombuffer(b"\x00\x3c" * 2 + b"\x01" * 8 + b"\x11" * 4 + b"\x33" * 128, np.uint8)
    w = nk.QuantizedMatrix(device.array(twos[None]), "q4_k")
    assert nk.quantized_linear(device.xp.full(256, 4096, np.float32), w).tolist() == pytest.approx(
        [2097152]
    )


@pytest.mark.parametrize(("code", "sign"), [(-128, 1), (-128, -1), (127, 1), (127, -1)])
def test_extreme_byte_products_do_not_saturate(device, code, sign):
    block = np.concatenate(
        [np.float16([1]).view(np.uint8), np.full(32, code, np.int8).view(np.uint8)]
    )
    w = nk.QuantizedMatrix(device.array(np.tile(block, (1, 3))), "q8_0")
    assert nk.quantized_linear(device.xp.full(96, sign, np.float32), w).tolist() == pytest.approx(
        [96 * code * sign]
    )


@pytest.mark.parametrize("qtype", ["q8_0", "q4_k", "f16"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_activation_spoils_its_own_token_only(device, qtype, poison):
    w, _, rng = layer(device, qtype)
    x = rng.standard_normal((3, 512), np.float32)
    x[1, 100], x[2] = poison, 0
    found = device.numpy(nk.quantized_linear(device.array(x), w))
    assert np.isfinite(found[0]).all() and not np.isfinite(found[1]).any() and not found[2].any()


def test_strided_overlapping_and_empty_arrays(device):
    w, _, rng = layer(device, "q8_0", 64, 64)
    x = device.array(rng.standard_normal((64, 5), np.float32)).T
    expected = nk.quantized_linear(x.copy(), w).tolist()
    assert nk.quantized_linear(x, w).tolist() == expected
    in_place = x.copy()
    assert nk.quantized_linear(in_place, w, out=in_place).tolist() == expected
    assert nk.quantized_linear(x[:0], w).shape == (0, 64)
    no_rows, no_columns = (
        nk.QuantizedMatrix(device.xp.zeros(s, np.uint8), "q8_0") for s in ((0, 68), (2, 0))
    )
    assert nk.quantized_linear(x, no_rows).shape == (5, 0)
    assert nk.quantized_linear(x[:1, :0], no_columns, [1, 2]).tolist() == [[1, 2]]


def test_bad_arguments_are_named(device):
    w, data, _ = layer(device, "q4_k")
    x = device.xp.zeros(512, np.float32)
    with pytest.raises(ValueError, match=r"x has shape \(288,\); expected \(\.\.\., 512\)"):
        nk.quantized_linear(x[: data.shape[1]], w)
    with pytest.raises(TypeError, match="w is of type ndarray"):
        nk.quantized_linear(x, data)
    with pytest.raises(TypeError, match="x has dtype int32"):
        nk.quantized_linear(x.astype(np.int32), w)
    with pytest.raises(ValueError, match=r"bias has shape \(3,\); expected \(37,\)"):
        nk.quantized_linear(x, w, x[:3])
