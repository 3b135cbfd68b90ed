import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from numbakern.linear import api
from numbakern.runtime import lang as nl
from tests.linear import reference
from tests.linear.reference import QTYPES, QUANTIZED, random_weights, relative_error
from tests.runtime.subprocesses import run_python

pytestmark = pytest.mark.kernels


def layer(device, qtype, rows=37, columns=512):
    rng = np.random.default_rng(0)
    data = random_weights(qtype, rows, columns, rng)
    return nk.QuantizedMatrix(device.array(data), qtype), data, rng


def check_product(device, data, qtype, x, precise, terms_add_up=False):
    """Against the size of the terms, since a lone result can cancel to nearly nothing."""
    guarded = device.xp.full(len(x) * len(data) + 64, 77, np.float32)
    out, w = guarded[32:-32].reshape(len(x), -1), nk.QuantizedMatrix(device.array(data), qtype)
    nk.quantized_linear(device.array(x), w, precise=precise, out=out)
    quantize_x = not precise and qtype in QUANTIZED
    weights = reference.decode(data, qtype).astype(float)
    in_halves = quantize_x and reference.uses_halves(device, len(x))
    seen = (reference.round_activations(x) if quantize_x and not in_halves else x).astype(float)
    size = np.abs(seen) @ np.abs(weights).T if terms_add_up else np.sqrt(seen**2 @ weights.T**2)
    tolerance = 4e-3 if in_halves else 1e-5
    assert (np.abs(device.numpy(out) - seen @ weights.T) <= tolerance * size).all()
    assert (guarded[:32] == 77).all() and (guarded[-32:] == 77).all()


@pytest.mark.parametrize("precise", [False, True])
@pytest.mark.parametrize("qtype", QTYPES)
@given(
    rows=st.sampled_from([1, 4, 7, 8, 16, 17, 33, 65, 150]),  # around both devices' tiles
    blocks=st.integers(1, 70),
    tokens=st.sampled_from([1, 1, 2, 4, 5, 9, 16, 17, 33, 65, 130]),  # around their token tiles
    seed=st.integers(0, 1000),
)
def test_any_shape_matches_a_float64_product(device, qtype, precise, rows, blocks, tokens, seed):
    rng, block = np.random.default_rng(seed), reference.block_weights(qtype)
    columns = blocks * (block if block > 1 else 1 + seed % 31)
    x = rng.standard_normal((tokens, columns), np.float32)
    check_product(device, random_weights(qtype, rows, columns, rng), qtype, x, precise)


@pytest.mark.parametrize("precise", [False, True])
@pytest.mark.parametrize("tokens", [1, 3, 33])
@pytest.mark.parametrize("qtype", QUANTIZED)
@given(
    pattern=st.lists(st.sampled_from([0x00, 0xFF, 0x80, 0x7F, 0x88, 0x77, 0x0F]), min_size=1),
    half=st.sampled_from([0, 2**-24, 1, -65504, 65504]),
    signs=st.lists(st.sampled_from([-1, 1]), min_size=1, max_size=4),
    size=st.sampled_from([2.0**-40, 1, 2.0**40]),
)
def test_extreme_blocks_neither_saturate_nor_overflow(
    device, qtype, tokens, precise, pattern, half, signs, size
):
    columns = 3 * reference.block_weights(qtype)
    data = np.resize(np.uint8(pattern), (9, reference.row_bytes(qtype, columns)))
    reference.set_scales(data, qtype, half)
    x = np.resize(np.float32(signs) * np.float32(size), (tokens, columns))
    check_product(device, data, qtype, x, precise, terms_add_up=True)


@pytest.mark.skipif(not nl.VNNI, reason="only AVX-512 hides the AVX2 code from the other tests")
def test_the_avx2_code_too():
    chosen = "cpu and False and (any_shape or extreme_blocks)"
    assert " passed" in run_python("-m", "pytest", __file__, "-k", chosen, NUMBAKERN_SIMD="avx2")


@pytest.mark.parametrize("tokens", [1, 3, 33])
@pytest.mark.parametrize("power", [0, 1, 2, 127, 235])
def test_the_ends_of_a_power_of_two_scale(device, power, tokens):
    data = random_weights("mxfp4", 5, 32, np.random.default_rng(0))
    data[:, 0] = power
    x = np.full((tokens, 32), 2.0 ** (60 if power < 127 else -60), np.float32)
    check_product(device, data, "mxfp4", x, False, terms_add_up=True)


