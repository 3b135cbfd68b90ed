"""`expert_linear` and `moe`, against float64."""

import functools
import gc
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbakern as nk
from numbakern.linear.experts import api
from tests.linear import reference
from tests.linear.reference import QTYPES, relative_error
from tests.linear.test_stack import random_stack

seeds = st.integers(0, 2**16)
#: One token; a few for each expert; whole tiles; and over a CPU task's.
token_counts = st.sampled_from([1, 1, 2, 3, 7, 18, 70, 150])
routings = st.sampled_from(["uniform", "skewed", "one expert", "some skipped"])


def sigmoid(z):
    return 0.5 + 0.5 * np.tanh(z / 2)


ACTIVATIONS = {
    "silu": lambda g, u: g * sigmoid(g) * u,
    "gelu_tanh": lambda g, u: g / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3))) * u,
    "swiglu_oai": lambda g, u: (
        np.minimum(g, 7) * sigmoid(1.702 * np.minimum(g, 7)) * (np.clip(u, -7, 7) + 1)
    ),
}


def draw_ids(routing, tokens, k, experts, rng):
    ids = rng.integers(0, experts, (tokens, k))
    if routing == "skewed":
        return np.minimum(rng.geometric(0.6, ids.shape) - 1, experts - 1)
    if routing == "one expert":
        return np.full_like(ids, experts - 1)
    if routing == "some skipped":
        outside = rng.choice([-1, experts, 2**32, -(2**63)], ids.shape)
        return np.where(rng.random(ids.shape) < 0.4, outside, ids)
    return ids


def products(x, weights, ids, bias=None):
    """x: [T, in] or [T, k, in]."""
    x = np.broadcast_to(x if x.ndim == 3 else x[:, None], (*ids.shape, x.shape[-1]))
    y = np.zeros((*ids.shape, weights.shape[1]))
    for expert, w in enumerate(weights.astype(np.float64)):
        y[ids == expert] = x[ids == expert].astype(np.float64) @ w.T
        y[ids == expert] += 0 if bias is None else bias[expert]
    return y


def layer(x, gate, up, down, ids, weights, activation="silu", biases=(None,) * 3):
    hidden = ACTIVATIONS[activation](
        products(x, gate, ids, biases[0]), products(x, up, ids, biases[1])
    )
    return np.einsum("tkn,tk->tn", products(hidden, down, ids, biases[2]), weights)


def assert_close(found, expected, tolerance):
    assert found.shape == expected.shape
    assert np.linalg.norm(found.astype(np.float64) - expected) <= tolerance * np.linalg.norm(
        expected
    )


def make_stack(device, qtype, experts, rows, columns, seed=0):
    data, weights = random_stack(qtype, experts, rows, columns, seed)
    return nk.QuantizedExperts(device.array(data), qtype), weights


def unit_stack(device, qtype, experts, rows, columns, rng):
    """Its products with normal inputs are of the size at which the activation functions bend."""
    values = rng.standard_normal((experts * rows, columns), np.float32) * 3 / columns**0.5
    data = nk.quantize(values, qtype).to_ggml()
    weights = reference.decode(data, qtype).reshape(experts, rows, columns)
    return nk.QuantizedExperts(device.array(data.reshape(experts, rows, -1)), qtype), weights


@pytest.mark.kernels
@pytest.mark.parametrize("qtype", QTYPES)
@settings(max_examples=12)
@given(
    shape=st.tuples(st.integers(1, 6), st.integers(4, 150), st.integers(1, 3)),
    tokens=token_counts,
    k=st.integers(1, 3),
    routing=routings,
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    seed=seeds,
)
def test_expert_linear(device, qtype, shape, tokens, k, routing, flags, seed):
    (experts, rows, blocks), (precise, has_bias, is_shared) = shape, flags
    block, rng = reference.block_weights(qtype), np.random.default_rng(seed)
    columns = blocks * (block if block > 1 else 37)
    stack, weights = make_stack(device, qtype, experts, rows, columns, seed)
    ids = draw_ids(routing, tokens, k, experts, rng)
    x = rng.standard_normal((tokens, columns) if is_shared else (tokens, k, columns), np.float32)
    bias = rng.standard_normal((experts, rows), np.float32) if has_bias else None
    arguments = device.array(x), stack, device.array(ids), device.array(bias) if has_bias else None
    found = device.numpy(nk.expert_linear(*arguments, precise=precise))
    assert not found[(ids < 0) | (ids >= experts)].any()
    if precise or block == 1:
        assert_close(found, products(x, weights, ids, bias), 1e-5)
    elif reference.uses_halves(device, tokens):
        assert_close(found, products(x, weights, ids, bias), 4e-3)  # as for one matrix
    else:
        assert_close(found, products(reference.round_activations(x), weights, ids, bias), 1e-5)


