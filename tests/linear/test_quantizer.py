import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from numbakern.linear.quantizer import api
from tests.linear import reference

pytestmark = pytest.mark.kernels

#: The relative errors of ggml 1.0's `ggml_quantize_chunk` on each of `distributions`.
GGML_ERRORS = {
    "q8_0": (0.00537, 0.008625, 0.008772),
    "q5_1": (0.03797, 0.0481, 0.03503),
    "q5_0": (0.04297, 0.06496, 0.07132),
    "q4_1": (0.07829, 0.1024, 0.07215),
    "q4_0": (0.08608, 0.1277, 0.1389),
    "q6_k": (0.01789, 0.02617, 0.02725),
    "q5_k": (0.03621, 0.04674, 0.03538),
    "q4_k": (0.07139, 0.09222, 0.07386),
    "q3_k": (0.151, 0.1889, 0.1998),
    "q2_k": (0.2981, 0.354, 0.2521),
    "iq4_nl": (0.07642, 0.1004, 0.1085),
    "iq4_xs": (0.077, 0.1017, 0.1097),
    "mxfp4": (0.1138, 0.1387, 0.1485),
    "nvfp4": (0.1032, 0.09005, 0.09323),
    "q2_0": (0.7202, 0.6826, 0.668),
    "tq2_0": (0.8098, 0.796, 0.7925),
    "tq1_0": (0.8098, 0.796, 0.7925),
    "q1_0": (0.602, 0.7667, 0.7908),
}
#: The same given `IMPORTANCE`, by which the squares of errors and weights are then multiplied.
GGML_WEIGHTED_ERRORS = {
    "q8_0": (0.005381, 0.009515, 0.00905),
    "q5_1": (0.0265, 0.0384, 0.02993),
    "q5_0": (0.03513, 0.06225, 0.06651),
    "q4_1": (0.05418, 0.07606, 0.06352),
    "q4_0": (0.07147, 0.1188, 0.1284),
    "q6_k": (0.01469, 0.0252, 0.02384),
    "q5_k": (0.02909, 0.04333, 0.03054),
    "q4_k": (0.05538, 0.07944, 0.06366),
    "q3_k": (0.1202, 0.1704, 0.1737),
    "q2_k": (0.198, 0.2521, 0.2139),
    "iq4_nl": (0.06257, 0.09108, 0.09283),
    "iq4_xs": (0.06345, 0.09298, 0.09479),
    "mxfp4": (0.1135, 0.1424, 0.1509),
    "nvfp4": (0.1054, 0.09468, 0.09686),
    "q2_0": (0.7299, 0.7213, 0.667),
    "tq2_0": (0.8213, 0.8268, 0.8005),
    "tq1_0": (0.8213, 0.8268, 0.8005),
    "q1_0": (0.5996, 0.752, 0.7907),
}
IMPORTANCE = np.random.RandomState(1).lognormal(0, 1.5, 1024).astype(np.float32)


def distributions():
    """Normal, heavy-tailed and one-sided. NumPy promises never to change this generator."""
    rng, shape = np.random.RandomState(0), (64, 1024)
    found = rng.normal(0, 0.02, shape), rng.standard_t(3, shape), rng.lognormal(0, 1, shape)
    return [values.astype(np.float32) for values in found]


def round_trip(values, qtype, importance=None):
    return reference.decode(nk.quantize(values, qtype, importance=importance).to_ggml(), qtype)


@pytest.mark.parametrize("qtype", GGML_ERRORS)
def test_the_error_is_within_2_percent_of_ggmls(qtype):
    for values, error in zip(distributions(), GGML_ERRORS[qtype], strict=True):
        assert reference.relative_error(round_trip(values, qtype), values) < 1.02 * error


@pytest.mark.parametrize("qtype", GGML_WEIGHTED_ERRORS)
def test_the_weighted_error_is_within_2_percent_of_ggmls(qtype):
    roots = np.sqrt(IMPORTANCE)
    for values, error in zip(distributions(), GGML_WEIGHTED_ERRORS[qtype], strict=True):
        found = round_trip(values, qtype, IMPORTANCE)
        assert reference.relative_error(found * roots, values * roots) < 1.02 * error