@pytest.mark.parametrize("shape", [(16384,), (3, 16384), (33, 16384)])
@pytest.mark.parametrize("qtype", QTYPES)
def test_accuracy_on_long_rows(device, qtype, shape):
    w, data, rng = layer(device, qtype, 300, 16384)
    x = rng.standard_normal(shape, np.float32)
    exact = reference.product(x, data, qtype)
    rounded, precise = (nk.quantized_linear(device.array(x), w, precise=p) for p in (False, True))
    bound = 0.001 if reference.uses_halves(device, x.size // 16384) else 0.0065
    assert relative_error(device.numpy(rounded), exact) < (bound if qtype in QUANTIZED else 1e-5)
    assert relative_error(device.numpy(precise), exact) < 1e-5


@pytest.mark.parametrize("shape", [(512,), (2, 3, 512), (40, 512)])
@pytest.mark.parametrize("qtype", ["q4_k", "bf16"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_the_result_is_the_float32_result_rounded_to_the_dtype_of_x(device, dtype, qtype, shape):
    w, _, rng = layer(device, qtype)
    x, bias = rng.standard_normal(shape).astype(dtype), rng.standard_normal(37).astype(dtype)
    wide = device.numpy(nk.quantized_linear(device.array(x, np.float32), w))
    found = device.numpy(nk.quantized_linear(device.array(x), w, device.array(bias)))
    assert found.dtype == dtype
    expected = (wide + bias.astype(np.float32)).astype(dtype)
    # Tensor cores multiply weights and activations of one dtype as they are, and sum another way.
    last_place = 2.0**-7 * (
        device.name == "cuda" and (qtype, dtype) == ("bf16", ml_dtypes.bfloat16)
    )
    np.testing.assert_allclose(
        found.astype(float), expected.astype(float), last_place, last_place / 64
    )


@pytest.mark.parametrize(("rows", "columns"), [(70_001, 64), (1100, 2080)])
@pytest.mark.parametrize("tokens", [1, 20, 70])
def test_many_rows_with_a_bias(device, rows, columns, tokens):
    """On a GPU, the first shape has whole panels, and the second only split ones."""
    w, data, rng = layer(device, "q5_0", rows, columns)
    x, bias = rng.standard_normal((tokens, columns), np.float32), rng.random(rows, np.float32)
    found = device.numpy(nk.quantized_linear(device.array(x), w, device.array(bias)))
    in_halves = reference.uses_halves(device, tokens)
    expected = reference.product(x if in_halves else reference.round_activations(x), data, "q5_0")
    np.testing.assert_allclose(found, expected + bias, rtol=0, atol=2e-3 if in_halves else 1e-5)


def test_a_batch_changes_only_the_order_of_a_tokens_sums(device, monkeypatch):
    w, _, rng = layer(device, "q8_0", 100, 2080)
    x = device.array(rng.standard_normal((70, 2080), np.float32))
    together, bound = (
        device.numpy(nk.quantized_linear(x, w)),
        1e-6 if device.name == "cpu" else 1e-5,
    )
    fewest = x.reshape(-1, 1 + reference.uses_halves(device, 2), 2080)
    alone = np.concatenate([device.numpy(nk.quantized_linear(some, w)) for some in fewest])
    assert relative_error(alone, together) < bound
    monkeypatch.setattr(api, "_MOST_INPUTS", 60_000)  # chunks of at most 25 tokens
    assert relative_error(device.numpy(nk.quantized_linear(x, w)), together) < bound


@pytest.mark.parametrize("tokens", [3, 20, 70])
def test_a_token_ignores_its_place_and_the_size_of_the_others(device, tokens, monkeypatch):
    monkeypatch.setattr(api, "_MOST_INPUTS", 150_000)  # chunks of at most 64 tokens
    w, _, rng = layer(device, "q8_0", 100, 2080)
    x = rng.standard_normal((tokens, 2080), np.float32)
    sizes = np.float32(2) ** rng.integers(-80, 80, (tokens, 1)).astype(np.float32)
    expected = device.numpy(nk.quantized_linear(device.array(x), w)) * sizes
    found = device.numpy(nk.quantized_linear(device.array((x * sizes)[::-1]), w))
    np.testing.assert_array_equal(found[::-1], expected)


def test_no_chunk_of_a_long_batch_is_rounded_as_a_short_one(cuda, monkeypatch):
    monkeypatch.setattr(api, "_MOST_INPUTS", 10 * 512)  # which would leave one token over
    w, _, rng = layer(cuda, "q8_0", 100, 256)
    x = cuda.array(rng.standard_normal((331, 256), np.float32))
    exact = cuda.numpy(nk.quantized_linear(x, w, precise=True))
    assert relative_error(cuda.numpy(nk.quantized_linear(x, w))[-1:], exact[-1:]) < 1e-3


@pytest.mark.parametrize("qtype", ["q4_0", "q6_k", "q4_k", "mxfp4"])
def test_scales_that_rise_and_fall_along_a_row(device, qtype):
    """Each token meets one block, and the first row's scales only rise."""
    rng, block = np.random.default_rng(0), reference.block_weights(qtype)
    powers = np.vstack([np.arange(40) - 24, *(rng.integers(-5, 5, 40) + n for n in range(-9, 9))])
    data = random_weights(qtype, len(powers), 40 * block, rng)
    reference.set_scales(data, qtype, 1.5 * 2.0 ** powers.reshape(-1, 1))
    x = np.repeat(np.eye(40, dtype=np.float32), block, axis=1)
    x *= rng.choice(np.float32([-1, 1]), x.shape)
    copies = 4000 if device.name == "cuda" else 1  # or else each block would be its own split
    w = nk.QuantizedMatrix(device.xp.tile(device.array(data), (copies, 1)), qtype)
    found = device.numpy(nk.quantized_linear(device.array(x), w)[:, -len(data) :])
    size = np.abs(x) @ np.abs(reference.decode(data, qtype)).T
    assert (np.abs(found - reference.product(x, data, qtype)) <= 1e-3 * size).all()


@pytest.mark.parametrize("qtype", ["q8_0", "q4_k", "f16"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("tokens", [3, 33])
def test_a_bad_activation_spoils_its_own_token_only(device, qtype, poison, tokens):
    w, _, rng = layer(device, qtype)
    x = rng.standard_normal((tokens, 512), np.float32)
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