@pytest.mark.kernels
@given(
    qtypes=st.tuples(*[st.sampled_from(["q8_0", "q4_0", "f16"])] * 3),
    shape=st.tuples(st.integers(1, 6), st.integers(1, 5), st.integers(1, 5)),
    tokens=token_counts,
    k=st.integers(1, 10),
    routing=routings,
    activation=st.sampled_from(list(ACTIVATIONS)),
    has_biases=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    flags=st.tuples(st.booleans(), st.booleans()),
    seed=seeds,
)
def test_moe(device, qtypes, shape, tokens, k, routing, activation, has_biases, flags, seed):
    (precise, is_merged), rng = flags, np.random.default_rng(seed)
    experts, inner = shape[0], shape[1] * (19 if qtypes[2] == "f16" else 32)
    hidden = shape[2] * (23 if qtypes[:2] == ("f16", "f16") else 32)
    gate, of_gate = unit_stack(device, qtypes[0], experts, inner * (1 + is_merged), hidden, rng)
    up, of_up = unit_stack(device, qtypes[1], experts, inner, hidden, rng)
    if is_merged:
        up, (of_gate, of_up) = None, np.split(of_gate, 2, axis=1)
    down, of_down = unit_stack(device, qtypes[2], experts, hidden, inner, rng)
    x, ids = rng.standard_normal((tokens, hidden), "f4"), draw_ids(routing, tokens, k, experts, rng)
    weights = rng.random((tokens, k), np.float32)
    biases = [
        rng.standard_normal((experts, rows), np.float32) if has else None
        for has, rows in zip(has_biases, (inner, inner, hidden), strict=True)
    ]
    expected = layer(x, of_gate, of_up, of_down, ids, weights, activation, biases)
    if is_merged and biases[0] is not None and (biases[1] is None or seed % 2):
        second = np.zeros_like(biases[0]) if biases[1] is None else biases[1]
        biases[:2] = np.hstack([biases[0], second]), None
    named = zip(("gate_bias", "up_bias", "down_bias"), biases, strict=True)
    options = {name: device.array(bias) for name, bias in named if bias is not None}
    weights[(ids < 0) | (ids >= experts)] = np.nan
    arguments = device.array(x), gate, up, down, device.array(ids), device.array(weights)
    call = functools.partial(nk.moe, *arguments, activation=activation, precise=precise, **options)
    found = device.numpy(call())
    assert_close(found, expected, 1e-5 if precise or set(qtypes) == {"f16"} else 0.025)
    for _ in range(2):  # by now through a plan
        np.testing.assert_array_equal(device.numpy(call()), found)


@pytest.fixture(scope="module")
def small(device):
    """Three stacks of 6 experts with a hidden size of 64, and their weights."""
    rng = np.random.default_rng(0)
    made = [unit_stack(device, "q8_0", 6, *shape, rng) for shape in ((96, 64), (96, 64), (64, 96))]
    return tuple(zip(*made, strict=True))


def request_of(tokens, k=3, seed=0):
    rng = np.random.default_rng(seed)
    x, ids = (
        rng.standard_normal((tokens, 64), np.float32),
        rng.integers(0, 6, (tokens, k), np.int32),
    )
    return x, ids, rng.random((tokens, k), np.float32)


def run(device, stacks, x, ids, weights, **options):
    arrays = map(device.array, (ids, weights))
    return device.numpy(nk.moe(device.array(x), *stacks, *arrays, **options))


def test_plans_follow_sizes_stacks_and_activations(device, small):
    stacks, floats = small
    for seed, (tokens, k) in enumerate([(5, 3), (6, 2), (1, 3), (1, 2), (40, 1), (9, 4)] * 3):
        x, ids, weights = request_of(tokens, k, seed)
        for activation in ("silu", "swiglu_oai"):
            for up in (1, 0):
                found = run(
                    device,
                    (stacks[0], stacks[up], stacks[2]),
                    x,
                    ids,
                    weights,
                    activation=activation,
                )
                expected = layer(x, floats[0], floats[up], floats[2], ids, weights, activation)
                assert relative_error(found, expected) < 0.025
        found = device.numpy(nk.expert_linear(device.array(x), stacks[0], device.array(ids)))
        assert relative_error(found, products(x, floats[0], ids)) < 0.01
    assert stacks[0]._plans["moe"] and stacks[0]._plans["expert_linear"]