@pytest.mark.parametrize("qtype", ["q4_0", "q4_1", "q4_k", "q6_k", "nvfp4"])
def test_inputs_without_importance_keep_their_weights(qtype):
    values = distributions()[1]
    plain = round_trip(values, qtype)
    for alike in (0, 1e-300, 1e300):
        np.testing.assert_array_equal(round_trip(values, qtype, np.full(1024, alike)), plain)
    some = round_trip(values, qtype, np.arange(1024) % 256 // 128)
    assert reference.relative_error(some, values) < 1.3 * reference.relative_error(plain, values)


@pytest.mark.parametrize(
    ("shape", "importance", "message"),
    [
        ((2, 32), np.ones(31), r"shape \(31,\); expected \(32,\) to"),
        ((2, 32), np.ones((2, 32)), r"shape \(2, 32\); expected \(32,\) to"),
        ((3, 2, 32), np.ones((2, 32)), r"expected \(32,\) or \(3, 32\)"),
        ((2, 32), [1] * 31 + [-1], "importance has -1.0"),
        ((2, 32), np.full(32, np.nan), "importance has nan"),
        ((2, 32), np.full(32, np.inf), "importance has inf"),
        ((1, 1, 2, 32), None, "expected a 2-D or 3-D array"),
    ],
)
def test_bad_importance_is_refused(shape, importance, message):
    with pytest.raises(ValueError, match=message):
        nk.quantize(np.ones(shape), "q4_0", importance=importance)


@pytest.mark.parametrize("shape", [None, (64,), (3, 64)])
def test_a_stack_is_its_experts_matrices(device, shape):
    rng = np.random.default_rng(0)
    values, importance = rng.standard_normal((64, 3, 5), np.float32), shape and rng.random(shape)
    on_device = shape and device.array(importance)
    stack = nk.quantize(device.array(values).transpose(1, 2, 0), "q4_1", importance=on_device)
    assert stack.shape == (3, 5, 64) and stack.device.startswith(device.name)
    for expert, matrix in enumerate(stack):
        own = shape and np.broadcast_to(importance, (3, 64))[expert]
        alone = nk.quantize(values[:, expert].T, "q4_1", importance=own)
        np.testing.assert_array_equal(device.numpy(matrix.to_ggml()), alone.to_ggml())
    values[0, 2, 4] = np.nan
    with pytest.raises(ValueError, match="in row 4 of expert 2"):
        nk.quantize(values.transpose(1, 2, 0), "q4_1")


@pytest.mark.parametrize("qtype", ["q2_0", "tq2_0", "tq1_0", "q1_0"])
def test_ternary_and_binary_weights_lose_nothing(qtype):
    levels = [-0.375, 0.375] if qtype == "q1_0" else [-0.375, 0, 0.375]
    values = np.random.default_rng(0).choice(levels, (20, 512))
    np.testing.assert_array_equal(round_trip(values, qtype), values)


def test_nvfp4_scales_are_never_signed_or_nan():
    values = distributions()[1] * np.logspace(-8, 1, 64)[:, None]
    values[-1, 0] = 6 * 448
    assert nk.quantize(values, "nvfp4").to_ggml().reshape(-1, 36)[:, :4].max() == 0x7E


def test_f8_is_the_nearest_value():
    every = reference.decode(np.arange(0x7F, dtype=np.uint8), "f8_e4m3")
    values = np.random.default_rng(0).lognormal(0, 3, (4, 100)).clip(0, 448).astype(np.float32)
    nearest = every[np.abs(values[..., None] - every).argmin(axis=-1)]
    np.testing.assert_array_equal(round_trip(-values, "f8_e4m3"), -nearest)


@pytest.mark.parametrize("qtype", ["q8_0", "f32", "f16", "bf16"])
def test_some_types_get_the_bytes_that_gguf_writes(device, qtype):
    values = np.random.default_rng(0).standard_normal((300, 96), np.float32)
    values[0], values[1], values[2] = 0, values[1] * 1e-6, np.arange(96) % 32 - 15.5
    values[2, ::32] = 127  # a scale of 1, so that the other weights are ties
    w = nk.quantize(device.array(values), qtype)
    expected = gguf.quantize(values, reference.ggml_type(qtype)).view(np.uint8)
    np.testing.assert_array_equal(device.numpy(w.to_ggml()), expected)


@pytest.mark.parametrize("qtype", GGML_ERRORS)
@given(rows=st.integers(1, 40), blocks=st.integers(1, 5), seed=st.integers(0, 1000))
def test_a_block_gets_the_same_bytes_wherever_it_lies(qtype, rows, blocks, seed):
    block = reference.block_weights(qtype)
    values = np.random.default_rng(seed).standard_normal((rows, blocks * block), np.float32)
    alone = nk.quantize(values.reshape(-1, block)[::-1], qtype).to_ggml()[::-1]
    np.testing.assert_array_equal(nk.quantize(values, qtype).to_ggml(), alone.reshape(rows, -1))


@pytest.mark.parametrize("qtype", sorted(GGML_ERRORS.keys() - {"q1_0"}))  # which has no zero
def test_flat_blocks_and_lone_weights(qtype):
    values = np.zeros((6, 256), np.float32)
    values[1], values[2], values[3, 77], values[4, 200], values[5] = 3, -3, 3, -3, 1e-44
    np.testing.assert_allclose(round_trip(values, qtype), values, rtol=0, atol=0.03)
    assert not round_trip(values, qtype)[0].any()


def tiny_weights():
    """Rows of several shapes, at sizes that take every type's scales through underflow."""
    rng = np.random.default_rng(0)
    sizes = np.append(np.logspace(-45, -11, 70), np.logspace(-10, -3, 280))[:, None]
    normal = rng.standard_normal((len(sizes), 256))
    shapes = [
        *(normal, np.abs(normal), -np.abs(normal), normal + 5, normal - 5, np.sign(normal)),
        *(normal**5, normal * (normal > 2), np.ones(256), normal * np.logspace(-4, 0, 256)),
    ]
    # Q8_0's scale is just over half of the smallest half here, so that rounding doubles it.
    doubled = normal / np.abs(normal).reshape(-1, 8, 32).max(axis=2).repeat(32, axis=1)
    doubled *= 127 * 2.0**-25 * rng.uniform(1, 1.003, sizes.shape)
    return np.vstack([*(sizes * shape for shape in shapes), doubled]).astype(np.float32)


def is_worse_than_zeros(found, values, block):
    found, values = (array.astype(np.float64).reshape(-1, block) for array in (found, values))
    return ~(((found - values) ** 2).sum(axis=1) <= (values**2).sum(axis=1))


@pytest.mark.parametrize("qtype", ["f32", "f16", "bf16", *GGML_ERRORS])
def test_no_block_of_tiny_weights_is_worse_than_zeros(qtype):
    values, block = tiny_weights(), reference.block_weights(qtype)
    assert not is_worse_than_zeros(round_trip(values, qtype), values, block).any()


def test_q8_0_leaves_ggmls_bytes_only_where_they_are_worse_than_zeros():
    values = tiny_weights()
    values = values[np.abs(values).max(axis=1) > 1e-20]  # ggml's 1 / scale must not overflow
    theirs = gguf.quantize(values, reference.ggml_type("q8_0"))
    is_worse = is_worse_than_zeros(reference.decode(theirs, "q8_0"), values, 32)
    differs = (nk.quantize(values, "q8_0").to_ggml() != theirs).reshape(-1, 34).any(axis=1)
    assert is_worse.any()
    np.testing.assert_array_equal(differs, is_worse)


@pytest.mark.parametrize("qtype", ["q6_k", "q5_k", "q4_k", "q3_k", "q2_k"])
@pytest.mark.parametrize("deviation", [3e-6, 1e-5, 1e-4])
def test_parts_scales_make_up_for_a_block_scale_that_underflows(qtype, deviation):
    values = deviation * np.random.default_rng(0).standard_normal((64, 256), np.float32)
    error = reference.relative_error(round_trip(values, qtype), values)
    assert error < 1.25 * GGML_ERRORS[qtype][0]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_any_float_dtype_on_either_device(device, dtype):
    values = np.random.default_rng(0).standard_normal((256, 5)).astype(dtype)
    found = device.numpy(nk.quantize(device.array(values).T, "q4_k").to_ggml())
    np.testing.assert_array_equal(found, nk.quantize(values.T.astype("f4"), "q4_k").to_ggml())


def test_a_long_matrix_goes_in_chunks_and_shows_progress(monkeypatch, terminal):
    values = np.random.default_rng(0).standard_normal((4000, 32), np.float32)
    whole = nk.quantize(values, "q4_1").to_ggml()
    assert not terminal.getvalue()
    monkeypatch.setattr(api, "_THREAD_WEIGHTS", 1)
    np.testing.assert_array_equal(nk.quantize(values, "q4_1").to_ggml(), whole)
    assert "Quantizing:" in terminal.getvalue()
    values[3999, 0] = np.nan
    with pytest.raises(ValueError, match="in row 3999"):
        nk.quantize(values, "q4_1")


@pytest.mark.parametrize("weight", [np.nan, np.inf, -np.inf, 5e8, -3e38])
@pytest.mark.parametrize("qtype", ["f16", "f8_e4m3", *GGML_ERRORS])
def test_what_a_type_cannot_hold_is_refused(qtype, weight):
    values = np.ones((19, 256), np.float32)
    values[17, 40] = weight
    if qtype == "mxfp4" and np.isfinite(weight):  # whose scales reach as far as a float32
        assert round_trip(values, qtype)[17, 40] == pytest.approx(weight, rel=0.25)
        return
    with pytest.raises(ValueError, match="in row 17"):
        nk.quantize(values, qtype)


@pytest.mark.parametrize(
    "qtype", ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
)
def test_grid_types_are_refused_by_name(qtype):
    with pytest.raises(ValueError, match=f"'{qtype}', which has no quantizer"):
        nk.quantize(np.ones((1, 256)), qtype)


def test_partial_blocks_are_refused_and_no_blocks_are_not():
    with pytest.raises(ValueError, match="rows of 33; expected a multiple of 32"):
        nk.quantize(np.ones((1, 33)), "q8_0")
    for shape in ((0, 256), (3, 0), (0, 3, 256), (2, 0, 256)):
        assert nk.quantize(np.ones(shape), "q4_k").shape == shape