def test_a_plan_keeps_no_other_stack_alive(device, small):
    (gate, up, down), _ = small
    down = down[:]
    for _ in range(40):
        run(device, (gate, up, down), *request_of(2))
    alive = weakref.ref(down)
    del down
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("tokens", [1, 9])
def test_slices_split_a_layer(device, small, tokens):
    (stacks, floats), (x, ids, weights) = small, request_of(tokens, 5)
    front = run(device, [stack[:2] for stack in stacks], x, ids, weights)
    back = run(device, [stack[:1:-1] for stack in stacks], x, 5 - ids, weights)
    assert relative_error(front + back, layer(x, *floats, ids, weights)) < 0.025


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_results_have_the_dtype_of_x(device, small, dtype):
    (stacks, floats), (x, ids, weights) = small, request_of(7)
    x, weights, bias = x.astype(dtype), weights.astype(dtype), np.resize(x, (6, 96)).astype(dtype)
    found = run(device, stacks, x, ids, weights, up_bias=device.array(bias), precise=True)
    expected = layer(
        x, *floats, ids, weights.astype(float), biases=(None, bias.astype(float), None)
    )
    assert found.dtype == dtype and relative_error(found, expected) < 0.003


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("tokens", [5, 80])
def test_a_nan_spoils_its_own_token_only(device, small, activation, tokens):
    x, ids, weights = request_of(tokens)
    clean = run(device, small[0], x, ids, weights, activation=activation)
    x[2, 7] = np.nan
    found = run(device, small[0], x, ids, weights, activation=activation)
    assert np.isnan(found[2]).all()
    np.testing.assert_array_equal(np.delete(found, 2, 0), np.delete(clean, 2, 0))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_functions_over_their_range(device, activation):
    g = np.float32([0, *(sign * 1.3**n for n in range(-40, 120) for sign in (1, -1))])
    u, one = np.resize(np.float32([-9, 0.5, 3, 20, -2]), g.shape), np.eye(2, dtype=np.float32)
    gate = nk.QuantizedExperts(device.array(one[None].view(np.uint8)), "f32")
    down = nk.QuantizedExperts(device.array(one[None, :, :1].copy().view(np.uint8)), "f32")
    ids, weights = np.zeros((len(g), 1), np.int32), np.ones((len(g), 1), np.float32)
    found = run(
        device, (gate, None, down), np.stack([g, u], 1), ids, weights, activation=activation
    )
    expected = ACTIVATIONS[activation](g.astype(float), u.astype(float))
    np.testing.assert_allclose(found[:, 0], expected, rtol=2e-5, atol=1e-12)


@pytest.mark.parametrize("tokens", [1, 4])
def test_experts_that_are_not_chosen_do_not_matter(device, tokens):
    values = np.ones((3, 9, 5), np.float32)
    values[0] = values[2] = np.nan
    stack = nk.QuantizedExperts(device.array(values.view(np.uint8)), "f32")
    x, bias = device.array(np.ones((tokens, 5), np.float32)), device.array(values[:, :, 0])
    found = device.numpy(nk.expert_linear(x, stack, [[1, 3, -1]] * tokens, bias))
    assert (found[:, 0] == 6).all() and not found[:, 1:].any()


@pytest.mark.parametrize("empty", ["tokens", "k", "experts", "inner", "hidden"])
@pytest.mark.parametrize("tokens", [1, 5])
def test_empty_sizes(device, empty, tokens):
    sizes = {"tokens": tokens, "k": 2, "experts": 3, "inner": 32, "hidden": 32} | {empty: 0}
    tokens, k, experts, inner, hidden = sizes.values()
    gate, down = (
        nk.QuantizedExperts(
            device.array(np.zeros((experts, rows, 34 * (columns // 32)), "u1")), "q8_0"
        )
        for rows, columns in ((inner, hidden), (hidden, inner))
    )
    x, ids = np.ones((tokens, hidden), np.float32), np.zeros((tokens, k), np.int32)
    bias = device.array(np.ones((experts, hidden), np.float32))
    found = run(device, (gate, gate, down), x, ids, ids + np.float32(1), down_bias=bias)
    np.testing.assert_array_equal(found, np.full(x.shape, k * (experts > 0)))
    assert nk.expert_linear(device.array(x), gate, device.array(ids)).shape == (tokens, k, inner)


def test_the_most_experts(device):
    values = np.arange(4096, dtype=np.float32).reshape(-1, 1, 1)
    stack = nk.QuantizedExperts(device.array(values.view(np.uint8)), "f32")
    ids = np.random.default_rng(0).integers(0, 4096, (300, 4))
    found = nk.expert_linear(device.array(np.ones((300, 1), np.float32)), stack, device.array(ids))
    np.testing.assert_array_equal(device.numpy(found)[..., 0], ids)


@pytest.mark.parametrize("precise", [False, True])
def test_a_long_batch_gives_what_its_halves_do(device, precise):
    """On a GPU, only the whole is gathered a token at a time. Results span several blocks."""
    rng, (stack, weights) = np.random.default_rng(0), make_stack(device, "q8_0", 5, 1100, 96)
    x = rng.standard_normal((300, 96), np.float32) * rng.lognormal(size=(300, 1)).astype("f4")
    ids = draw_ids("some skipped", 300, 3, 5, rng)
    whole, *halves = (
        device.numpy(
            nk.expert_linear(device.array(x[part]), stack, device.array(ids[part]), precise=precise)
        )
        for part in (np.s_[:], np.s_[:150], np.s_[150:])
    )
    assert_close(whole, products(x, weights, ids), 1e-5 if precise else 0.01)
    assert_close(whole, np.concatenate(halves), 1e-6)


@pytest.mark.parametrize("most_bytes", [1, 20_000])
def test_chunks_make_up_the_batch(device, small, monkeypatch, most_bytes):
    (stacks, floats), (x, ids, weights) = small, request_of(23)
    stacks = [stack[:] for stack in stacks]  # without plans
    monkeypatch.setattr(api, "_MOST_SCRATCH_BYTES", most_bytes)
    found = run(device, stacks, x, ids, weights)
    assert relative_error(found, layer(x, *floats, ids, weights)) < 0.025
    each = np.stack([x, 2 * x, -x], axis=1)
    found = device.numpy(nk.expert_linear(device.array(each), stacks[0], device.array(ids)))
    assert relative_error(found, products(each, floats[0], ids)) < 0.01


def test_scratch_stays_under_256_mb_for_a_long_batch():
    stack = nk.QuantizedExperts(np.ones((2, 1, 8192), np.float16).view(np.uint8), "f16")
    x, ids = np.ones((2500, 8192), np.float16), np.resize([0, 1, 1, 0], (2500, 4))
    nk.expert_linear(x[:9], stack, ids[:9])
    tracemalloc.start()
    try:
        found, (_, peak) = nk.expert_linear(x, stack, ids), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 256e6 and (found == 8192).all()


@pytest.mark.parametrize("tokens", [1, 6, 70])
def test_a_captured_graph_follows_new_ids(cuda, tokens):
    rng = np.random.default_rng(0)
    stacks = [unit_stack(cuda, "q4_0", 6, 64, 64, rng)[0] for _ in range(3)]
    x, ids, weights = map(cuda.array, request_of(tokens))
    with cuda.own_stream() as stream:
        cuda.xp.cuda.Device().synchronize()
        out = nk.moe(x, *stacks, ids, weights)
        stream.begin_capture()
        nk.moe(x, *stacks, ids, weights, out=out)
        graph = stream.end_capture()
        for routing in ("one expert", "uniform", "some skipped"):
            ids[...] = cuda.array(draw_ids(routing, tokens, 3, 6, rng).clip(-1, 6), np.int32)
            graph.launch(stream)
            np.testing.assert_array_equal(out.get(), nk.moe(x, *stacks, ids, weights).get())


def zeros(experts, rows, columns):
    return nk.QuantizedExperts(np.zeros((experts, rows, 4 * columns), np.uint8), "f32")


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"gate": zeros(2, 3, 4)[0]}, TypeError, "QuantizedMatrix; expected a QuantizedExperts"),
        ({"gate": zeros(4097, 3, 4)}, ValueError, "gate has 4097 experts; expected 4096 at most"),
        ({"up": zeros(3, 3, 4)}, ValueError, r"up has shape \(3, 3, 4\); expected \(2, 3, 4\)"),
        ({"up": None}, ValueError, "gate has 3 rows and up is None"),
        ({"down": zeros(2, 3, 4)}, ValueError, r"down has shape .*; expected \(2, 4, 3\)"),
        ({"x": np.ones((2, 4))}, ValueError, r"x has shape \(2, 4\); expected \(1, 4\)"),
        ({"ids": [0, 1]}, ValueError, "ids has shape .*; expected a 2-D array"),
        ({"ids": np.zeros((1, 2))}, TypeError, "ids has dtype float64"),
        ({"ids": [[0] * 4097]}, ValueError, "ids has 4097 for a token"),
        ({"weights": [[1]]}, ValueError, r"weights has shape \(1, 1\); expected \(1, 2\)"),
        ({"up_bias": np.ones(3)}, ValueError, r"up_bias has shape \(3,\); expected \(2, 3\)"),
        ({"activation": "relu"}, ValueError, "expected 'silu', 'gelu_tanh' or 'swiglu_oai'"),
    ],
)
def test_bad_layers_are_refused(wrong, error, message):
    stacks = {"gate": zeros(2, 3, 4), "up": zeros(2, 3, 4), "down": zeros(2, 4, 3)}
    with pytest.raises(error, match=message):
        nk.moe(**{"x": np.ones((1, 4)), "ids": [[0, 1]], "weights": [[1, 1]], **stacks} | wrong)
